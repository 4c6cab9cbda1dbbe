"""Allowed actions that depend on any columns: as read, learned, saved, and in SQL."""

import contextlib
import runpy
import sqlite3

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxoffpac as jo
from jaxoffpac.logs.predict import allowed_by
from jaxoffpac.logs.reading.features import read_features
from jaxoffpac.logs.reading.table import Table

ACTIONS = np.array(["drug", "surgery", "wait"])
QUICK = {"holdout": 0.3, "learner": "linear"}


def by_age(rows):
    fit = (rows.age < 65) & (rows.ward != "east")
    return pd.DataFrame({"surgery": fit, "drug": (rows.age >= 30.25) | rows.adult, "wait": True})


def by_build(rows):
    return pd.DataFrame({"surgery": rows.age + 20 * rows.x < 55, "drug": True, "wait": True})


def by_ward(rows):
    return pd.DataFrame({"surgery": rows.ward != "east", "drug": rows.ward != "west", "wait": True})


WARDS = pd.DataFrame(
    {"Ward": ["east", "east", "west", "west"], "action": ["drug", "wait", "surgery", "wait"]}
)


def patients(seed, allowed=by_age, size=1_200):
    """Surgery is best, and then the drug if x is positive. The log keeps to what is allowed."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.uniform(20, 90, size), "x": rng.normal(size=size)})
    rows = rows.assign(ward=rng.choice(["east", "west", "north"], size), adult=rows.x > -1)
    rows["action"] = ACTIONS[
        np.argmax(allowed(rows)[ACTIONS].to_numpy() * rng.random((size, 3)), 1)
    ]
    return rows.assign(reward=worth(rows, rows.action) + rng.normal(0, 0.3, size))


def worth(rows, actions):
    return 2 * (actions == "surgery") + np.sign(rows.x) * (actions == "drug")


def in_sql(rows, path):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("people", database)
        return [a for (a,) in database.execute(f"SELECT {path.read_text()} FROM people")]


@pytest.mark.parametrize("how", [{"rules": 1}, {"hidden": ()}], ids=["rules", "linear"])
@pytest.mark.parametrize(("allowed", "truth"), [(by_age,) * 2, (WARDS, by_ward), (by_build,) * 2])
def test_every_form_of_the_policy_keeps_to_what_is_allowed(allowed, truth, how, tmp_path):
    log = jo.read_log(patients(0, truth), one_step=True, features=["x"], allowed=allowed)
    report = jo.improve(log, **QUICK, **how)
    report.save(tmp_path / "out")
    fresh = patients(1, truth, 3_000)
    fresh.loc[:3, "age"] = 65, np.nextafter(65, 0), 30.25, np.nan
    masks, actions = truth(fresh), report.policy.act(fresh)
    assert all(masks[action][actions == action].all() for action in ACTIONS)
    best = np.max([np.where(masks[a], worth(fresh, a), -9) for a in ACTIONS], 0).mean()
    assert worth(fresh, actions).mean() > best - 0.06
    assert report.gain_established
    assert abs(report.value.estimate - best) < 0.2

    saved = jo.load_policy(tmp_path / "out")
    if allowed is by_build:
        assert "allowed_surgery" in str(report)
        with pytest.raises(jo.InputError, match="Add the column 'allowed_"):
            saved.act(fresh)
        fresh = fresh.join(masks.add_prefix("allowed_"))
    script = runpy.run_path(tmp_path / "out" / "policy" / "predict.py")
    assert [*saved.act(fresh)] == [*script["act"](fresh)] == [*actions]
    if "rules" in how:
        assert in_sql(fresh, tmp_path / "out" / "policy.sql") == [*actions]


CUTS = st.sampled_from([-1e-3, 0, 0.1, 1 / 3, 2, 49.5, 65, 1e3])


@settings(max_examples=6, deadline=None)
@given(st.sampled_from(["lt", "le", "gt", "ge"]), CUTS, CUTS, st.integers(0, 4), st.booleans())
def test_a_functions_thresholds_are_found_to_the_last_bit(kind, first, second, visit, either):
    def allowed(rows):
        old, other = getattr(rows.age, kind)(first), (rows.x > second) | (rows.visit == visit)
        return pd.DataFrame(
            {"surgery": old | other if either else old & other, "drug": True, "wait": True}
        )

    rows = patients(0, size=300).assign(visit=np.arange(300) % 5)
    log = jo.read_log(rows, one_step=True, features=["age", "x", "visit"], allowed=allowed)
    (found,) = log.restrictions
    assert not found.flagged
    assert (log.allowed_at(log.states) == allowed(rows)[ACTIONS]).all(axis=None)
    for name, cut in ("age", first), ("x", second):
        for value in cut, np.nextafter(cut, 1e9), np.nextafter(cut, -1e9), np.nan:
            edge = rows.assign(**{name: value})
            if name in found.schema.features:
                assert (
                    allowed_by(found.trees, read_features(Table(edge), found.schema))
                    == allowed(edge)[ACTIONS]
                ).all(axis=None)


def test_a_table_policy_keeps_to_it_in_states_that_the_log_lacks():
    rows = patients(0, by_ward)
    log = jo.read_log(rows, one_step=True, state=["ward", "adult"], allowed=WARDS)
    policy = jo.improve(log, holdout=0.3, learner="table", steps=200).policy
    assert policy.probabilities({"ward": "east", "adult": "unknown"})["surgery"] == 0
    assert policy.probabilities(("west", "unknown"))["drug"] == 0


def test_a_lone_state_column_may_go_by_its_default_name(tmp_path):
    log = jo.read_log(patients(0, by_ward), one_step=True, state="ward", allowed=WARDS)
    jo.improve(log, all_data=True, steps=200).policy.save(tmp_path / "out")
    script = runpy.run_path(tmp_path / "out" / "predict.py")
    for chances in jo.load_policy(tmp_path / "out").probabilities, script["predict"]:
        assert chances({"state": "east"})["surgery"] == chances("west")["drug"] == 0


def test_a_budget_over_features_keeps_to_it_and_counts_by_weight():
    rows = patients(0).assign(w=lambda rows: 1 + 9 * (rows.x < 0))
    log = jo.read_log(rows, one_step=True, features=["x"], allowed=by_age, weight="w")
    policy = jo.improve(log, max_share={"surgery": 0.2}, hidden=(), all_data=True).policy
    chances = policy.probabilities(rows)["surgery"]
    assert not chances[~by_age(rows).surgery].any()
    assert np.average(chances, weights=rows.w) == pytest.approx(0.2, abs=1e-3)


def test_a_policy_that_breaks_it_is_refused_with_the_row():
    rows = patients(0, size=50)
    log = jo.read_log(rows, one_step=True, features=["x"], allowed=by_age)
    first = (~by_age(rows).surgery).argmax() + 1
    with pytest.raises(jo.InputError, match=f"'surgery' in row {first}, which --allowed forbids"):
        jo.evaluate(log, always="surgery")


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        (lambda rows: rows.age > 1, "gave Series.*a column for each action: drug, surgery, wait"),
        (lambda rows: by_age(rows).drop(columns="drug"), "no column 'drug'"),
        (lambda rows: by_age(rows).assign(wait=rows.age), "column 'wait', row 1,.*True or False"),
        (lambda rows: by_age(rows).mul(rows.index != 6, axis=0), "row 7, allowed permits none"),
        (lambda rows: by_age(rows).assign(drug=rows.reward > 0), "'reward', which is the reward"),
        (WARDS.rename(columns={"Ward": "wing"}), "'wing' .* does not describe"),
        (WARDS.replace("west", "West"), "'ward', row 3 .* the log has 'west'"),
        (WARDS.assign(action="pray"), r"row \d+, the table permits none"),
    ],
)
def test_bad_input_is_refused(allowed, message):
    with pytest.raises(jo.InputError, match=message):
        jo.read_log(patients(0, size=50), one_step=True, features=["x"], allowed=allowed)
