"""JAX's persistent cache of compiled programs, which only the command line turns on."""

import os
import re
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

FOLDER = "JAX_COMPILATION_CACHE_DIR"
SHORTEST = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"
MOST_BYTES = 10**9
FAULT = r"Error (reading|writing) persistent compilation cache entry for '([\w.-]*)"


def turn_on() -> None:
    """Keep every program, however quickly it compiled. JAX's own variables take precedence."""
    if os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "1").lower() in ("0", "false", "no", "off"):
        return
    # A read-only or missing home only costs time.
    with suppress(OSError, RuntimeError):
        if _setting(FOLDER) is None:
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            # Whoever can write here can run code as this user.
            (folder := home / "jaxoffpac").mkdir(0o700, parents=True, exist_ok=True)
            _set(FOLDER, str(folder))
            _trim(folder)
    if SHORTEST not in os.environ:
        _set(SHORTEST, 0)
    warnings.filterwarnings("always", FAULT)


def absorbs(warning: str) -> bool:
    """Whether a warning is of a fault in the cache, which is then mended if it can be.

    JAX never replaces an entry that a kill or a full disk has cut short.
    """
    if not (fault := re.match(FAULT, warning)):
        return False
    with suppress(OSError):
        for entry in Path(_setting(FOLDER) or "").glob(f"{fault[2]}-{'[0-9a-f]' * 64}-cache"):
            if not _is_whole(entry):
                entry.unlink()
    return True


def _is_whole(entry: Path) -> bool:
    """Where JAX compresses with Zstandard, none passes, and a few more are compiled again."""
    try:
        zlib.decompress(entry.read_bytes())
    except zlib.error:
        return False
    return True


def _trim(folder: Path) -> None:
    """Delete the programs that have gone unused the longest, down to `MOST_BYTES`."""
    programs = *folder.glob("*-cache"), *folder.glob("jaxoffpac_*.o")
    entries, total = {path: path.stat() for path in programs}, 0
    for path in sorted(entries, key=lambda path: -entries[path].st_atime):
        if (total := total + entries[path].st_size) > MOST_BYTES:
            path.unlink()


def _setting(name: str) -> str | None:
    jax = sys.modules.get("jax")
    return getattr(jax.config, name.lower()) if jax else os.environ.get(name)


def _set(name: str, value: str | int) -> None:
    """Without importing JAX, which some commands never need."""
    if jax := sys.modules.get("jax"):
        jax.config.update(name.lower(), value)
    else:
        os.environ[name] = str(value)
