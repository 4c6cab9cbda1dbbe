"""`jo.train` gives the run that `sweep` gives, under each of JAX's transformations."""

import subprocess
import sys

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from tests.release import cases
from tests.tiers import tiers

GARNET = cases.tables()
ALGORITHM = jo.DROffPAC(batch_size=8, optimizer="sgd")
SOURCE = ALGORITHM.prepare(GARNET)
QUIET = {"evaluate": False, "progress": False}
SEEDS = jnp.array([3, 0])
QUICK = "dr-tables", "ace", "two-timescale-environment", "reinforce"
NAMES = [name for name in cases.RUNS if name != "cells"]


def by_hand(algorithm, source, seed, steps):
    noise = jo.draw_noise(seed, steps, algorithm.noise_size(source))
    first = algorithm.init(jax.random.key(seed), source)
    return jax.lax.scan(lambda state, noise: algorithm.step(state, noise, source), first, noise)


@pytest.mark.parametrize("name", tiers(NAMES, set(NAMES) - set(QUICK)))
def test_it_gives_the_run_of_a_sweep(name):
    algorithm, problem = cases.RUNS[name]()
    swept = jo.sweep(algorithm, problem, seeds=SEEDS, steps=20, record_every=10, **QUIET)
    source = algorithm.prepare(problem)
    states, curves = jax.vmap(lambda seed: jo.train(algorithm, source, seed, 20, 2))(SEEDS)
    chex.assert_trees_all_close(algorithm.output(states), swept.params, rtol=1e-3, atol=1e-5)
    assert curves.keys() == swept.curves.keys()
    for curve, values in curves.items():
        assert_allclose(values, swept.curves[curve], rtol=1e-4, atol=1e-5, err_msg=curve)


def test_settings_gamma_and_seeds_vary_under_nested_vmaps():
    def run(step, gamma, seed):
        return jo.train(
            ALGORITHM.replace(actor_step=step), SOURCE.replace(gamma=gamma), seed, 70, 3
        )

    for axes in (None, None, 0), (None, 0, None), (0, None, None):
        run = jax.vmap(run, axes)
    steps, gammas = jnp.array([0.1, 1.0, 3.0]), jnp.array([0.5, 0.9])
    states, curves = jax.jit(run)(steps, gammas, SEEDS)
    assert curves["estimate"].shape == (3, 2, 2, 3)
    last, info = by_hand(ALGORITHM.replace(actor_step=3.0), SOURCE.replace(gamma=0.5), 3, 70)
    assert_allclose(states.params[2, 0, 0], last.params, atol=1e-5)
    means = [part.mean() for part in np.split(info["estimate"], [23, 46])]
    assert_allclose(curves["estimate"][2, 0, 0], means, rtol=1e-5)


@pytest.mark.parametrize("records", [1, 4])
def test_its_gradient_matches_finite_differences(records, float64):
    source = ALGORITHM.prepare(GARNET)

    def outcome(step):
        def run(seed):
            return jo.train(ALGORITHM.replace(actor_step=step), source, seed, 30, records)

        states, curves = jax.vmap(run)(SEEDS)
        return jnp.sum(states.params**2) + curves["estimate"].sum()

    ends = jax.jit(jax.vmap(outcome))(jnp.array([1 - 1e-5, 1 + 1e-5]))
    assert_allclose(jax.jit(jax.grad(outcome))(1.0), (ends[1] - ends[0]) / 2e-5, rtol=1e-5)


def test_a_schedule_may_close_over_a_traced_number():
    def run(rate):
        scheduled = ALGORITHM.replace(actor_step=optax.linear_schedule(rate, 0, 20))
        return jo.train(scheduled, SOURCE, 1, 20)[0].params

    scheduled = ALGORITHM.replace(actor_step=optax.linear_schedule(2.0, 0, 20))
    expected = by_hand(scheduled, SOURCE, 1, 20)[0].params
    assert_allclose(jax.vmap(run)(jnp.array([1.0, 2.0]))[1], expected, atol=1e-5)


def test_keys_of_either_kind_serve_as_seeds():
    run = jax.jit(jax.vmap(lambda key: jo.train(ALGORITHM, SOURCE, key, 20)[0].params))
    typed = run(jax.random.split(jax.random.key(0)))
    np.testing.assert_array_equal(typed, run(jax.random.split(jax.random.PRNGKey(0))))
    assert not np.allclose(*typed)


def test_a_cpu_gets_the_native_loop_and_an_accelerator_gets_xlas():
    run = jax.jit(jax.vmap(lambda seed: jo.train(ALGORITHM, SOURCE, seed, 20)[0].params))
    native = jo.sweep(ALGORITHM, GARNET, seeds=2, steps=1, **QUIET).loop.startswith("native")
    assert ("@jaxoffpac_" in run.lower(SEEDS).as_text()) == native
    assert "custom_call @jax" not in jax.export.export(run, platforms=["tpu"])(SEEDS).mlir_module()


SHARDED = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
import jaxoffpac as jo
from tests.release import cases

def check(algorithm, problem):
    source, seeds = algorithm.prepare(problem), np.arange(4)
    def run(step, seed):
        return jo.train(algorithm.replace(actor_step=step), source, seed, 12, 2)[1]["estimate"][1]
    for function in run, jax.grad(run):
        many = jax.vmap(function, (0, 0))
        steps = np.float32([0.01, 0.02, 0.03, 0.04])
        expected = jax.jit(many)(steps, seeds)
        mesh = jax.make_mesh((2,), ("runs",), (AxisType.Auto,))
        found = jax.jit(jax.shard_map(many, mesh=mesh, in_specs=P("runs"), out_specs=P("runs")))
        np.testing.assert_allclose(found(steps, seeds), expected, rtol=1e-3, atol=1e-6)

for name in {names}:
    check(*cases.RUNS[name]())
"""


@pytest.mark.parametrize(
    "names",
    [
        ["dr-tables"],
        pytest.param(
            ["dr-lstd-log", "dr-online", "start-state-environment"], marks=pytest.mark.exhaustive
        ),
    ],
    ids=["tables", "others"],
)
def test_it_runs_and_is_differentiated_inside_a_users_shard_map(names):
    subprocess.run([sys.executable, "-c", SHARDED.format(names=names)], check=True, timeout=900)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jo.train(ALGORITHM, GARNET, 0, 5), "Pass algorithm.prepare"),
        (lambda: jo.train(jo.DROffPAC, SOURCE, 0, 5), "Expected an algorithm"),
        (lambda: jo.train(ALGORITHM.replace(actor_step=-1), SOURCE, 0, 5), "actor_step is -1"),
        (lambda: jo.train(ALGORITHM, SOURCE, SEEDS, 5), "For several, use jax.vmap"),
        (lambda: jo.train(ALGORITHM, SOURCE, 0.5, 5), "expected one whole number"),
        (lambda: jo.train(ALGORITHM, SOURCE, -1, 5), "is -1; expected a whole number"),
        (lambda: jo.train(ALGORITHM, SOURCE, 0, 5, 6), "records is 6"),
        (lambda: jo.train(ALGORITHM, SOURCE, 0, 2**40), "A record takes at most"),
        (lambda: jax.jit(jo.train)(ALGORITHM, SOURCE, 0, 5), "must be static"),
        (lambda: jax.jit(lambda: jo.sweep(ALGORITHM, GARNET))(), "Use jo.train"),
        (lambda: jax.vmap(lambda s: jo.sweep(ALGORITHM, GARNET, seeds=s))(SEEDS), "Use jo.train"),
    ],
)
def test_a_bad_call_is_explained(call, message):
    with pytest.raises(jo.InputError, match=message):
        call()
