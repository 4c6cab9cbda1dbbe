"""A sweep's checkpoint: a manifest, and the newest snapshot of each group of runs."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import index
from pathlib import Path
from typing import Any

from jaxoffpac.errors import InputError
from jaxoffpac.storage import folders, locks
from jaxoffpac.storage.manifests import (
    FORMAT_VERSION,
    MANIFEST,
    find_manifest,
    read_manifest,
    write_manifest,
)
from jaxoffpac.sweeps import devices
from jaxoffpac.sweeps.case import Case
from jaxoffpac.sweeps.checkpoints import migrations, snapshots
from jaxoffpac.sweeps.checkpoints.identity import Identity
from jaxoffpac.sweeps.checkpoints.snapshots import LAST_RENAMING_FORMAT, Snapshot
from jaxoffpac.sweeps.descriptions import Json

KIND = "checkpoint"


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Check a checkpoint folder, and keep other runs out of it."""

    def hold() -> None:
        folders.check_creatable(folder)
        stack.enter_context(locks.claim(folder))
        if not (folders.is_vacant(folder) or find_manifest(folder)):
            raise InputError(
                f"The checkpoint folder {folder} holds files that are not jaxoffpac's, or its "
                f"{MANIFEST} is damaged. Choose another folder."
            )

    with ExitStack() as stack:
        devices.on_first_host(hold)
        yield


def divided(folder: Path, axes: Mapping[str, Sequence[Json]], cells: int) -> list[Path]:
    """A checkpoint folder for each cell along `axes`. Without any axes, that is `folder` itself."""
    labels = [[name, values] for name, values in axes.items()]

    def check() -> None:
        manifest = {} if folders.is_vacant(folder) else read_manifest(folder, KIND)
        begun = any(map(_begun, [folder, *_cells(folder)]))
        if begun and (then := manifest.get("cell_axes", [])) != labels:
            raise InputError(
                f"The checkpoint in {folder} was made with different algorithms, problems or "
                f"choices ({then!s:.200}, now {labels!s:.200}). Use the same to resume it, or "
                "another folder to start afresh."
            )
        if axes and not begun:
            folder.mkdir(parents=True, exist_ok=True)
            write_manifest(folder, KIND, {"cell_axes": labels}, files=())

    devices.on_first_host(check)
    return [folder / f"cell-{cell}" for cell in range(cells)] if axes else [folder]


def begun_in(folder: Path) -> int:
    """The format in which the folder's sweep took its first steps."""
    manifest = find_manifest(folder)
    first = manifest.get("begun_in", manifest.get("format", FORMAT_VERSION))
    begun = any(map(_begun, [folder, *_cells(folder)]))
    return first if first in range(FORMAT_VERSION) and begun else FORMAT_VERSION


def remove(folder: Path) -> None:
    """Delete a checkpoint, and its folder if that holds nothing else."""
    for cell in _cells(folder):
        remove(cell)
    for snapshot in snapshots.find(folder):
        snapshots.discard(snapshot)
    folders.remove_output(folder)


class Checkpoints:
    """The checkpoint folder of one sweep. Every host reads it; the first one writes."""

    def __init__(self, folder: Path, case: Case, identity: Identity, schedule: list[int]) -> None:
        self.folder, self.identity, self.schedule = folder.resolve(), identity, schedule
        self.group_size: int | None = None
        self.begun_in = begun_in(folder)
        manifest = {} if folders.is_vacant(folder) else read_manifest(folder, KIND)
        if _begun(folder):
            try:
                self._adopt(manifest, case)
            except (KeyError, TypeError, AttributeError, IndexError) as error:
                raise InputError(f"{self.folder / MANIFEST} is damaged.") from error
        # No host may write before all have read.
        devices.agree(0)

    def begin(self, group_size: int) -> None:
        def write() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            if _commits_by_renaming(self.folder):
                snapshots.adopt_renamed(self.folder)
            details = {"schedule": self.schedule, "group_size": group_size}
            details |= {"begun_in": self.begun_in, **self.identity.to_manifest()}
            write_manifest(self.folder, KIND, details, files=())

        self._write(write)

    def load(self, group: int) -> Snapshot | None:
        """The newest snapshot of a group, if it has one."""
        found = snapshots.whole(self.folder, group)
        return snapshots.read(found[-1]) if found else None

    def save(self, group: int, snapshot: Snapshot) -> None:
        self._write(lambda: snapshots.write(self.folder, group, snapshot))

    def _adopt(self, manifest: Mapping[str, Any], case: Case) -> None:
        """Continue an earlier sweep, if it is the same one."""
        recorded, self.group_size = list(manifest["schedule"]), index(manifest["group_size"])
        earlier = Identity.from_manifest(migrations.current_manifest(manifest, case, self.begun_in))
        changes, doubtful = self.identity.changes(earlier)
        if changes:
            raise InputError(
                f"The checkpoint in {self.folder} was made with different {changes[0]}. "
                "Use the same settings to resume it, or another folder to start afresh."
            )
        if self.schedule[-1] < recorded[-1]:
            raise InputError(
                f"The checkpoint in {self.folder} is of a sweep of {recorded[-1]:,} steps. "
                "Ask for at least as many, or use another folder."
            )
        if doubtful:
            warnings.warn(
                f"The checkpoint in {self.folder} was made with different {doubtful[0]}, but also "
                "with another JAX, jaxoffpac or device, which may explain that. It is resumed.",
                stacklevel=1,
            )
        self.identity = self.identity.after(earlier)
        self.schedule = recorded + [step for step in self.schedule if step > recorded[-1]]

    def _write(self, write: Callable[[], None]) -> None:
        def explained() -> None:
            try:
                write()
            except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter.
                cause = str(error).partition("[source")[0]
                raise InputError(
                    f"Cannot write to the checkpoint folder {self.folder}; is the disk full? "
                    "Earlier checkpoints are intact: run again to resume. "
                    f"The system said: {cause:.300}"
                ) from error

        devices.on_first_host(explained)


def _cells(folder: Path) -> list[Path]:
    own = (path for path in folder.glob("cell-*") if path.name.removeprefix("cell-").isdigit())
    return [path for path in own if find_manifest(path).get("kind") == KIND]


def _commits_by_renaming(folder: Path) -> bool:
    return int(find_manifest(folder).get("format", FORMAT_VERSION)) <= LAST_RENAMING_FORMAT


def _begun(folder: Path) -> bool:
    """A sweep that failed before its first whole snapshot has no claim to the folder."""
    return bool(snapshots.find(folder) if _commits_by_renaming(folder) else snapshots.whole(folder))
