"""Coverage of `compare`'s differences, and of the gains of its leader's groups.

    python -m benchmarks logs compare [--logs 100] [--families NAME ...]

With `--families`, the other families keep their stored figures.
"""

import collections
import dataclasses
import json
import re

import numpy as np
import pandas as pd
import tyro
from tqdm import trange

import jaxoffpac as jo
from benchmarks.common import RESULTS, save
from tests.logs.families import SOUND

WORLDS = 10


def meets(rows: pd.DataFrame, where: str) -> np.ndarray:
    """Which rows a group's words describe."""
    met = np.ones(len(rows), bool)
    for name, words in (each.split(" is ") for each in where.split("; ")):
        column = rows[name]
        limits = dict(re.findall(r"(above|up to|from|(?<=\d )to) (\S+)", words))
        if limits:
            low = column >= float(limits["from"]) if "from" in limits else True
            high = column <= float(limits.get("up to", limits.get("to", np.inf)))
            inside = low & high & (column > float(limits.get("above", -np.inf)))
        else:
            labels = re.split(", | or ", words.removeprefix("not "))
            codes, distinct = pd.factorize(column)
            texts = [f"{x:g}" if column.dtype != "category" else x for x in distinct]
            inside = np.isin([*texts, "empty"], labels)[codes] != words.startswith("not ")
        met &= np.asarray(inside | (column.isna() & words.endswith("or empty")))
    return met


def study(name: str, logs: int, first_world: int) -> dict[str, object]:
    hits = collections.defaultdict(list)
    for number in trange(WORLDS, desc=name, disable=None):
        world = dataclasses.replace(SOUND[name], world=first_world + number)
        values, decisions = {key: world.rival_value(key) for key in world.rivals}, {}
        for seed in range(number, logs, WORLDS):
            case = world.case(seed)
            found = jo.compare(
                jo.read_log(case.frame, **case.layout), world.rivals, gamma=case.gamma
            )
            truths = [
                (each, values[each.first] - values[each.second]) for each in found.differences
            ]
            hits["differences"] += [d.low <= truth <= d.high for d, truth in truths]
            hits["joint"].append(all(d.joint_low <= truth <= d.joint_high for d, truth in truths))
            groups = found.policies[found.leader].groups
            for group in (each for each in groups if each.gain and len(groups) > 1):
                if found.leader not in decisions:
                    decisions[found.leader] = world.decisions(world.rivals[found.leader])
                rows = decisions[found.leader]
                own = rows[["gain", "weight"]][meets(rows, group.where)]
                truth = np.average(own.gain, weights=own.weight)
                hits["groups"].append(group.gain.low <= truth <= group.gain.high)
    found = {key: {"count": len(each), "coverage": np.mean(each)} for key, each in hits.items()}
    return {"logs": logs, **found}


def main(logs: int = 100, families: tuple[str, ...] = tuple(SOUND), world: int = 100) -> None:
    fresh, stored = (
        {name: study(name, logs, world) for name in families},
        RESULTS / "logs_compare.json",
    )
    results = (json.loads(stored.read_bytes()) if stored.exists() else {}) | fresh
    results = {name: results[name] for name in SOUND if name in results}
    targets = {
        f"{name}: {key} covered in at least 93%": found[key]["coverage"] >= 0.93
        for name, found in results.items()
        for key in ("differences", "joint", "groups")
    }
    save("logs_compare", results, targets)


if __name__ == "__main__":
    tyro.cli(main)
