"""One run at a time in a folder. The system holds the lock, so it ends with its process."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from jaxoffpac.errors import InputError

_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


class InUseError(InputError):
    """Another run holds the folder."""


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, which need not exist. Claims may be nested."""
    target = folder.resolve()
    if target in _held.get():
        yield
        return
    with ExitStack() as undo:
        try:
            for parent in reversed(target.parents):
                if not parent.exists():
                    parent.mkdir(exist_ok=True)
                    undo.callback(remove_if_empty, parent)
            # Beside the folder where that is possible, so that a new one appears only when whole.
            inside = target.is_dir() and not os.access(target.parent, os.W_OK)
            home = target if inside else target.parent
            undo.enter_context(_locked(home / f".{target.name}.jaxoffpac-lock"))
        except BlockingIOError as error:
            raise InUseError(
                f"Another run is using {folder}. Wait for it to end, or choose another folder."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
        undo.callback(_held.reset, _held.set((*_held.get(), target)))
        yield


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """filelock's own `FileLock` would leave its file behind, in the user's folder."""
    while True:
        with path.open("ab") as file:
            if not _lock(file) or _is_at(path, file):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _lock(file: BinaryIO) -> bool:
    """Whether the file system has locks, which bucket mounts and some clusters lack."""
    import filelock  # A sweep that writes nothing need not wait for it.

    try:
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise BlockingIOError
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP):
            raise
        return False
    return True


def _is_at(path: Path, file: BinaryIO) -> bool:
    """Its last holder may have removed the file since it was opened."""
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))
