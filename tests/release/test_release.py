"""The two promises: what a release stored still opens, and what it offered still exists."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxoffpac as jo
from jaxoffpac.algorithms.dr_offpac import assembly
from jaxoffpac.algorithms.dr_offpac.corrections import Adjoint
from jaxoffpac.sweeps import upgrades
from tests.release import cases, freeze, interface

RELEASE = Path(__file__).with_name("6f07f2b")
OFFERED = json.loads((RELEASE / "interface.json").read_bytes())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(RELEASE / "files.zip", folder)
    return folder


@pytest.fixture(scope="module")
def expected(files):
    with np.load(files / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("name", cases.RUNS)
@pytest.mark.filterwarnings("ignore:The checkpoint was begun")
def test_a_checkpoint_resumes_and_a_seed_gives_the_same_run(name, files, expected, monkeypatch):
    """Apart from the mended correction, and from the defaults that a checkpoint keeps."""
    monkeypatch.setitem(assembly.CORRECTIONS, "adjoint", Adjoint)
    resumed = cases.run(name, checkpoint=files / "checkpoints" / name)
    algorithm, problem = cases.RUNS[name]()
    monkeypatch.setitem(cases.RUNS, name, lambda: (upgrades.as_begun(algorithm, 1), problem))
    for result in resumed, cases.run(name):
        assert_allclose(cases.outcome(result), expected[name], rtol=2e-3, atol=2e-4)


def test_a_checkpoint_keeps_its_records_and_says_that_the_method_is_mended(expected, tmp_path):
    shutil.unpack_archive(RELEASE / "files.zip", tmp_path)
    for steps in cases.STEPS, 2 * cases.STEPS:
        with pytest.warns(UserWarning, match="begun by an earlier release"):
            result = cases.run("dr-tables", steps, tmp_path / "checkpoints" / "dr-tables")
        assert "later steps follow the mended method" in str(result)
        assert result.description["settings"]["sampling"] == "data"
        released = expected["dr-tables"][:4].reshape(2, 2)
        np.testing.assert_array_equal(result.curves["estimate"][:, 0], released[:, 0])
        assert_allclose(result.curves["estimate"][:, 1], released[:, 1], rtol=0.1)


def test_a_sweep_result_opens_whole(files, expected):
    result = jo.SweepResult.load(files / "sweep")
    np.testing.assert_array_equal(cases.outcome(result), expected["sweep"])
    assert result.policy.shape == (2, 2, 5, 2)
    summary = pd.read_csv(files / "sweep" / "summary.csv", index_col=0)
    assert_allclose(result.summary()[list(summary)], summary)


@pytest.mark.parametrize("name", cases.POLICIES)
def test_a_policy_predicts_as_it_did(name, files, expected):
    found = jo.load_policy(files / name).predict(cases.decisions())
    assert_allclose(found.iloc[:, -1], expected[name], atol=1e-5)


@pytest.mark.parametrize("name", cases.POLICIES)
def test_a_policy_that_is_saved_again_gains_a_script(name, files, expected, tmp_path):
    jo.load_policy(files / name).save(tmp_path / name)
    found = runpy.run_path(tmp_path / name / "predict.py")["predict"](cases.decisions())
    assert_allclose(np.column_stack([*found.values()]).ravel(), expected[name], atol=1e-5)


@pytest.mark.parametrize("name", cases.POLICIES)
def test_a_report_keeps_its_keys_and_can_replace_a_released_one(name, files, tmp_path):
    def keys(content):
        inner = (f"{k}.{each}" for k, v in content.items() if type(v) is dict for each in v)
        return {*content, *inner}

    folder = shutil.copytree(files / name, tmp_path / name)
    released = json.loads((folder / "report.json").read_bytes())
    log = jo.read_log(cases.decisions(), **cases.POLICIES[name])
    jo.evaluate(log, files / name, gamma=0.9).save(folder, overwrite=True)
    assert {path.name for path in folder.iterdir()} == {
        "manifest.json",
        "report.html",
        "report.json",
    }
    lost = keys(released) - keys(json.loads((folder / "report.json").read_bytes()))
    assert {key for key in lost if not key.startswith("settings.")} == set()


def test_no_name_or_argument_is_gone(files):
    now = interface.names(freeze.returned(files))
    assert OFFERED["names"].keys() <= now.keys()
    for name, then in OFFERED["names"].items():
        by_place = [argument for argument in then if not argument.startswith("*")]
        for old, new in zip(by_place, now[name][: len(by_place)], strict=True):
            assert new in (old, f"{old}="), name
        optional = {argument.strip("*=") for argument in now[name] if argument.endswith("=")}
        assert {argument.strip("*=") for argument in then} <= {a.strip("*=") for a in now[name]}, (
            name
        )
        assert all(a in then or a.strip("*=") in optional for a in now[name]), name


def test_no_flag_is_gone():
    now = interface.flags()
    for command, then in OFFERED["flags"].items():
        assert set(then) <= set(now[command]), command
