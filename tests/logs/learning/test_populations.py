"""Training aims at the population: by its weights, its missing rewards and its own sign."""

import numpy as np
import pandas as pd
import pytest

import jaxoffpac as jo

WAYS = {
    "table": ({"one_step": True}, {"steps": 500, "actor_step": 0.05}),
    "rules": ({"one_step": True, "features": "x"}, {"rules": 1, "learner": "linear"}),
    "linear": ({"one_step": True, "features": "x"}, {"hidden": (), "learner": "linear"}),
    "long table": ({"state": "s"}, {"gamma": 0.5, "steps": 500, "actor_step": 0.05}),
    "long network": ({"features": "x"}, {"gamma": 0.99, "steps": 300, "hidden": (8,)}),
}


def sample(size=3_000):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"episode": np.arange(size) // 15, "s": "s", "x": rng.normal(size=size)})
    return rows.assign(action=rng.integers(2, size=size), noise=rng.normal(0, 0.3, size))


def chance_of_one(rows, way, **layout):
    own, settings = WAYS[way]
    log = jo.read_log(rows, **own, **layout)
    policy = jo.improve(log, all_data=True, **settings).policy
    return policy.probabilities(rows)["1"].mean()


@pytest.mark.parametrize("way", WAYS)
def test_an_undersampled_group_decides_by_its_weight(way):
    """The action helps the three quarters who are sampled often, and harms the others."""
    rows = sample()
    rare = rows.episode % 4 == 0
    rows = rows.assign(w=1 + 11 * rare, reward=rows.action * (1 - 2 * rare) + rows.noise)
    assert chance_of_one(rows, way, weight="w") < 0.2


@pytest.mark.parametrize("way", WAYS)
def test_missing_rewards_are_not_taken_for_their_placeholder(way):
    """Action 0 costs more, but would look cheaper with the median in place of its gaps."""
    rows = sample()
    cost = np.where(rows.action == 1, 0, 5 * (rows.noise > 0.2) - 0.5)
    rows["reward"] = np.where((rows.action == 0) & (rows.index % 5 > 0), np.nan, cost)
    rows["reward"] += 0.6 * (rows.action == 1) * (rows.noise > 0.1)
    assert chance_of_one(rows, way, missing_reward="at-random", minimise=True) > 0.8


def test_a_leavers_last_state_is_not_taken_to_repeat():
    """In 'start', action 1 pays 1 and leads to ruin, but most who take it leave before that."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(600):
        for step in range(rng.geometric(0.3) + 3):
            action = rng.integers(2)
            leaves = action == 1 and rng.random() < 0.8
            rows.append((episode, "start", action, action, False, leaves))
            if action:
                rows += [(episode, "ruin", step % 2, -2, True, False)] * (not leaves)
                break
    names = "episode", "state", "action", "reward", "terminated", "truncated"
    log = jo.read_log(pd.DataFrame(rows, columns=names))
    policy = jo.improve(log, gamma=0.9, all_data=True, steps=1_000, actor_step=0.05).policy
    assert policy.act("start") == 0
