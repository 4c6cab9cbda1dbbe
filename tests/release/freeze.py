"""Store what a release writes and offers, for every later one to be tested against.

Run it with that release installed from a checkout: `python -m tests.release.freeze FOLDER`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxoffpac as jo
from tests.release import cases, interface


def returned(files):
    """The objects that public calls hand out, whose own names are public too."""
    log = jo.read_log(cases.decisions(), **cases.POLICIES["table"])
    table = jo.load_policy(files / "table")
    report = jo.evaluate(log, table, gamma=0.9)
    comparison = jo.compare(log, always=["call", "wait"], gamma=0.9)
    return {
        "log": log,
        "report": report,
        "comparison": comparison,
        "difference": comparison.difference("call", "wait"),
        "table policy": table,
        "network policy": jo.load_policy(files / "network"),
        "rules": jo.load_policy(files / "rules"),
    }


def write_files(files):
    expected = {}
    for name in cases.RUNS:
        cases.run(name, cases.HALFWAY, files / "checkpoints" / name)
        expected[name] = cases.outcome(cases.run(name))
    grid = {"gamma": [0.5, 0.9]}
    result = jo.sweep(cases.dr(), cases.tables(), seeds=2, steps=20, record_every=10, grid=grid)
    result.save(files / "sweep")
    expected["sweep"] = cases.outcome(result)
    for name, layout in cases.POLICIES.items():
        log = jo.read_log(cases.decisions(), **layout)
        report = jo.improve(log, gamma=0.9, steps=200, hidden=(4,))
        report.save(files / name)
        expected[name] = report.policy.predict(cases.decisions()).iloc[:, -1].to_numpy()
    cases.run("cells").save(files / "cells")
    log = jo.read_log(cases.decisions().drop(columns="episode"), **cases.ONE_STEP)
    for name, design in cases.DESIGNS.items():
        report = jo.improve(log, holdout=0.3, **design)
        report.save(files / name)
        expected[name] = report.policy.predict(cases.decisions()).iloc[:, -1].to_numpy()
    jo.evaluate(log, always="call").save(files / "evaluation")
    jo.compare(log, always=["call", "wait"]).save(files / "comparison")
    np.savez(files / "expected.npz", **expected)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch))
        names = interface.names(returned(Path(scratch)))
        shutil.make_archive(str(folder / "files"), "zip", scratch)
    shown = interface.documented(names, Path(jo.__file__).parents[1])
    offered = {"names": shown, "flags": interface.flags()}
    lines = {
        part: ",\n".join(f"    {json.dumps(name)}: {json.dumps(v)}" for name, v in found.items())
        for part, found in offered.items()
    }
    parts = ",\n".join(f'  "{part}": {{\n{text}\n  }}' for part, text in lines.items())
    (folder / "interface.json").write_text(f"{{\n{parts}\n}}\n", encoding="utf-8")
