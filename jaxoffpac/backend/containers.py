"""The memory that this process may take. In a container or a Slurm job, cgroups set that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Names(NamedTuple):
    """What one version of cgroups calls a group's files, and its cached pages in `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    cached: tuple[str, ...]


VERSIONS = {
    "cgroup": Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": Names(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
}


def free_memory(root: Path = Path("/")) -> int:
    """The bytes left under the tightest limit: the machine's, or that of any group around us."""
    rooms = [psutil.virtual_memory().available]
    # Only Linux has these files.
    with suppress(OSError):
        for group, names in _groups(root):
            limits = (_number(group / name) for name in names.limits)
            rooms += [limit - _in_use(group, names) for limit in limits if limit is not None]
    return max(min(rooms), 0)


def _groups(root: Path) -> Iterator[tuple[Path, Names]]:
    """The folder of this process's group, and of each visible group that holds it."""
    own = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, kind = line.partition(" - ")
        top, folder = mount.split()[3:5]
        if path := own.get(version := kind.split()[0]):
            # A container's mount starts at its own group, and not at the machine's.
            inner = path.relative_to(top) if path.is_relative_to(top) else Path()
            for group in inner, *inner.parents:
                yield root / folder.lstrip("/") / group, VERSIONS[version]


def _in_use(group: Path, names: Names) -> int:
    """Cached files do not count: the kernel drops them before it kills anything."""
    cached = 0
    with suppress(OSError):
        counts = dict(line.split() for line in _lines(group / "memory.stat"))
        cached = sum(int(counts.get(name, 0)) for name in names.cached)
    return max((_number(group / names.usage) or 0) - cached, 0)


def _number(path: Path) -> int | None:
    """None where the file is missing or says `max`."""
    with suppress(OSError, ValueError):
        return int(path.read_bytes())


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
