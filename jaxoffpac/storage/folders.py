"""Output folders: written whole or not at all, and never at the cost of someone else's file."""

import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxoffpac.errors import InputError
from jaxoffpac.storage.locks import InUseError, claim, remove_if_empty
from jaxoffpac.storage.manifests import MANIFEST, files_in, find_manifest, own_files, write_manifest

# What file browsers leave behind, besides hidden files.
STRAYS = "Thumbs.db", "desktop.ini"
# A draft is complete once it has its manifest, and from then on replaces the earlier results.
DRAFT = ".jaxoffpac-draft"


@contextmanager
def reserved(
    folder: Path | None, default: str, overwrite: bool, names: Iterable[str]
) -> Iterator[Path]:
    """Check and hold an output folder; by default the first free `runs/DEFAULT`, `DEFAULT-2`..."""
    numbered = itertools.chain([default], (f"{default}-{n}" for n in itertools.count(2)))
    unused = (path for name in numbered if not os.path.lexists(path := Path("runs", name)))
    for chosen in [folder] if folder else unused:
        check_writable(chosen, overwrite, names)
        with ExitStack() as held:
            try:
                held.enter_context(claim(chosen))
            except InUseError:
                if folder:
                    raise
                continue
            yield chosen
            return


def check_writable(folder: Path, overwrite: bool, names: Iterable[str] = ()) -> None:
    """Refuse, before any work is done, a destination that cannot take the files `names`."""
    check_creatable(folder)
    finish_saving(folder)
    if is_vacant(folder):
        return
    if not (manifest := find_manifest(folder)):
        raise InputError(f"{folder} holds files that are not jaxoffpac's. Choose another folder.")
    if manifest["kind"] == "checkpoint":
        raise InputError(f"{folder} holds a checkpoint. Choose another folder.")
    root, own = folder.resolve(), own_files(folder)
    for name in (MANIFEST, *names):
        path = root / name
        taken = os.path.lexists(path) and path not in own
        detour = path.parent.resolve() != path.parent or path.parent.is_file()
        if taken or detour:
            obstacle = (folder / name).parent if detour else folder / name
            raise InputError(
                f"jaxoffpac did not write {obstacle}, and will not replace it. Move it, or choose "
                "another folder."
            )
    if not overwrite:
        raise InputError(
            f"{folder} holds earlier results. Choose another folder, or replace them with "
            "--overwrite (overwrite=True in Python)."
        )
    for parent in {path.parent for path in own} - {root}:
        check_creatable(parent)


def check_creatable(folder: Path) -> None:
    """Refuse a folder in which no file can be made, with the system's reason."""
    # `Path` shortens "gs://bucket" to "gs:/bucket". A drive on Windows has one letter.
    if scheme := re.match(r"([A-Za-z][\w+.-]+):(/|$)", folder.as_posix()):
        raise InputError(
            f"Cannot write to a {scheme[1]}:// address, only to a folder. Mount the bucket, as "
            "with gcsfuse, and give that folder."
        )
    paths = folder, *folder.absolute().parents
    try:
        nearest = next(path for path in paths if path.exists())
        if not nearest.is_dir():
            raise InputError(f"Cannot write to the folder {folder}: {nearest} is a file.")
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b"0")
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error


def check_spared(output: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse to replace `output`, a file or a folder, at the cost of one of a command's inputs."""

    def files(path: Path) -> set[Path]:
        return own_files(path) if path.is_dir() else {path} if path.is_file() else set()

    for path in filter(None, inputs):
        if any(one.samefile(other) for one in files(output) for other in files(path)):
            raise InputError(f"Replacing {output} would delete {path}. Choose another --out.")


def is_vacant(folder: Path) -> bool:
    """Whether the folder is missing, or empty but for hidden and stray files."""
    return all(path.name.startswith(".") or path.name in STRAYS for path in folder.glob("*"))


@contextmanager
def output_folder(
    folder: Path, kind: str, details: Mapping[str, object], overwrite: bool = False
) -> Iterator[Path]:
    """Yield a draft folder whose files go to `folder`, with a manifest, if the block succeeds."""
    with reserved(folder, kind, overwrite, ()):
        target = folder.resolve()
        inside, beside = _drafts(target)
        draft = inside if target.exists() else beside
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            yield draft
            check_writable(folder, overwrite, files_in(draft))
            write_manifest(draft, kind, details)
        except BaseException:
            (draft / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(draft, ignore_errors=True)
            raise
        finish_saving(target)


def finish_saving(folder: Path) -> None:
    """Move a complete draft's files into `folder`. This also ends a save that was killed."""
    target = folder.resolve()
    for draft in _drafts(target):
        if (draft / MANIFEST).is_file() and not draft.is_symlink():
            with claim(target):
                if target.exists() or not _renamed(draft, target):
                    _exchange(target, draft)


def remove_output(folder: Path) -> None:
    """Delete what this package wrote in an output folder, and the folder if that empties it."""
    for path in own_files(folder):
        path.unlink()
    remove_if_empty(folder)


def _renamed(folder: Path, target: Path) -> bool:
    """Whether it could be done. Bucket mounts rename only files, and each refuses its own way."""
    try:
        folder.rename(target)
    except OSError:
        return False
    return True


def _drafts(folder: Path) -> tuple[Path, Path]:
    """Where the draft of an existing folder lies, and that of a new one."""
    return folder / DRAFT, folder.parent / f".{folder.name}{DRAFT}"


def _exchange(folder: Path, draft: Path) -> None:
    """Put the draft's files in place of the folder's own. It can start again at any point.

    All old files go before the first new one comes, so that the two are never read together.
    """
    listed, waiting = set(find_manifest(draft).get("files", ())), set(files_in(draft)) - {MANIFEST}
    old = {path.relative_to(folder).as_posix() for path in own_files(folder)} - {MANIFEST}
    for name in old - (listed - waiting):
        (folder / name).unlink()
    for name in (*waiting, MANIFEST):
        if (parent := (folder / name).parent).resolve() != parent:
            raise InputError(f"jaxoffpac did not write {parent}, and will not replace it. Move it.")
        parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    shutil.rmtree(draft)
    for name in old - listed:
        remove_if_empty((folder / name).parent)
