"""The manifest, which says what a folder is and which of its files this package wrote."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxoffpac.errors import InputError

VERSION = "0.1.0"
FORMAT_VERSION = 4
MANIFEST = "manifest.json"
# Format 1 listed no files.
FORMAT_1_FILES = {
    "sweep": ["arrays.npz", "summary.csv", "curves.png"],
    "figure": ["figure.png", "data.csv", "findings.csv"],
    "report": ["report.json", "report.html"],
    "policy": ["parameters.npz"],
}


def write_manifest(
    folder: Path, kind: str, details: Mapping[str, object], files: Iterable[str] | None = None
) -> None:
    """Record what the folder is, and its `files`: by default all that it now holds."""
    own = {
        "format": FORMAT_VERSION,
        "kind": kind,
        "files": sorted(files_in(folder) if files is None else files),
        "packages": {"jaxoffpac": VERSION}
        | {name: version(name) for name in ("jax", "flax", "optax", "numpy")},
    }
    manifest = own | {name: value for name, value in details.items() if name not in own}
    draft = folder / ".jaxoffpac-manifest"
    draft.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    draft.replace(folder / MANIFEST)


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """The manifest of a folder of the given kind."""
    if not (manifest := find_manifest(folder)):
        raise InputError(f"{folder} is not a saved {kind}: its {MANIFEST} is missing or damaged.")
    if manifest["kind"] != kind:
        raise InputError(f"{folder} holds a saved {manifest['kind']}, not a {kind}.")
    return manifest


def find_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest, or an empty one if it has none that this package wrote."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        written = int(manifest["format"])
        if "jaxoffpac" not in manifest["packages"] or not manifest["kind"].isidentifier():
            return {}
        if written == 1:
            manifest["files"] = _format_1_files(folder, manifest["kind"], manifest.get("settings"))
        elif written <= FORMAT_VERSION:
            manifest["files"] = list(map(str, manifest["files"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
    if written > FORMAT_VERSION:
        raise InputError(f"{folder} has format {written}, which needs a newer jaxoffpac.")
    return manifest


def own_files(folder: Path) -> set[Path]:
    """The manifest and the files that it lists, where they are plain files inside `folder`."""
    folder, manifest = folder.resolve(), find_manifest(folder)
    listed = (folder / name for name in ([MANIFEST, *manifest["files"]] if manifest else []))
    return {p for p in listed if p.is_file() and p.resolve() == p and p.is_relative_to(folder)}


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _format_1_files(folder: Path, kind: str, settings: dict[str, str]) -> list[str]:
    files = FORMAT_1_FILES.get(kind, [])
    if kind == "sweep" and _members(folder / "policy.npz") == ["probs.npy"]:
        return [*files, "policy.npz"]
    if kind != "report" or settings.get("command") != "improve":
        return files
    tabular = find_manifest(folder / "policy").get("architecture") == {"kind": "table"}
    return [*files, f"policy/{MANIFEST}", "policy/parameters.npz", *["policy.csv"] * tabular]


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return []
