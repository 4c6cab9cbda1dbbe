import contextvars
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxoffpac.cli import main
from jaxoffpac.storage import locks
from jaxoffpac.storage.manifests import files_in

pytestmark = pytest.mark.optimised


@pytest.mark.exhaustive
def test_no_arguments_solve_baird(tmp_path, monkeypatch):
    """In a process of its own, which compiles as a user's does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XLA_FLAGS")
    printed = subprocess.check_output([sys.executable, "-m", "jaxoffpac", "train"], text=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert pd.read_csv(folder / "summary.csv")["gap"].item() < 0.01
    assert np.load(folder / "policy.npz")["probs"].shape == (16, 7, 2)
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((folder / "manifest.json").read_text())["seeds"] == list(range(16))
    assert folder.name in printed
    assert main(["train", "--out", str(folder)]) == 2


def test_flags_reach_the_algorithm_and_the_grid(tmp_path):
    mdp = {"transitions": np.full((2, 2, 2), 0.5), "rewards": np.eye(2), "initial": [1, 0]}
    np.savez(tmp_path / "mdp.npz", **mdp, state_features=np.eye(2))
    flags = "--algorithm two-timescale --seeds 2 --steps 4000 --sigma 0.7 --grid actor-step=0,8"
    assert main(["train", str(tmp_path / "mdp.npz"), *flags.split(), f"--out={tmp_path}/out"]) == 0
    frozen, learning = pd.read_csv(tmp_path / "out" / "summary.csv")["mean"]
    assert frozen == pytest.approx(0.5)
    assert learning > 0.95
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["settings"]["sigma"] == 0.7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Unknown command"),
        ("train nothing", "Unknown problem"),
        ("train --algorithm trpo", "Unknown algorithm"),
        ("train --gamma 2", "gamma is 2"),
        ("train --seeds 0", "seeds is 0"),
        ("train --optimizer lion", "lion"),
        ("train --grid actor-step", "NAME=NUMBER"),
        ("train --grid solver=td,cg", "solver is 'cg'"),
        ("train --algorithm ac-dc,ace --solver td", "ace takes no --solver"),
        ("train --baseline algorithm=ace", "no part of this sweep"),
        ("train --out . --overwrite", "not jaxoffpac's"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    try:
        code = main(arguments.split())
    except SystemExit as stop:
        code = stop.code
    assert code == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


SHORT = "train garnet --algorithm two-timescale --seeds 1 --steps 10 --out out --overwrite"


def test_finishing_removes_only_the_checkpoints_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("out.checkpoint").mkdir()
    Path("out.checkpoint/.DS_Store").touch()
    assert main([*SHORT.split(), "--checkpoint", "out.checkpoint"]) == 0
    shutil.copytree("out", "out.checkpoint/so-far")
    (snapshot,) = Path("out.checkpoint").glob("group-*")
    (snapshot / ".DS_Store").touch()
    mine = {".DS_Store", "notes", "drafts/new", "so-far/notes", f"{snapshot.name} copy/notes"}
    for path in (Path("out.checkpoint", name) for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert main([*SHORT.split(), "--steps", "20"]) == 0
    assert "Warning" not in capsys.readouterr().err
    assert set(files_in(Path("out.checkpoint"))) == mine


@pytest.mark.parametrize("folder", ["out", "out.checkpoint"])
def test_a_busy_or_foreign_folder_is_refused_before_training(tmp_path, monkeypatch, capsys, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("jaxoffpac.cli.train.sweep")
    with locks.claim(Path(folder)):
        assert contextvars.Context().run(main, SHORT.split()) == 2
    assert "Another run is using" in capsys.readouterr().err
    Path(folder).mkdir()
    Path(folder, "manifest.json").write_text('{"name": "mine"}')
    assert main(SHORT.split()) == 2
    assert "not jaxoffpac's" in capsys.readouterr().err
    assert files_in(tmp_path) == [f"{folder}/manifest.json"]


def test_several_algorithms_problems_and_choices_make_one_sweep(tmp_path, monkeypatch, capsys):
    def stop(algorithms, problems, grid, **_):
        given.extend([algorithms, problems, grid])
        raise KeyboardInterrupt

    given = []
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("jaxoffpac.cli.train.sweep", stop)
        flags = "--no-whiten --mode adjoint --grid solver=td,gtd --grid batch-size=8"
        main(f"train --algorithm ac-dc,paper baird garnet:4,2,2 {flags}".split())
    algorithms, problems, grid = given
    chosen = [(each.estimator, each.form, each.mode, each.whiten) for each in algorithms.values()]
    assert chosen == [("I", "direct", "adjoint", False), ("DR", "log", "adjoint", False)]
    assert list(problems) == ["baird", "garnet:4,2,2"]
    assert grid == {"solver": ["td", "gtd"], "batch_size": [8]}

    flags = "--centre iqm --curve gap --baseline problem=garnet --no-pool"
    assert main(f"{SHORT} {flags}".replace("garnet", "garnet garnet:10,3,3,1", 1).split()) == 0
    assert "iqm of gap, minus the runs at problem=garnet" in capsys.readouterr().out
    assert pd.read_csv("out/summary.csv")["problem"].tolist() == ["garnet", "garnet:10,3,3,1"]
    assert not Path("out.checkpoint").exists()
