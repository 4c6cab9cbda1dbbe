"""Data sets from runs and from files, and DR-Off-PAC's defaults on `Experience`."""

import functools
from pathlib import Path

import gymnasium
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxoffpac as jo
from tests.test_docs import BLOCK

LINEAR = jo.MLP(())


def reset(key):
    count = 10.0 * jax.random.randint(key, (), 0, 1_000)
    return count, {"count": count, "zero": jnp.zeros(2)}


def step(key, count, action):
    """An episode counts up from a multiple of 10. It may fall, or else is cut off after 4 steps."""
    seen = {"count": count + 1, "zero": jnp.zeros(2)}
    return count + 1, seen, jnp.sum(action), count % 30 == 1, count % 10 == 3


def counting(actions):
    return jo.Environment(reset, step, actions, gamma=0.5)


def check_counts(data, steps):
    here, there, starts = (
        data.observations[x, 0] for x in (data.states, data.next_states, data.starts)
    )
    assert (len(here), data.observations.shape[1], data.gamma) == (steps, 3, 0.5)
    assert_array_equal(data.terminated, here % 30 == 1)
    assert_array_equal(there[~data.terminated], here[~data.terminated] + 1)
    assert (starts % 10 == 0).all()
    assert 0 < data.terminated.sum() < len(starts)
    return here, starts


def test_a_policys_data_are_its_episodes_and_several_share_the_steps():
    world = counting((2, 5))
    policy = jo.SAC(policy=LINEAR).prepare(world).policy
    low, high = (policy.initial | {"bias": np.array([mean, -2.0])} for mean in (-1.0, 1.0))
    data = jo.experience_from_policy(world, policy, low, high, steps=401)
    here, starts = check_counts(data, 401)
    assert_array_equal(starts, here[here % 10 == 0])
    assert_allclose(data.rewards, data.actions[:, 0])
    for half, mean in zip(np.split(data.actions, [201]), (-1, 1), strict=True):
        assert np.median(half) == pytest.approx(3.5 + 1.5 * np.tanh(mean), abs=0.05)
        assert half.std() > 0.01
    assert_allclose([data.head.centre, data.head.scale], [[3.5], [1.5]])


def test_random_data_follow_the_seed_and_keep_several_choices():
    world = counting(jo.Choices(2, 3))
    data, again, other = (jo.experience_from_policy(world, steps=600, seed=x) for x in (0, 0, 1))
    check_counts(data, 600)
    assert_array_equal(data.actions, again.actions)
    assert (data.actions != other.actions).any()
    assert_allclose(np.bincount(data.actions), 100, atol=35)
    assert_array_equal(data.rewards, data.head.decoded(data.actions).sum(1))


@pytest.mark.parametrize(("actions", "size"), [((2, 5), 50), (3, 500)])
def test_a_buffers_data_are_the_runs_latest_transitions(actions, size):
    world = counting(actions)
    algorithm = jo.SAC(policy=LINEAR, q=LINEAR, buffer_size=size, batch_size=2, num_envs=2)
    state, curves = jo.train(algorithm, algorithm.prepare(world), 0, 200, records=4)
    data = jo.experience_from_buffer(world, state)
    check_counts(data, min(size, 200))
    assert_allclose(data.rewards, np.ravel(data.actions), rtol=1e-6)
    assert_allclose(data.rewards.mean(), curves["reward"][-(size // 50) :].mean(), rtol=1e-5)
    with pytest.raises(jo.InputError, match="state of one run"):
        jo.experience_from_buffer(world, jax.tree.map(lambda leaf: leaf[None], state))


def test_bad_requests_are_refused():
    world = counting(3)
    policy = jo.SAC(policy=LINEAR).prepare(world).policy
    every_seed = jax.tree.map(lambda leaf: leaf[None], policy.initial)
    for arguments, steps, message in (
        ((world,), 0, "steps is 0"),
        ((world, policy), 9, "one run's parameters"),
        ((world, policy, every_seed), 9, "one run's parameters"),
        ((world, policy.initial), 9, "that of a source"),
        ((counting(4), policy, policy.initial), 9, "another environment"),
        ((world.replace(allowed=lambda _: jnp.ones(3, bool)),), 9, "no action masks"),
        ((jo.problems.garnet(),), 9, "Expected an Environment"),
    ):
        with pytest.raises(jo.InputError, match=message):
            jo.experience_from_policy(*arguments, steps=steps)
    with pytest.raises(jo.InputError, match="has a replay buffer"):
        jo.experience_from_buffer(world, policy.initial)


@functools.cache
def recipe(name):
    page = (Path(__file__).parents[2] / "docs/offline.md").read_text(encoding="utf-8")
    names = {"jo": jo, "np": np}
    exec(next(code for _, code in BLOCK.findall(page) if f"def {name}" in code), names)
    return names[name]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_the_minari_recipe(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    world, rows = minari.DataCollector(gymnasium.make(name, max_episode_steps=20)), []
    world.action_space.seed(0)
    for seed in range(4):
        seen, ended = world.reset(seed=seed)[0], False
        while not ended:
            following, reward, terminated, cut, _ = world.step(act := world.action_space.sample())
            rows.append(np.r_[seen, act, reward, following, terminated])
            seen, ended = following, terminated or cut
    data = recipe("from_minari")(world.create_dataset("played/four-v0"))
    here, there = data.observations[data.states], data.observations[data.next_states]
    assert_allclose(np.c_[here, data.actions, data.rewards, there, data.terminated], rows)
    assert len(data.starts) == 4
    assert data.actions.ndim == (2 if name == "Pendulum-v1" else 1)


def test_the_d4rl_recipe(tmp_path):
    rows = np.arange(8.0)
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(observations=rows[:, None], actions=rows[:, None] / 7, rewards=rows)
        file.update(terminals=1.0 * (rows == 2), timeouts=rows == 5)
    with h5py.File(tmp_path / "data.hdf5") as file:
        data = recipe("from_d4rl")(file)
    assert_array_equal(data.rewards, [0, 1, 2, 3, 4, 6])
    assert_array_equal(data.observations[data.next_states, 0], data.rewards + 1)
    assert_array_equal(data.terminated, data.rewards == 2)
    assert_array_equal(data.observations[data.starts, 0], [0, 3, 6])


def aim(key, target, action):
    return target, target, -jnp.sum((action - target) ** 2), True, False


@pytest.mark.parametrize("q", [jo.MLP((32,)), jo.TileCoding(4, 8)], ids=["network", "tiles"])
def test_it_learns_from_random_actions_with_true_returns(q):
    """The action has to equal the observation. Tiles have no slope in it."""
    world = jo.Environment(lambda key: 2 * (jax.random.uniform(key, (1,)) - 0.5,), aim, (-1, 1))
    data = jo.experience_from_policy(world, steps=2_000)
    algorithm = jo.DROffPAC(policy=jo.MLP((16,)), q=q, ratio=LINEAR, batch_size=32, actor_step=0.01)
    result = jo.sweep(algorithm, data, seeds=1, steps=1_000, record_every=500, evaluate=world)
    # The action 0 earns -1 / 12.
    assert result.curves["evaluation"][0, -1] > -0.02
    assert (result.curves["estimate"] <= 0).all()
