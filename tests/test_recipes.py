"""The recipes' page runs offline in a process of its own, and its files hold what it recorded."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.test_docs import BLOCK, RECIPES

# Python may open no socket but a local one to wandb's own service, which must hold no other.
BEFORE = """
import json, socket, sys, psutil

def audit(event, arguments):
    looked_up = event in ("socket.getaddrinfo", "socket.gethostbyname")
    if looked_up or (event == "socket.connect" and arguments[0].family != socket.AF_UNIX):
        connections.append(repr(arguments))
        raise OSError("The recipes must run offline.")

connections = []
sys.addaudithook(audit)
"""
AFTER = """
for child in psutil.Process().children(recursive=True):
    connections += map(repr, psutil.Process(child.pid).net_connections("inet"))
found = {
    "connections": connections,
    "values": search.curves["value"].mean("seed").values.tolist(),
    "best": trials.index(best),
    "told": [[trial.params["actor_step"], trial.value] for trial in study.trials],
    "retried": jo.sweep(algorithm.replace(**study.best_params), problem, **options)
    .summary()["mean"]
    .item(),
    "latex": latex,
    "earned": float(sum(rewards)),
    "frames": len(states),
}
with open("found.json", "w") as file:
    json.dump(found, file)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    blocks = [code for _, code in BLOCK.findall(RECIPES.read_text(encoding="utf-8"))]
    (folder / "recipes.py").write_text("\n".join([BEFORE, *blocks, AFTER]), encoding="utf-8")
    own = {f"WANDB_{kind}_DIR": str(folder) for kind in ("CACHE", "CONFIG", "DATA")}
    own |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MPLBACKEND": "agg"}
    subprocess.run([sys.executable, "recipes.py"], cwd=folder, env=os.environ | own, check=True)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "found.json").read_bytes())


def test_nothing_opens_a_connection(found):
    assert found["connections"] == []


def test_optuna_is_told_each_trials_own_value(found):
    assert len({step for step, _ in found["told"]}) == 24
    assert max(value for _, value in found["told"]) == pytest.approx(found["retried"], rel=0.01)


def test_tensorboard_gets_each_trials_curve(folder, found):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("value/trial-3")
    assert [event.step for event in events] == [5_000, 10_000, 15_000, 20_000]
    np.testing.assert_allclose([event.value for event in events], found["values"][3], rtol=1e-6)


def test_wandb_gets_every_record(folder):
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert all(str(step).encode() in log.read_bytes() for step in range(5_000, 25_000, 5_000))
    assert log.read_bytes().count(b"squared_gradient") >= 4


def test_labels_stay_text_in_latex(found):
    assert r"& {Garnet \#0} & {Garnet \#1} \\" in found["latex"]
    assert "\n{[1] default} & 0." in found["latex"]
    assert "\n{50\\% critic\\_step} & 0." in found["latex"]


def test_the_pictured_policy_catches_the_ball(folder, found):
    assert found["earned"] == 1
    with Image.open(folder / "catch.gif") as picture:
        assert picture.n_frames == found["frames"]
