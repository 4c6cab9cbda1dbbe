"""The two time-scale actor-critic on JAX environments."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from jaxoffpac.cli import main
from jaxoffpac.problems.environments import World

pytestmark = pytest.mark.optimised

WORDS = np.array([1, 2], np.uint32)


def bandit(reward, actions):
    """Each step shows a fresh uniform number, and pays for the action that suits it."""

    def reset(key):
        seen = jax.random.uniform(key, (1,), minval=-1, maxval=1)
        return seen, seen

    def step(key, seen, action):
        return *reset(key), reward(seen[0], action), False, False

    return jo.Environment(reset, step, actions)


def last(result, curve):
    assert not result.diverged.any()
    return result.curves[curve].isel(step=-1).values


def test_a_time_limit_bootstraps_from_before_the_reset_and_a_fall_does_not():
    cartpole, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=2)
    adapted = jo.Environment.from_gymnax(cartpole, params).with_termination_penalty(5)
    world, move = World(adapted, None), jax.jit(World.move)
    first = move(world, world.begin(jax.random.key(0)), 1, WORDS)
    cut = move(world, first.position, 1, WORDS)
    reached = cartpole.step_env(jax.random.key(0), first.position.state, 1, params)[0]
    assert (first.ended, cut.ended, cut.reward, cut.position.state.time) == (0, 1, 1, 0)
    assert_allclose(cut.successor, reached, rtol=1e-6)

    tilted = first.position.state.replace(theta=jnp.float32(0.2), theta_dot=jnp.float32(2))
    fallen = move(world, first.position._replace(state=tilted), 1, WORDS)
    assert (fallen.ended, fallen.reward) == (1, 1 - 5)
    assert_allclose(fallen.successor, fallen.position.observation)


def test_the_average_reward_is_that_of_the_task_without_its_time_limit():
    # Only the first step pays, so all the reward per step comes from restarting.
    def reset(key):
        return 0, jnp.zeros(1)

    def step(key, time, action):
        return time + 1, jnp.ones(1), 1.0 * (time == 0), False, time == 3

    result = jo.sweep(jo.TwoTimescale(), jo.Environment(reset, step, 2), seeds=2, steps=20_000)
    assert_allclose(last(result, "reward"), 1 / 4, atol=0.01)
    assert_allclose(last(result, "estimate"), 0, atol=0.01)


@pytest.mark.parametrize("model", [None, jo.RandomFourier(32), jo.MLP((16,))], ids=str)
def test_each_kind_of_model_learns_discrete_actions(model):
    environment = bandit(lambda seen, action: 1.0 * (action == (seen > 0)), 2)
    algorithm = jo.TwoTimescale(policy=model, critic=model)
    assert last(jo.sweep(algorithm, environment, seeds=4, steps=20_000), "reward").min() > 0.85


def test_a_bounded_gaussian_learns_to_track_its_target():
    environment = bandit(lambda seen, action: -((action[0] - 10 - seen) ** 2), (8, 12))
    result = jo.sweep(jo.TwoTimescale(), environment, seeds=4, steps=100_000)
    # No policy that ignores the observation loses less than its variance, 1/3.
    assert last(result, "reward").min() > -0.15


@pytest.mark.exhaustive
def test_the_command_line_trains_on_gymnax(tmp_path):
    words = "train gymnax:CartPole-v1 --algorithm two-timescale --termination-penalty 1 --seeds 2"
    assert main([*words.split(), "--steps", "100000", "--out", str(tmp_path / "run")]) == 0
    # Random actions last about 22 steps.
    assert 1 / last(jo.SweepResult.load(tmp_path / "run"), "episode_ends").max() > 60


def test_a_malformed_environment_is_explained():
    good = bandit(lambda seen, action: seen, 2)
    with pytest.raises(jo.InputError, match="returns 4 values"):
        jo.TwoTimescale().prepare(good.replace(step=lambda *x: good.step(*x)[:4]))
    with pytest.raises(jo.InputError, match="rewards"):
        jo.TwoTimescale().prepare(bandit(lambda seen, action: jnp.log(seen), 2))
    with pytest.raises(jo.InputError, match="a count or"):
        good.replace(actions=0)
