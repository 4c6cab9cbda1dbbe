"""An exported policy acts as the run's own does, without the code that defined it."""

import json
import pickle
import subprocess
import sys
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from numpy.testing import assert_allclose, assert_array_equal

import jaxoffpac as jo
from jaxoffpac.cli import main
from jaxoffpac.storage import npz
from tests.problems.test_environments import Reader, pointing
from tests.release import cases
from tests.sweeps.test_trials import DRIFT, drift
from tests.tiers import tiers

SMALL = jo.MLP((4,))
QUICK = {"seeds": [3, 5], "steps": 48, "record_every": 48, "progress": False}


class Scrambler(jo.Algorithm):
    """Gives each run random parameters for `model`, with a step that is quick to compile."""

    average_reward = True
    model: object = jo.static(SMALL)

    def prepare(self, problem):
        return jo.TwoTimescale(policy=self.model, critic=jo.MLP(())).prepare(problem)

    def init(self, key, source):
        return jax.tree.map(lambda x: jax.random.normal(key, x.shape), source.policy.init(key))

    def noise_size(self, source):
        return 0

    def output(self, state):
        return state

    def step(self, state, noise, source):
        return state, {"nothing": 0.0}


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        states = nn.RNN(nn.GRUCell(4))(inputs[None, :, None])
        return nn.gelu(nn.MultiHeadAttention(2)(states), approximate=False)


def nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.tanh)


def plane(actions):
    def reset(key):
        seen = jnp.array([100.0, -3.0]) + jnp.array([10.0, 0.1]) * jax.random.normal(key, (2,))
        return seen, seen

    return jo.Environment(reset, lambda key, *_: (*reset(key), 0.5, False, False), actions)


def seen_in(environment, count=20):
    return jax.vmap(environment.reset)(jax.random.split(jax.random.key(1), count))


def second_run(result):
    return jax.tree.map(lambda leaf: leaf[1], result.params)


MODELS = {
    "mlp": (lambda: SMALL, ([-1, 0], [1, 5])),
    "tiles": (lambda: jo.TileCoding(2, 2), 3),
    "fourier": (lambda: jo.RandomFourier(8), (-np.inf, np.inf)),
    "recurrent": (Recurrent, (-1, 1)),
    "nnx": (nnx_model, jo.Choices(3, 2)),
}


@pytest.mark.parametrize("name", tiers(list(MODELS), ["recurrent", "fourier"]))
def test_any_model_acts_as_it_did_even_from_a_saved_result(name, tmp_path):
    algorithm, environment = Scrambler(MODELS[name][0]()), plane(MODELS[name][1])
    result = jo.sweep(algorithm, environment, evaluate=False, **QUICK)
    result.save(tmp_path / "result")
    jo.SweepResult.load(tmp_path / "result").export_policy(tmp_path / "policy", seed=5)
    policy, seen = jo.load_policy(tmp_path / "policy"), seen_in(environment)[1]
    expected = algorithm.prepare(environment).policy.act(second_run(result), seen)
    assert len(np.unique(expected)) > 1
    assert_allclose(policy.act(seen), expected, atol=1e-3)
    assert_allclose(policy.act(seen[7].tolist()), expected[7], atol=1e-3)
    assert_allclose(jax.jit(jax.vmap(policy.act))(seen), expected, atol=1e-3)
    assert policy.act(seen[:0]).shape == expected[:0].shape


@pytest.fixture(scope="module")
def pointer(tmp_path_factory):
    """A policy on a dict with an image, for masked `Choices`, and its actions in some states."""
    algorithm, folder = Scrambler(jo.Structured(Reader())), tmp_path_factory.mktemp("pointer")
    result = jo.sweep(algorithm, pointing(), evaluate=False, **QUICK)
    result.export_policy(folder, seed=5)
    states, seen = seen_in(pointing())
    joint = jax.vmap(pointing().mask)(states)
    expected = algorithm.prepare(pointing()).policy.act(second_run(result), seen, joint)
    return folder, seen, jax.vmap(pointing().allowed)(states), np.asarray(expected)


def test_a_mask_may_take_any_form_that_an_environments_may(pointer):
    folder, seen, (rows, columns), expected = pointer
    policy, joint = jo.load_policy(folder), rows[:, :, None] & columns[:, None]
    assert (policy.act(seen, True) != expected).any()
    for allowed in (rows, columns), joint, joint.reshape(-1, 6):
        assert_array_equal(policy.act(seen, allowed), expected)
        assert_array_equal(policy.act(*jax.tree.map(lambda x: x[4], (seen, allowed))), expected[4])


def test_arrays_are_found_by_name_and_not_by_place(pointer):
    class Seen(NamedTuple):
        image: np.ndarray
        barred: np.ndarray

    folder, seen, allowed, expected = pointer
    assert_array_equal(jo.load_policy(folder).act(Seen(**seen), allowed), expected)


def test_a_fresh_process_needs_none_of_the_users_code(pointer, tmp_path):
    folder, seen, allowed, expected = pointer
    script = """if True:
        import json, sys, jaxoffpac as jo
        seen, allowed = json.loads(sys.argv[2])
        print(jo.load_policy(sys.argv[1]).act(seen, tuple(allowed)).tolist())
    """
    given = json.dumps(jax.tree.map(lambda x: x.tolist(), (seen, allowed)))
    printed = subprocess.check_output([sys.executable, "-c", script, folder, given], cwd=tmp_path)
    assert json.loads(printed) == expected.tolist()
    assert b".py" not in (folder / "parameters.npz").read_bytes()


@pytest.mark.parametrize(
    ("change", "allowed", "message"),
    [
        ({}, None, "learned under a mask"),
        ({}, np.ones(5), r"mask of the shape \(2, 3\)"),
        ({}, np.ones((3, 2)), r"mask of the shape \(2, 3\)"),
        ({}, False, "permits no action"),
        ({"image": np.ones((3, 3, 1))}, True, r"'image': \(2, 3, 1\).* not .*\(3, 3, 1\)"),
        ({"image": np.ones((5, 2, 3, 1))}, True, "or a batch"),
        ({"extra": 1}, True, "'extra'"),
        ({"barred": "left"}, True, "observation of numbers"),
        ({"barred": np.nan}, True, "not finite"),
    ],
)
def test_a_bad_observation_or_mask_is_explained(pointer, change, allowed, message):
    seen = {"image": np.zeros((2, 3, 1)), "barred": 0} | change
    with pytest.raises(jo.InputError, match=message):
        jo.load_policy(pointer[0]).act(seen, allowed)


def test_a_damaged_policy_is_refused(pointer, tmp_path):
    policy = jo.load_policy(pointer[0])
    for change in {"code": policy.arrays["code"][:99]}, {"params/bias": np.ones(7)}:
        policy.save(tmp_path, overwrite=True)
        npz.write_arrays(tmp_path / "parameters.npz", policy.arrays | change)
        with pytest.raises(jo.InputError, match="is damaged"):
            jo.load_policy(tmp_path)
    (tmp_path / "rows.csv").write_text("x\n1\n")
    assert (
        main(["predict", str(pointer[0]), f"{tmp_path}/rows.csv", "--out", f"{tmp_path}/o.csv"])
        == 2
    )


def test_a_model_that_calls_the_host_is_saved_but_not_exported(tmp_path):
    class Calling(nn.Module):
        def __call__(self, x):
            return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    jo.sweep(Scrambler(Calling()), plane(2), evaluate=False, **QUICK).save(tmp_path / "result")
    with pytest.raises(jo.InputError, match="cannot be exported"):
        jo.SweepResult.load(tmp_path / "result").export_policy(tmp_path / "policy")


def test_a_users_own_policy_gets_observations_in_their_own_types(tmp_path):
    class Threshold(struct.PyTreeNode):
        level: float

        def act(self, params, seen):
            assert seen["action_mask"].dtype == bool
            return jnp.where(seen["count"] % 2 > self.level + params[1][0], 5, 0)

    class Own(Scrambler):
        def prepare(self, problem):
            return super().prepare(problem).replace(policy=Threshold(0.25))

        def init(self, key, source):
            return jnp.zeros(()), (jnp.full((), 0.25),)

    def reset(key):
        return 0, {"count": jax.random.randint(key, (), 0, 9), "action_mask": jnp.ones(6, bool)}

    world = jo.Environment(reset, lambda k, *_: (*reset(k), 0.0, False, False), jo.Choices(2, 3))
    jo.sweep(Own(), world, evaluate=False, **QUICK).export_policy(tmp_path)
    seen = {"count": [3, 4], "action_mask": np.ones((2, 6))}
    assert jo.load_policy(tmp_path).act(seen).tolist() == [[1, 2], [0, 0]]


def test_the_labels_choose_the_run_and_its_environments_scales(tmp_path):
    algorithms = {"linear": Scrambler(jo.MLP(())), "network": Scrambler()}
    trials = [{"environment.push": 0.1}, {"environment.size": 2}, {"environment.push": 30.0}]
    result = jo.sweep(algorithms, DRIFT, grid=trials, evaluate=False, **QUICK)
    pickle.loads(pickle.dumps(result)).save(tmp_path / "result")
    result = jo.SweepResult.load(tmp_path / "result")
    result.export_policy(tmp_path / "policy", seed=5, algorithm="network", trial=2)
    own, seen = Scrambler().prepare(drift(30.0)).policy, np.linspace(-400, 400, 41)[:, None]
    expected = own.act(jax.tree.map(lambda x: x[1], result.params["network", 2]), seen)
    assert len(np.unique(expected)) == 2
    assert_array_equal(jo.load_policy(tmp_path / "policy").act(seen), expected)
    for labels, message in [
        ({"trial": 0}, "Say which algorithm"),
        (
            {"algorithm": "linear", "trial": 0, "seed": 0},
            r"No run has seed=0. Choose from \[3, 5\]",
        ),
        ({"problem": 0}, "no axis 'problem'"),
    ]:
        with pytest.raises(jo.InputError, match=message):
            result.export_policy(tmp_path / "other", **labels)
    with pytest.raises(jo.InputError, match="holds earlier results"):
        result.export_policy(tmp_path / "policy", algorithm="linear", trial=1)


def test_a_finite_policy_becomes_a_table_that_logs_can_be_judged_by(tmp_path):
    problems = {"linear": cases.linear(), "small": jo.problems.garnet(3, 4, 2)}
    result = jo.sweep(Scrambler(None), problems, evaluate=False, **QUICK)
    for name, problem in problems.items():
        result.export_policy(tmp_path / name, seed=5, problem=name)
        policy, (states, actions) = jo.load_policy(tmp_path / name), problem.shape
        probs = result.policy.sel(problem=name, seed=5).values[:states, :actions]
        assert_array_equal(policy.act(np.arange(states)), probs.argmax(1))
        assert policy.act(jnp.array(2)) == probs[2].argmax()
        assert_allclose(list(policy.probabilities(1).values()), probs[1])


def test_a_diverged_run_has_no_policy(tmp_path):
    class Exploding(Scrambler):
        def step(self, state, noise, source):
            return state * jnp.inf, {}

    result = jo.sweep(Exploding(None), cases.tables(), evaluate=False, **QUICK)
    with pytest.raises(jo.InputError, match="diverged"):
        result.export_policy(tmp_path)


def test_a_large_offset_in_logged_observations_costs_no_precision(tmp_path):
    class Offline(Scrambler):
        def prepare(self, problem):
            return jo.TD3BC(policy=SMALL, q=SMALL).prepare(problem)

    data = cases.experience(continuous=True)
    data = data.replace(observations=data.observations + 1e9)
    result = jo.sweep(Offline(), data, **QUICK)
    result.export_policy(tmp_path, seed=5)
    expected = Offline().prepare(data).policy.act(second_run(result), data.observations[:9])
    assert np.ptp(expected) > 0.1
    assert_allclose(jo.load_policy(tmp_path).act(data.observations[:9]), expected, atol=1e-5)


def test_a_policy_made_in_float64_acts_without_it(tmp_path):
    from jaxoffpac.backend.host import enable_x64

    with enable_x64():
        environment = plane((-1, 1))
        result, seen = jo.sweep(Scrambler(), environment, **QUICK), np.array([[90.0, -3.1]])
        result.export_policy(tmp_path, seed=5)
        expected = np.asarray(Scrambler().prepare(environment).policy.act(second_run(result), seen))
    assert_allclose(jo.load_policy(tmp_path).act(seen), expected, rtol=1e-10)


def slope(actions):
    """Every episode is the same, so a rollout by hand must earn what evaluation did."""

    def step(key, state, action):
        position = state + 0.3 * jnp.ravel(action)[0] - 0.1
        return position, position, -((position[0] - 1) ** 2), False, False

    return jo.Environment(lambda key: (jnp.zeros(1), jnp.zeros(1)), step, actions)


REPLAY = {"batch_size": 4, "warm_up": 8, "buffer_size": 64}
ALGORITHMS = {
    "dr-offpac": (jo.DROffPAC(policy=SMALL, q=SMALL, **REPLAY), slope(2), None),
    "two-timescale": (jo.TwoTimescale(step_rule="paper"), slope((-1, 1)), None),
    "sac": (jo.SAC(policy=SMALL, q=SMALL, **REPLAY), slope((-1, 1)), None),
    "dqn": (jo.DQN(q=SMALL, **REPLAY), slope(3), None),
    "ppo": (jo.PPO(policy=SMALL, num_envs=2, rollout_steps=4, batch_size=4), slope((-1, 1)), None),
    "td3bc": (jo.TD3BC(policy=SMALL, q=SMALL), slope((-1, 1)), "offline"),
}


@pytest.mark.parametrize("name", tiers(list(ALGORITHMS), ["dr-offpac", "sac", "ppo", "td3bc"]))
def test_each_algorithms_policy_earns_its_evaluation(name, tmp_path):
    algorithm, environment, offline = ALGORITHMS[name]
    here, push = np.random.default_rng(0).uniform(-1, 1, (2, 50, 1))
    data = jo.Experience.from_arrays(here, push, push, here + push, starts=here, bounds=(-1, 1))
    problem = data if offline else environment
    result = jo.sweep(algorithm, problem, evaluate=environment, evaluation_horizon=9, **QUICK)
    result.export_policy(tmp_path, seed=5)
    policy, (state, seen), earned = jo.load_policy(tmp_path), environment.reset(None), 0
    for _ in range(9):
        state, seen, reward, *_ = environment.step(None, state, policy.act(seen))
        earned += reward
    assert_allclose(earned, result.curves["evaluation"].sel(seed=5, step=48), rtol=1e-4)
