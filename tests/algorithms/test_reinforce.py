"""REINFORCE with a baseline."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from tests.reference import random_mdp

# The actor's steps are equal and tiny, so the policy's change is their sum.
CREEPING, STEPS = jo.Reinforce(actor_step=1e-7, sigma=0.0), 40_000


@pytest.mark.parametrize("objective", ["average-reward", "start-state"])
def test_the_mean_step_is_the_exact_gradient_and_the_baseline_only_steadies_it(objective):
    mdp = random_mdp(states=5, terminal=1, shift=1.0)
    # A baseline that cannot tell the states apart would bias an actor-critic.
    mdp = mdp.with_features(state=np.ones((5, 1)), policy=np.eye(5))
    algorithm, grid = CREEPING.replace(objective=objective), {"critic_step": [0.0, 1.0]}
    options = {"seeds": 16, "steps": STEPS, "record_every": STEPS, "evaluate": False}
    found = jo.sweep(algorithm, mdp, grid=grid, **options).params.swapaxes(-1, -2) / (1e-7 * STEPS)

    def per_step(mdp, probs):
        if algorithm.average_reward:
            return jo.average_reward.reward_rate(mdp, probs)
        length = jax.lax.stop_gradient(jo.oracles.visitation(mdp, probs).sum())
        return jo.oracles.objective(mdp, probs) / length

    exact = jax.jit(lambda w: jo.oracles.derivative(per_step, mdp, w))(np.zeros(mdp.shape))
    without, steadied = np.linalg.norm(found.mean(1) - exact, axis=(1, 2)) / np.linalg.norm(exact)
    assert without < 0.15
    assert steadied < 0.05
    if not algorithm.average_reward:
        assert found[1].var(0).sum() < 0.7 * found[0].var(0).sum()


def test_an_environments_rewards_are_discounted_from_its_start():
    # Each action is paid its own number one step later, so only a whole return shows its worth.
    def step(key, last, action):
        return action, jnp.zeros(1), 1.0 * last, False, False

    endless = jo.Environment(lambda key: (0, jnp.zeros(1)), step, 2, gamma=0.8)
    algorithm = CREEPING.replace(objective="start-state", policy=jo.MLP(()), critic=jo.MLP(()))
    result = jo.sweep(algorithm, endless, seeds=8, steps=STEPS, record_every=STEPS)
    found = result.params["bias"] / (1e-7 * STEPS * result.curves["episode_ends"].values)
    assert_allclose(found.mean(0), np.array([-0.25, 0.25]) * 0.8 / (1 - 0.8), rtol=0.04)
    with pytest.raises(jo.InputError, match="objective='start-state'"):
        CREEPING.prepare(endless)
