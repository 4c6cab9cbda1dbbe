"""The start-state form of the two time-scale actor-critic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from tests.reference import random_mdp

START_STATE = jo.TwoTimescale(objective="start-state")


def test_the_mean_step_is_the_exact_gradient_of_the_return():
    mdp, gammas = random_mdp(states=5, terminal=1), [0.6, 1.0]
    # The actor's steps are equal and tiny, so the policy's change is their sum.
    creeping = START_STATE.replace(actor_step=1e-7, sigma=0.0)
    with pytest.warns(UserWarning, match="nu < sigma"):
        result = jo.sweep(creeping, mdp, seeds=16, steps=50_000, grid={"gamma": gammas})
    probs = np.full(mdp.shape, 0.5)
    for gamma, params in zip(gammas, result.params, strict=True):
        problem = mdp.replace(gamma=gamma)
        exact = jo.oracles.derivative(jo.oracles.expected_return, problem, np.zeros(mdp.shape))
        length = jo.oracles.visitation(problem, probs).sum() / jo.oracles.scale(problem)
        found = params.mean(0) / (1e-7 * 50_000) * length
        assert np.linalg.norm(found - exact) < 0.03 * np.linalg.norm(exact)
        last = result.curves.sel(gamma=gamma).isel(step=-1).mean()
        assert_allclose(last["value"], jo.oracles.expected_return(problem, probs), atol=0.01)
        assert_allclose(last["estimate"], last["value"], rtol=0.03)


def test_it_maximises_the_return_where_the_reward_per_step_prefers_another_policy():
    # Action 0 takes 1 at once. Action 1 takes 2, after two steps of waiting.
    transitions, rewards = np.zeros((4, 2, 4)), np.zeros((4, 2))
    transitions[0, 0, 3] = transitions[0, 1, 1] = transitions[1, :, 2] = transitions[2:, :, 3] = 1
    rewards[0, 0], rewards[2] = 1, 2
    ends = np.arange(4) == 3
    mdp = jo.FiniteMDP.from_arrays(transitions, rewards, np.eye(4)[0], gamma=1, terminal=ends)
    mdp = mdp.with_features(state=np.eye(4))
    grid = {"gamma": [0.5, 1.0]}
    result = jo.sweep(START_STATE, mdp, seeds=4, steps=20_000, grid=grid, evaluate=False)
    assert_allclose(result.curves["estimate"].isel(step=-1).mean("seed"), [1, 2], atol=0.03)


def test_an_environment_that_never_ends_is_discounted_from_its_start():
    # Each action pays its own number, so a logit's gradient is a quarter at every step.
    def step(key, time, action):
        return time + 1, jnp.zeros(1), 1.0 * action, False, False

    endless = jo.Environment(lambda key: (0, jnp.zeros(1)), step, 2, gamma=0.8)
    bias = jo.MLP(())
    creeping = START_STATE.replace(actor_step=1e-7, sigma=0.0, policy=bias, step_rule="paper")
    with pytest.warns(UserWarning, match="nu < sigma"):
        result = jo.sweep(creeping, endless, seeds=8, steps=40_000, record_every=40_000)
    episodes = 40_000 * result.curves["episode_ends"].values
    found = jax.device_get(result.params["bias"]) / (1e-7 * episodes)
    assert_allclose(found.mean(0), np.array([-0.25, 0.25]) / (1 - 0.8), rtol=0.03)
    with pytest.raises(jo.InputError, match="no episode terminated"):
        START_STATE.prepare(endless.replace(gamma=1))
