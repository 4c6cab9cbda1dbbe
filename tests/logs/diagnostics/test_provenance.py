"""Knowing the rows that a policy learned from."""

import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest

import jaxoffpac as jo
from jaxoffpac.cli import main
from jaxoffpac.logs.diagnostics.provenance import provenance, was_learned_from
from jaxoffpac.logs.policies.table_policy import TablePolicy

GARNET = jo.problems.garnet(6, 2, 3, gamma=0.9)


def customers(seed, size=1_000, digits=12):
    rng = np.random.default_rng(seed)
    columns = {"income": rng.normal(size=size).round(digits), "plan": rng.choice([*"pq"], size)}
    outcomes = {"action": rng.choice([*"ab"], size), "reward": rng.integers(2, size=size)}
    return pd.DataFrame(columns | outcomes)


def read(rows, features=("income", "plan")):
    return jo.read_log(rows, one_step=True, features=list(features))


def taught_by(log, seen=None):
    policy = TablePolicy.from_array(np.eye(2))
    return dataclasses.replace(policy, learned_from=provenance(log, seen or log))


@pytest.mark.parametrize(
    "changed",
    [
        lambda rows: read(rows.sample(frac=1, random_state=0), ["plan"]),
        lambda rows: read(rows[1:], ["plan", "income"]),
        lambda rows: read(rows[rows.income > 1]),
        lambda rows: read(rows[rows.action == "b"]),
        lambda rows: read(pd.concat([rows, customers(1, 5_000)])),
        lambda rows: read(pd.concat([rows[500:], customers(1, 500)])),
        lambda rows: read(pd.read_csv(io.StringIO(rows[1:].to_csv(index=False)))),
    ],
    ids=["shuffled", "one less", "filtered", "one action", "grown", "moved on", "through text"],
)
def test_a_policy_knows_its_rows(changed):
    assert was_learned_from(taught_by(read(customers(0))), changed(customers(0)))


@pytest.mark.parametrize("digits", [0, 1, 2, 3, 12])
def test_fresh_rows_are_fresh_however_many_repeat_by_chance(digits):
    policy = taught_by(read(customers(0, digits=digits)))
    for seed, size in enumerate([30, 1_000, 1_000, 10_000], 1):
        assert not was_learned_from(policy, read(customers(seed, size, digits)))


def test_further_decisions_for_the_same_people_are_fresh():
    rows = customers(0)
    later = rows.assign(**customers(1)[["action", "reward"]])
    assert not was_learned_from(taught_by(read(rows)), read(later))
    assert was_learned_from(taught_by(read(rows)), read(pd.concat([rows, later])))


def test_episodes_are_known_and_held_out_ones_are_fresh():
    log = jo.read_log(jo.collect(GARNET, 200))
    held, seen = log.split(0.3, 0)
    policy = taught_by(log, seen)
    assert was_learned_from(policy, log.split(0.5, 1)[0])
    assert not was_learned_from(policy, held)
    assert not was_learned_from(policy, jo.read_log(jo.collect(GARNET, 200, seed=1)))


def test_the_saved_table_knows_its_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    customers(0).to_csv("log.csv", index=False)
    log = jo.read_log("log.csv", one_step=True, state="plan")
    jo.improve(log, all_data=True, steps=10).save("learned")
    flags = "log.csv --one-step --state plan --policy learned/policy.csv --out out"
    assert main(["evaluate", *flags.split()]) == 0
    assert "cannot test it" in json.loads((tmp_path / "out/report.json").read_bytes())["verdict"]
    assert was_learned_from("learned/policy.csv", log)


def test_a_damaged_record_is_refused():
    policy = dataclasses.replace(taught_by(read(customers(0))), learned_from="a b")
    with pytest.raises(jo.InputError, match="damaged"):
        was_learned_from(policy, read(customers(0)))
