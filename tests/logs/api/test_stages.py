"""A trial with one row a person, from its file to a rule for each stage."""

import contextlib
import io
import json
import runpy
import sqlite3
import sys

import numpy as np
import pandas as pd
import pytest

import jaxoffpac as jo
from jaxoffpac.cli import main

STAGES = {"first": ["age", "stage"], "second": ["responded", "score"]}


def trial(seed, size=1_500, policy=None):
    """Lower is better. Drug b costs 0.5, and lets the second stage help those over 50 by 2.

    Responders get no second action. The people's own `stage` is that of their disease.
    """
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.integers(20, 80, size), "stage": rng.integers(1, 3, size)})
    rows["first"] = policy(rows) if policy else rng.choice(["a", "b"], size)
    rows = rows.assign(responded=rng.random(size) < 0.25, score=rng.normal(size=size))
    drawn = np.where(rows.responded, "none", rng.choice(["boost", "switch"], size))
    second = np.asarray(policy(rows)) if policy else drawn
    suits = (second == "boost") == (rows.score > 0)
    helps = ~rows.responded * suits * (1 + 3 * ((rows["first"] == "b") & (rows.age > 50)))
    pain = 10 + 0.5 * (rows["first"] == "b") - helps + rng.normal(0, 0.5, size)
    assert ((second == "none") == rows.responded).all() or policy
    return rows.assign(second=np.where(second == "none", None, second), pain=pain)


def best(rows):
    if rows.get("first") is None or rows["first"].isna().all():
        return np.where(rows.age > 50, "b", "a")
    return np.where(rows.responded, "none", np.where(rows.score > 0, "boost", "switch"))


OPTIMUM = trial(9, 100_000, best).pain.mean()
SECOND = pd.DataFrame({"responded": [True, False, False], "second": ["none", "boost", "switch"]})


def read(rows, **layout):
    return jo.read_log(rows, stages=STAGES, reward="pain", minimise=True, **layout)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    trial(0).to_csv(folder / "trial.csv", index=False)
    SECOND.to_csv(folder / "allowed.csv", index=False)
    flags = "--stages first=age,stage second=responded,score --reward pain --minimise --rules 1"
    files = f"{folder}/trial.csv", f"--allowed={folder}/allowed.csv", f"--out={folder}/out"
    assert main(["improve", *files, *flags.split(), "--holdout", "0.3"]) == 0
    return folder / "out"


def test_each_stage_gets_a_rule_that_looks_ahead(learned):
    policy, report = jo.load_policy(learned), json.loads((learned / "report.json").read_bytes())
    value = trial(9, 100_000, policy.act).pain.mean()
    assert value < OPTIMUM + 0.05
    assert report["value"]["low"] < value < report["value"]["high"] < report["logged"]["low"]
    assert report["gain_established"]
    assert (
        "Lower &#39;pain&#39; is better"
        in (learned / "report.html").read_text().split("</header>")[0]
    )
    assert policy.stages["first"].needed == ["age"]
    assert policy.act({"age": 70}) == "b"
    assert policy.act({"first": "b", "responded": True, "score": 1}) == "none"


def test_the_script_and_the_sql_give_each_person_the_next_action(learned, monkeypatch, capsys):
    policy, rows = jo.load_policy(learned), trial(1, 200)
    rows.loc[:99, ["first", "score", "second"]] = None
    expected = [*policy.act(rows)]
    assert {*expected[:100]} == {"a", "b"}
    assert {*expected[100:]} == {"none", "boost", "switch"}
    script = runpy.run_path(learned / "policy" / "predict.py")
    assert [*script["act"](rows)] == expected
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows.to_sql("people", database)
        for name, rule in ("policy", policy), ("stage-1", policy.stages["first"]):
            query = f"SELECT {(learned / f'{name}.sql').read_text()} FROM people"
            assert [action for (action,) in database.execute(query)] == [*rule.act(rows)]

    rows.to_csv(path := learned.parent / "rows.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["predict.py", str(path)])
    capsys.readouterr()
    script["main"]()
    printed, found = pd.read_csv(io.StringIO(capsys.readouterr().out)), policy.predict(path)
    assert printed.to_numpy().tolist() == found.to_numpy().tolist()
    assert found.groupby("stage").row.nunique().tolist() == [200, 100]


def test_without_rules_each_stage_has_a_model_of_its_history(tmp_path):
    report = jo.improve(read(trial(0), allowed=SECOND), hidden=(), holdout=0.3)
    report.save(tmp_path / "out")
    assert trial(9, 20_000, jo.load_policy(tmp_path / "out").act).pain.mean() < OPTIMUM + 0.12
    rows, script = trial(1, 50), runpy.run_path(tmp_path / "out" / "policy" / "predict.py")
    assert [*script["act"](rows)] == [*report.policy.act(rows)]


def test_the_forms_of_a_regime_agree():
    def allowed(rows):
        fixed = {"a": True, "b": True, "none": rows.responded == 1}
        return pd.DataFrame(fixed | dict.fromkeys(["boost", "switch"], rows.responded == 0))

    log = read(trial(0), allowed=allowed)
    assert (
        log.allowed_at(log.states) == read(trial(0), allowed=SECOND).allowed_at(log.states)
    ).all()
    expected = jo.evaluate(log, best, learner="linear").value
    assert expected.low < OPTIMUM < expected.high
    first = pd.Series(np.where(trial(0).age > 50, "b", "a"))
    for policy in (
        {"first": lambda _: first, "second": best},
        lambda rows: pd.DataFrame({"first": first, "second": best(rows)}),
    ):
        assert jo.evaluate(log, policy, learner="linear").value == pytest.approx(expected)


def test_an_action_on_record_where_none_was_due_is_not_counted():
    def allowed(rows):
        due = rows.responded != 1
        return pd.DataFrame({"a": True, "b": True, "boost": due, "switch": due})

    blank, regime = trial(0), {"always": "b,boost", "learner": "linear"}
    expected = jo.evaluate(read(blank, allowed=SECOND), **regime)
    truth = trial(9, 100_000, lambda rows: np.where("first" in rows, ["boost"] * len(rows), "b"))
    assert expected.value.low < truth.pain.mean() < expected.value.high
    for each in SECOND, allowed:
        found = jo.evaluate(read(blank.fillna({"second": "switch"}), allowed=each), **regime)
        assert found.value == pytest.approx(expected.value)
        assert "the one on record was not counted" in str(found)


@pytest.mark.parametrize("responders_rest", [True, False])
def test_those_who_leave_after_a_visit_are_modelled_by_it(responders_rest):
    """Most responders leave before their second decision, and theirs are the lowest outcomes."""
    rows = trial(0, 3_000)
    rows = rows.assign(pain=rows.pain - 5 * rows.responded)
    if not responders_rest:
        rows.loc[rows.responded, "second"] = np.resize(["boost", "switch"], rows.responded.sum())
    layout, regime = {"allowed": SECOND if responders_rest else None}, {"learner": "linear"}
    whole = jo.evaluate(read(rows, **layout), always="a,boost", **regime)
    rows.loc[rows.responded & (rows.index % 3 > 0), ["second", "pain"]] = np.nan
    found = jo.evaluate(
        read(rows, missing_reward="at-random", **layout), always="a,boost", **regime
    )
    assert found.value.estimate == pytest.approx(whole.value.estimate, abs=0.1)
    assert found.logged.estimate == pytest.approx(whole.logged.estimate, abs=0.1)


def test_a_function_sees_nothing_of_later_stages():
    seen = []
    jo.evaluate(read(trial(0, 100)), lambda rows: seen.append(rows) or best(rows), learner="linear")
    known = {(*rows.columns[rows.notna().any()],) for rows in seen}
    assert known == {
        ("age", "stage", "decision"),
        ("age", "stage", "first", "responded", "score", "decision"),
    }


def test_fixed_regimes_are_compared_in_the_users_sign():
    rows = trial(0).fillna({"second": "boost"})
    rows["pain"] += rows["first"] == "a"
    found = jo.compare(
        read(rows), {"b": {"first": "b", "second": "boost"}}, always=["a,boost"], learner="linear"
    )
    values = [found.policies[name].value.estimate for name in ("b", "a,boost")]
    assert found.best == "b"
    assert 9 < values[0] < values[1] < 11
    assert found.difference("b", "a,boost").estimate == pytest.approx(values[0] - values[1])


@pytest.mark.parametrize(
    ("always", "message"),
    [
        ("a", "'a' for 'second', which no one in the log took"),
        ("a,boost,c", "one for each of first, second"),
        ({"first": "a"}, "an entry for each: first, second"),
        (("a", "none"), r"'none' for 'second' in row \d+, which --allowed forbids"),
    ],
)
def test_an_impossible_regime_is_refused(always, message):
    with pytest.raises(jo.InputError, match=message):
        jo.evaluate(read(trial(0, 100), allowed=SECOND), always=always)
