"""Snapshots on disk. Orbax writes each in place, and commits it by adding one last file.

No folder is renamed, which a bucket mount cannot do. A snapshot without that file was cut short,
in its writing or its removal, and counts for nothing.
"""

import functools
import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.sweeps.descriptions import digest

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer

COMMIT = "commit_success.txt"
STEP_DIGITS = 20
# Formats 1 and 2 wrote a snapshot here, and committed it by renaming its folder.
DRAFTS, LAST_RENAMING_FORMAT = ".jaxoffpac-scratch", 2
Snapshot = dict[str, np.ndarray]


def find(folder: Path, group: int | str = "*") -> list[Path]:
    """A group's snapshots, whole or not, oldest first."""
    return sorted(folder.glob(f"group-{group}-step-{'[0-9]' * STEP_DIGITS}"))


def whole(folder: Path, group: int | str = "*") -> list[Path]:
    return [path for path in find(folder, group) if (path / COMMIT).exists()]


def adopt_renamed(folder: Path) -> None:
    """Commit the snapshots of an older format, which are whole because they have their names."""
    for path in set(find(folder)) - set(whole(folder)):
        (path / COMMIT).write_bytes(b"")
    shutil.rmtree(folder / DRAFTS, ignore_errors=True)


def read(path: Path) -> Snapshot:
    try:
        snapshot = dict(_checkpointer().restore(path))
        if bytes(snapshot.pop("checksum")) != bytes(_checksum(snapshot)):
            raise ValueError("wrong checksum")
    except Exception as error:  # Orbax and TensorStore raise many unrelated types.
        raise InputError(
            f"The checkpoint {path} is damaged. Restore it from a copy, or delete it to run its "
            "seeds again from the start."
        ) from error
    return snapshot


def write(folder: Path, group: int, snapshot: Snapshot) -> None:
    """Add a group's newest snapshot, and only then remove the one before it."""
    path = folder / f"group-{group}-step-{int(snapshot['step']):0{STEP_DIGITS}}"
    _keep_newest(folder, group)
    try:
        if not path.exists():
            _checkpointer().save(path, {**snapshot, "checksum": _checksum(snapshot)})
    finally:
        _keep_newest(folder, group)


def discard(path: Path) -> None:
    (path / COMMIT).unlink(missing_ok=True)
    shutil.rmtree(path)


def _keep_newest(folder: Path, group: int) -> None:
    for path in set(find(folder, group)) - set(whole(folder, group)[-1:]):
        discard(path)


def _checksum(snapshot: Snapshot) -> np.ndarray:
    return np.frombuffer(digest(snapshot[name] for name in sorted(snapshot)).encode(), np.uint8)


@functools.cache
def _checkpointer() -> "Checkpointer":
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)
    # Snapshots are whole NumPy arrays, so each host uses Orbax as if it were alone.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(host, {host}, f"host-{host}")
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        multiprocessing_options=alone,
        temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
    )
