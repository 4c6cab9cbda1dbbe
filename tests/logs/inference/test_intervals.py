"""Intervals against published ones, and how they are printed."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxoffpac as jo
from jaxoffpac.logs.inference.intervals import Estimate, Interval


def interval_of_mean(sample, extremes, units=None):
    size, mean = len(sample), np.mean(sample)
    estimate = Estimate(mean, (sample - mean) / size, np.full(size, 1 / size))
    return estimate.interval(
        np.arange(size) if units is None else units, np.subtract(extremes, mean)
    )


def test_an_outcome_that_never_occurred_has_clopper_and_pearsons_bound():
    found = interval_of_mean(np.zeros(500), (0, 1))
    assert found.high == pytest.approx(stats.binomtest(0, 500).proportion_ci().high, rel=0.01)


def test_rare_outcomes_are_covered_at_every_rate():
    size, counts = 1_000, np.arange(60)
    _, low, high = np.transpose([interval_of_mean(np.arange(size) < k, (0, 1)) for k in counts])
    rates = np.geomspace(1e-4, 0.03, 200)[:, None]
    covered = stats.binom.pmf(counts, size, rates) * ((low <= rates) & (rates <= high))
    assert covered.sum(1).min() > 0.945


@given(st.integers(0, 999), st.integers(3, 30))
def test_units_without_surprises_are_no_surer_than_student(seed, count):
    means = np.random.default_rng(seed).normal(size=count)
    found = interval_of_mean(means.repeat(20), (means.mean(),) * 2, np.arange(count).repeat(20))
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert found.low <= low + 1e-9
    assert found.high >= high - 1e-9
    assert min(low - found.low, found.high - high) == pytest.approx(0, abs=1e-9)


def one_step(actions, rewards, **columns):
    frame = pd.DataFrame({"action": actions, "reward": rewards, **columns})
    return jo.read_log(frame, one_step=True, **{name: name for name in columns})


def test_a_rare_action_that_never_failed_is_not_certain():
    actions = np.where(np.arange(5_000) % 125 == 0, "rare", "usual")
    succeeded = (np.random.default_rng(0).random(5_000) < 0.97) | (actions == "rare")
    report = jo.evaluate(one_step(actions, 1.0 * succeeded), always="rare")
    assert report.value.low < 0.97 < report.value.high <= 1
    assert not report.gain_established


@pytest.mark.parametrize("kind", ["clicks", "losses", "people"])
def test_coverage_where_actions_make_no_difference(kind):
    hits = []
    for seed in range(40):
        rng, columns = np.random.default_rng(seed), {}
        if kind == "clicks":
            actions, rewards, truth = rng.integers(30, size=3_000), rng.random(3_000) < 0.005, 0.005
        elif kind == "losses":
            actions, truth = rng.integers(2, size=500), -1
            rewards = rng.normal(size=500) - 200 * (rng.random(500) < 0.005)
        else:
            actions, columns, truth = rng.integers(2, size=300), {"unit": np.arange(300) // 30}, 0
            rewards = rng.normal(size=10)[columns["unit"]] + rng.normal(size=300)
        report = jo.evaluate(one_step(actions, rewards, **columns), always=0)
        value, gain = report.value, report.gain
        hits.append([value.low <= truth <= value.high, gain.low <= 0 <= gain.high])
    assert (np.mean(hits, 0) >= 0.875).all()


@pytest.mark.parametrize("level", [0, 1e3, 1e6])
def test_digits_follow_the_width_and_the_verdict_ignores_the_level(level):
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=2_000)
    report = jo.evaluate(one_step(actions, level + 6 * actions + rng.normal(size=2_000)), always=1)
    printed = re.search(r"Gain +(\S+) +95%: (\S+) to (\S+)", str(report)).groups()
    assert [*map(float, printed)] == pytest.approx(report.gain, abs=0.006)
    assert len(set(printed)) == 3
    assert report.gain_established


def test_a_row_that_loops_cannot_both_keep_its_weight_and_surprise():
    """State b is rare, and the one row that takes action 1 there stays put, about 20 times over."""
    rng = np.random.default_rng(0)
    states = np.where(np.arange(4_000) < 40, "b", "a")
    ended = pd.DataFrame({"state": states, "action": 0, "reward": rng.random(4_000) < 0.8})
    looping = pd.DataFrame({"state": "b", "action": [1, 0], "reward": [False, True]})
    rows = pd.concat([ended.assign(episode=range(4_000)), looping.assign(episode=4_000)])
    policy = pd.DataFrame(
        {"state": list("abb"), "action": [0, 0, 1], "probability": [1, 0.05, 0.95]}
    )
    value = jo.evaluate(rows, policy, gamma=1).value
    assert value.low < 0.8 < value.high < value.low + 0.1


def test_a_wide_interval_keeps_the_digits_that_set_a_click_rate_apart_from_the_logs():
    assert Interval(0.0051, 0, 0.104).in_words(0.0128) == "0.005 (0.000 to 0.104)"
