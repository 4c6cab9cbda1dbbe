"""Who gets what, and where the gain comes from."""

import numpy as np
import pandas as pd
import pytest

import jaxoffpac as jo


def customers(effect, size=3_000, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "gender": rng.integers(2, size=size),
            "age": rng.integers(20, 70, size),
            "plan": rng.choice(["free", "paid", None], size),
            "action": rng.choice(["wait", "call"], size),
        }
    )
    rows["reward"] = (rows.action == "call") * effect(rows) + rng.normal(size=size)
    return rows, jo.read_log(rows, one_step=True, features=["gender", "age", "plan"])


def test_the_groups_are_the_policys_own_and_their_gains_add_up():
    rows, log = customers(lambda rows: 1.0)
    called = (rows.age > 40) & (rows.plan == "paid")
    report = jo.evaluate(log, lambda _: np.where(called, "call", "wait"), learner="linear")
    (group,) = (each for each in report.groups if each.policy == {"call": 1})
    assert sorted(group.where.split("; ")) == ["age is above 40", "plan is paid"]
    assert group.rows == called.sum()
    assert sum(each.rows for each in report.groups) == len(rows)
    assert sum(each.contribution for each in report.groups) == pytest.approx(report.gain.estimate)
    for each in report.groups:
        assert each.gain.low < (0.5 if each is group else -0.5) < each.gain.high
    assert f"Where {group.where}: action = call" in report.policy_in_words.splitlines()


def test_one_action_for_all_is_a_sentence_and_its_gain_is_traced_to_a_group():
    rows, log = customers(lambda rows: 2.0 * rows.plan.isna())
    report = jo.evaluate(log, always="call", learner="linear")
    assert report.policy_in_words == "The policy is one action for all: action = call."
    gains = {each.where: each.gain for each in report.groups}
    assert set(gains) == {"plan is empty", "plan is free or paid"}
    assert gains["plan is empty"].low < 1 < gains["plan is empty"].high
    assert gains["plan is free or paid"].low < 0 < gains["plan is free or paid"].high
    assert f"{rows.plan.isna().sum():,} rows where plan is empty" in repr(report)


def test_an_even_gain_is_not_divided():
    logs = (customers(lambda rows: 1.0, 600, seed)[1] for seed in range(8))
    assert {len(jo.evaluate(log, always="call", learner="linear").groups) for log in logs} == {1}


def test_an_exclusive_or_is_found():
    rows, log = customers(lambda rows: 0.0)
    called = (rows.age > 44) ^ (rows.gender == 1)
    report = jo.evaluate(log, lambda _: np.where(called, "call", "wait"), learner="linear")
    assert [max(each.policy.values()) for each in report.groups] == [1] * 4


def test_over_several_steps_a_states_gain_is_its_exact_advantage():
    problem, policy = jo.problems.garnet(2, 2, 2, gamma=0.8), np.eye(2)
    q = np.asarray(jo.oracles.q_values(problem, policy))
    report = jo.evaluate(jo.collect(problem, 300, max_steps=20), policy, gamma=0.8)
    gains = {each.where: each.gain for each in report.groups}
    for state in range(2):
        found = gains[f"state is {state}"]
        assert found.low < q[state, state] - q[state].mean() < found.high
