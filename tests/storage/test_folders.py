"""Only what the package wrote is ever replaced, and a bad destination is found before any work."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jaxoffpac as jo
from jaxoffpac.errors import InputError
from jaxoffpac.storage import folders, locks, manifests, npz

RELEASED = Path(__file__).parents[1] / "release" / "6f07f2b" / "files.zip"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, files, overwrite=True):
    with folders.output_folder(folder, "report", {}, overwrite) as draft:
        put(draft, files)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def elsewhere(function):
    """Call it as another run would."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    "manifest",
    ['{"name": "app"}', '{"format": 1, "kind": "report"}', "[1]", "", '{"format": 2, "files": []}'],
)
def test_a_folder_with_an_unrelated_manifest_is_refused(tmp_path, manifest):
    put(tmp_path, {"manifest.json": manifest, "report.json": "mine"})
    before = contents(tmp_path)
    for overwrite in False, True:
        with pytest.raises(InputError, match="not jaxoffpac's") as refusal:
            save(tmp_path, {"report.json": "new"}, overwrite)
        assert "overwrite" not in str(refusal.value).replace(str(tmp_path), "")
    assert contents(tmp_path) == before


def test_replacing_keeps_every_other_file(tmp_path):
    mine = {"notes.txt": "a", "policy/notes.txt": "b", "plots/one.png": "c", ".DS_Store": "d"}
    put(tmp_path, {".DS_Store": "d"})
    save(tmp_path, {"kept": "old", "gone": "old", "policy/gone": "old", "sub/gone": "old"}, False)
    put(tmp_path, mine)
    save(tmp_path, {"kept": "new"})
    found = contents(tmp_path)
    assert json.loads(found.pop("manifest.json"))["files"] == ["kept"]
    assert found == {name: text.encode() for name, text in (mine | {"kept": "new"}).items()}
    assert not (tmp_path / "sub").exists()


@pytest.mark.parametrize("obstacle", ["policy/table", "policy", "policy/table/inner"])
def test_a_collision_is_refused_before_and_after_the_work(tmp_path, obstacle):
    save(tmp_path, {"report": "old"})
    put(tmp_path, {obstacle: "mine"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="did not write"):
        folders.check_writable(tmp_path, True, ["policy/table"])
    with pytest.raises(InputError, match="did not write"):
        save(tmp_path, {"report": "new", "policy/table": "new"})
    assert contents(tmp_path) == before


def test_a_link_is_not_followed(tmp_path):
    out, kept = tmp_path / "out", tmp_path / "kept"
    save(out, {"policy/table": "old"})
    (out / "policy").rename(kept)
    (out / "policy").symlink_to(kept)
    with pytest.raises(InputError, match="did not write"):
        save(out, {"policy/table": "new"})
    save(out, {"report": "new"})
    assert contents(kept) == {"table": b"old"}


@pytest.mark.parametrize("name", ["table", "network", "sweep"])
def test_a_released_folder_is_judged_by_what_its_kind_held(tmp_path, name):
    shutil.unpack_archive(RELEASED, tmp_path)
    mine = {"policy/notes.txt": "mine"} | ({} if name == "table" else {"policy.csv": "mine"})
    put(tmp_path / name, mine)
    save(tmp_path / name, {"new": ""})
    assert set(contents(tmp_path / name)) == {"manifest.json", "new", *mine}


@pytest.mark.parametrize(("array", "kept"), [("probs", []), ("mine", ["policy.npz"])])
def test_a_released_sweep_without_a_policy_file_has_no_claim_to_the_name(tmp_path, array, kept):
    shutil.unpack_archive(RELEASED, tmp_path)
    np.savez(tmp_path / "sweep" / "policy.npz", **{array: np.ones(2)})
    save(tmp_path / "sweep", {"new": ""})
    assert {path.name for path in (tmp_path / "sweep").iterdir()} == {"manifest.json", "new", *kept}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("earlier", [True, False])
def test_a_kill_at_any_change_leaves_the_old_or_the_new_results_whole(earlier, tmp_path):
    old, new = {"one": "old", "sub/two": "old"}, {"one": "new", "sub/three": "new"}

    def killed_at(moment, folder):
        """From that change on nothing reaches the disk, so no clean-up does."""
        changes = itertools.count()

        def mortal(change):
            def call(*given, **named):
                if next(changes) >= moment:
                    raise Killed
                if change is rename:
                    raise OSError("As on a bucket mount")
                return change(*given, **named)

            return call

        rename = os.rename
        names = "rename", "replace", "unlink", "rmdir"
        dying = mock.patch.multiple(os, **{name: mortal(getattr(os, name)) for name in names})
        with dying, contextlib.suppress(Killed):
            save(folder, new)
            return False
        return True

    outcomes = []
    for moment in itertools.count():
        folder = tmp_path / str(moment) / "out"
        if earlier:
            save(folder, old)
        if not killed_at(moment, folder):
            break
        folders.finish_saving(folder)
        listed = manifests.find_manifest(folder).get("files", ())
        outcomes.append({name: (folder / name).read_text() for name in listed})
        save(folder, {"last": ""})
        assert set(contents(folder)) == {"manifest.json", "last"}
    first = outcomes.index(new)
    assert outcomes == [old if earlier else {}] * first + [new] * (len(outcomes) - first)
    assert 0 < first < len(outcomes) - 3


@pytest.mark.parametrize("inner", ["", "policy"])
def test_a_policy_loads_after_a_kill_among_the_moves(inner, tmp_path):
    shutil.unpack_archive(RELEASED, tmp_path)
    draft = shutil.copytree(tmp_path / "network", tmp_path / "table" / folders.DRAFT)
    manifests.write_manifest(draft, "report", {})
    (tmp_path / "table" / "policy" / "parameters.npz").unlink()
    assert jo.load_policy(tmp_path / "table" / inner).schema.features == ("age",)


@pytest.mark.parametrize("address", ["gs://bucket/run", "s3://bucket"])
def test_a_buckets_address_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Mount the bucket"):
        jo.sweep(jo.TwoTimescale(), jo.problems.aliased(), checkpoint=address)
    with pytest.raises(InputError, match="Mount the bucket"):
        save(Path(address), {})
    assert list(tmp_path.iterdir()) == []


def test_an_unwritable_folder_is_refused_with_the_systems_reason(tmp_path, monkeypatch):
    def denied(**_):
        raise PermissionError(13, "Permission denied")

    put(tmp_path, {"file": ""})
    with pytest.raises(InputError, match="file is a file"):
        folders.check_writable(tmp_path / "file" / "out", False)
    monkeypatch.setattr("tempfile.TemporaryFile", denied)
    with pytest.raises(InputError, match="out: Permission denied"):
        folders.check_writable(tmp_path / "new" / "out", False)


def test_two_runs_never_share_a_folder(tmp_path, monkeypatch):
    def second(out):
        with folders.reserved(out, "name", True, ()) as folder:
            return folder

    monkeypatch.chdir(tmp_path)
    with folders.reserved(None, "name", False, ()) as first:
        assert (first, elsewhere(lambda: second(None))) == (Path("runs/name"), Path("runs/name-2"))
        with pytest.raises(InputError, match="Another run is using runs/name"):
            elsewhere(lambda: second(first))
    assert list(tmp_path.iterdir()) == []


def test_a_killed_run_holds_nothing(tmp_path):
    script = """
import pathlib, sys
from jaxoffpac.storage import locks
with locks.claim(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""
    command, pipe = [sys.executable, "-c", script, tmp_path / "out"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as run:
        run.stdout.readline()
        with pytest.raises(locks.InUseError):
            save(tmp_path / "out", {})
        run.kill()
    save(tmp_path / "out", {})
    assert list(contents(tmp_path)) == ["out/manifest.json"]


def test_arrays_keep_their_types_and_open_with_numpy_alone(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 2))
    kinds = jnp.bfloat16, jnp.float8_e4m3fn, np.float16, float, int, bool
    arrays = {f"a/{np.dtype(kind)}": values.astype(kind) for kind in kinds} | {"file": values[0, 0]}
    npz.write_arrays(tmp_path / "new.npz", arrays)
    with np.load(tmp_path / "new.npz") as plain:
        assert list(plain) == list(arrays)
        for name, array in npz.read_arrays(tmp_path / "new.npz").items():
            np.testing.assert_array_equal(array, arrays[name], strict=True)
            np.testing.assert_array_equal(plain[name], arrays[name].astype(float))
    np.savez(tmp_path / "released.npz", kernel=arrays["a/bfloat16"])
    assert (npz.read_arrays(tmp_path / "released.npz")["kernel"] == arrays["a/bfloat16"]).all()
    with pytest.raises(ValueError, match="pickle"):
        npz.write_arrays(tmp_path / "objects.npz", {"table": np.array([{}])})
