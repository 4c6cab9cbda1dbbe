"""The bound on hidden confounding, against a linear programme and a planted cause."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxoffpac as jo


def least_value(rows, odds):
    """Of "always 1", over all inverse propensities that Tan's model allows and that balance."""
    treated = rows[rows.action == 1]
    against = (1 / rows.groupby("state").action.mean() - 1)[treated.state].to_numpy()
    found = optimize.linprog(
        treated.reward / len(rows),
        A_eq=pd.get_dummies(treated.state).T,
        b_eq=rows.groupby("state").size(),
        bounds=np.column_stack([1 + against / odds, 1 + against * odds]),
    )
    return found.fun


@pytest.mark.parametrize("outcome", ["normal", "skewed", "binary"])
def test_at_the_odds_to_overturn_the_sharp_bound_has_no_gain(outcome):
    rng, size = np.random.default_rng(0), 1_500
    state = rng.integers(3, size=size)
    action = 1 * (rng.random(size) < 0.3 + 0.2 * state)
    reward = {
        "normal": 0.8 * action + state + (1 + state) * rng.normal(size=size),
        "skewed": 0.5 * action + rng.lognormal(0.5 * state, 1),
        "binary": 1.0 * (rng.random(size) < 0.2 + 0.2 * action + 0.2 * state),
    }[outcome]
    rows = pd.DataFrame({"state": state, "action": action, "reward": reward})
    report = jo.evaluate(jo.read_log(rows, one_step=True), always=1)
    exact = optimize.brentq(lambda odds: least_value(rows, odds) - reward.mean(), 1, 50, xtol=1e-5)
    assert report.sensitivity.odds_to_overturn == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("states", [1, 40, 400])
def test_states_that_do_not_matter_leave_the_bound_as_it_is(states):
    rng, size = np.random.default_rng(0), 4_000
    action = rng.integers(2, size=size)
    rows = pd.DataFrame({"action": action, "reward": 0.7 * action + rng.normal(size=size)})
    log = jo.read_log(rows.assign(state=rng.integers(states, size=size)), one_step=True)
    report = jo.evaluate(log, always=1, learner="table")

    def bias(odds):
        """For a standard normal outcome, in the half of the rows that were not treated."""
        return (odds - 1 / odds) * stats.norm.pdf(stats.norm.ppf(1 / (1 + odds))) / 2

    exact = optimize.brentq(lambda odds: bias(odds) - report.gain.estimate, 1, 50)
    assert report.sensitivity.odds_to_overturn == pytest.approx(exact, rel=0.06)


def planted(odds, effect=0.0, size=4_000):
    """A hidden cause sets the outcome's sign, and changes the action's odds by exactly `odds`."""
    rng = np.random.default_rng(0)
    age, noise, luck = rng.normal(size=(3, size))
    chance, spread = special.expit(0.4 * np.sign(age)), np.exp(0.4 * noise)
    action = rng.random(size) < chance
    # The worst case: the untreated come more often from below the treated's quantile.
    is_low = rng.random(size) < np.where(action, 1, odds) / (1 + odds)
    share = special.ndtr(luck)
    rank = np.where(is_low, share, 1 + odds * share) / (1 + odds)
    reward = age + effect * action + spread * special.ndtri(rank)
    rows = pd.DataFrame({"age": age, "noise": noise, "action": 1 * action, "reward": reward})
    return rows.assign(chance=np.where(action, chance, 1 - chance))


def report_on(rows, always=1, **layout):
    log = jo.read_log(rows, one_step=True, features=["age", "noise"], **layout)
    return jo.evaluate(log, always=always, learner="linear")


@pytest.mark.parametrize("odds", [1.5, 3])
def test_a_gain_that_a_planted_cause_made_is_overturned_by_its_strength(odds):
    report = report_on(planted(odds))
    assert report.gain_established
    assert report.sensitivity.odds_to_overturn == pytest.approx(odds, rel=0.12)


def test_the_yardstick_is_the_column_that_swayed_the_actions():
    fragile, firm = (report_on(planted(1, effect)) for effect in (0.2, 1.5))
    assert firm.sensitivity.strongest_column == "age"
    assert firm.sensitivity.strongest_odds == pytest.approx(np.exp(0.4), rel=0.15)
    assert "stronger than any that was recorded" in firm.sensitivity.in_words
    assert "randomised trial first" in fragile.next_step


def test_recorded_propensities_leave_no_room_for_a_hidden_cause():
    report = report_on(planted(1, 0.2), propensity="chance")
    assert "safe from hidden causes" in report.sensitivity.in_words
    assert report.sensitivity.odds_to_overturn > 1


def test_without_a_gain_the_odds_are_1_and_where_none_suffice_there_are_none():
    def odds(log, **arguments):
        return jo.evaluate(log, **arguments).to_dict()["sensitivity"]["odds_to_overturn"]

    rng = np.random.default_rng(0)
    action = rng.integers(2, size=400)
    rows = pd.DataFrame({"action": action, "reward": 2 * action + rng.random(400)})
    assert odds(jo.read_log(rows, one_step=True), always=0) == 1
    assert odds(jo.read_log(rows, one_step=True), always=1) is None
    assert odds(jo.collect(jo.problems.garnet(4, 2, 2), 10), always=0, gamma=0.9) is None
