"""An NNX module trains as the Linen module with the same weights does."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxoffpac as jo
from jaxoffpac.models.networks import Scaling, observation_model

# A new JAX can break it until Flax follows.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

GARNET = jo.problems.garnet(4, 2, 2)


def twins():
    layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    kernel = np.array(layer.kernel[...])
    return nnx.Sequential(layer, nnx.tanh), nn.Sequential(
        [nn.Dense(3, kernel_init=lambda *_: kernel), nn.tanh]
    )


def regularised():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


def test_both_kinds_of_module_learn_the_same_policy():
    def learned(module):
        algorithm = jo.DROffPAC(policy=module, q=module, estimator="I", batch_size=8)
        source = algorithm.prepare(GARNET)
        noise = jo.draw_noise(seed=0, steps=30, size=algorithm.noise_size(source))

        def train(source):
            first = algorithm.init(jax.random.key(0), source)
            state, _ = jax.lax.scan(lambda *each: algorithm.step(*each, source), first, noise)
            return source.policy.probs(state.params)

        return jax.jit(train)(source)

    ours, linens = map(learned, twins())
    assert np.ptp(linens) > 0.005
    assert_allclose(ours, linens, atol=1e-5)


def test_a_sweep_leaves_the_module_alone_and_its_saved_weights_fit_it(tmp_path):
    module = regularised()
    module.eval()
    before = np.array(module.layers[0].kernel[...])
    jo.sweep(jo.TwoTimescale(policy=module), GARNET, seeds=1, steps=20, evaluate=False).save(
        tmp_path
    )
    assert_array_equal(module.layers[0].kernel[...], before)

    result = jo.SweepResult.load(tmp_path)
    params = jax.tree.map(lambda leaf: leaf[0], result.params)
    nnx.replace_by_pure_dict(weights := nnx.state(module, nnx.Param), params["body"]["params"])
    nnx.update(module, weights)
    assert optax.tree.norm(module.layers[0].kernel[...] - before) > 1e-3
    logits = jax.jit(module.__call__)(np.eye(4)) @ params["kernel"] + params["bias"]
    assert_allclose(jax.nn.softmax(logits), result.policy[0], atol=1e-5)


@pytest.mark.parametrize(
    ("make", "inputs", "message"),
    [
        (regularised, 4, r"changes its own state.*eval\(\)"),
        (lambda: twins()[0], 5, "failed on a vector of 5 inputs"),
        (lambda: nnx.Linear, 4, "Linear is a class"),
    ],
)
def test_a_module_that_cannot_serve_is_refused(make, inputs, message):
    with pytest.raises(jo.InputError, match=message):
        observation_model(make(), Scaling.identity(inputs), 1)
