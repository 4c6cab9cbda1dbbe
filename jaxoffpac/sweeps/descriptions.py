"""A sweep's settings in plain words and numbers, and how they differ from a checkpoint's."""

import dataclasses
import enum
import functools
import hashlib
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.sweeps.case import Case
from jaxoffpac.sweeps.design import Design
from jaxoffpac.sweeps.devices import without_keys

Json = bool | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
OPTIMISER = "optax optimiser"


def describe(case: Case, design: Design) -> dict[str, Json]:
    """What a result's and a checkpoint's manifests say of the runs, apart from their length."""
    algorithm, problem = case.algorithm, case.problem
    fields = [field.name for field in dataclasses.fields(algorithm)]
    trials = list(map(plain_settings, (case.trials or {}).values()))
    return {
        "algorithm": type(algorithm).__name__,
        "settings": {name: plain(getattr(algorithm, name)) for name in fields},
        "gamma": None if algorithm.average_reward else plain(getattr(problem, "gamma", None)),
        "grid": [[name, values.tolist()] for name, values in design.grid.items()],
        "seeds": design.seeds.tolist(),
        "data": digest(jax.tree.leaves(problem)),
        **({"trials": trials} if trials else {}),
    }


def differences(
    manifest: Mapping[str, Any], description: Mapping[str, Json], algorithm: Algorithm
) -> Iterator[str]:
    """What differs from the description in a checkpoint's manifest."""
    then = [(name, manifest[name], description[name]) for name in ("algorithm", "gamma", "grid")]
    if manifest.get("trials") != description.get("trials"):
        yield "trials"
    for field in dataclasses.fields(algorithm):
        value = getattr(algorithm, field.name)
        # A setting that is newer than the checkpoint was at its default.
        default = value if field.default is dataclasses.MISSING else field.default
        recorded = manifest["settings"].get(field.name, plain(default))
        hashed = plain(value) == OPTIMISER and str(recorded).startswith(f"{OPTIMISER} ")
        now = _as_hashed(value, recorded, manifest["packages"]) if hashed else plain(value)
        then.append((field.name, recorded, now))
    for name, old, new in (*then, ("seeds", manifest["seeds"], description["seeds"])):
        if not _same(old, new):
            yield f"{name} ({old!s:.100}, now {new!s:.100})"
    if "fingerprint" not in manifest and manifest["data"] != description["data"]:
        yield "data"


def plain(value: object) -> Json:
    """A setting as JSON. Of a function, that is only its name."""
    title = type(value).__name__
    match value:
        case None | bool() | str():
            return value
        case numbers.Real() | np.ndarray() | jax.Array():
            return np.asarray(without_keys(value)).tolist()
        case optax.GradientTransformation():
            return OPTIMISER
        case tuple() | list():
            return [plain(item) for item in value]
        case Mapping():
            return {title: [[str(key), plain(value[key])] for key in sorted(value, key=str)]}
        case functools.partial():
            arguments = {name: plain(item) for name, item in value.keywords.items()}
            return {title: [plain(value.func), *map(plain, value.args), arguments]}
        case enum.Enum():
            return {title: value.name}
    if dataclasses.is_dataclass(kind := type(value)):
        shown = [field.name for field in dataclasses.fields(kind) if field.repr]
        return {title: {name: plain(getattr(value, name)) for name in shown}}
    return getattr(value, "__qualname__", title)


def plain_settings(settings: Mapping[str, object]) -> dict[str, Json]:
    return {name: plain(value) for name, value in settings.items()}


def worded(setting: Json) -> Json:
    """A `plain` setting for a table's cell: itself if it is a scalar, or else as Python text."""
    if isinstance(setting, Mapping):
        ((title, content),) = setting.items()
        if isinstance(content, Mapping):
            return f"{title}({', '.join(f'{k}={worded(v)}' for k, v in content.items())})"
        return f"{title}({content})"
    if isinstance(setting, list):
        return f"({', '.join(str(worded(item)) for item in setting)})"
    return setting


def has_own_prepare(algorithm: Algorithm) -> bool:
    return not algorithm.prepare.__module__.startswith("jaxoffpac.")


def digest(arrays: Iterable[ArrayLike]) -> str:
    """A checksum of the arrays' shapes and contents."""
    checksum = hashlib.sha256()
    for array in map(np.ascontiguousarray, map(without_keys, arrays)):
        checksum.update(str(array.shape).encode())
        checksum.update(array.tobytes())
    return checksum.hexdigest()


def _same(then: Json, now: Json) -> bool:
    match then, now:
        case str(), {**entries}:  # Format 1 has only the kind of a dict, a partial or an enum.
            return [then] == [*entries]
        case str(), str() if now == OPTIMISER:
            return then.startswith(OPTIMISER)
        case {**old}, {**new}:  # A class may have gained fields since.
            return all(name in new and _same(old[name], new[name]) for name in old)
        case [*old], [*new]:
            return len(old) == len(new) and all(map(_same, old, new))
    return then == now


def _as_hashed(
    value: optax.GradientTransformation, recorded: str, packages: Mapping[str, str]
) -> str:
    """An optimiser as format 1 knew it: by the text of its traced program."""
    if any(packages[name] != version(name) for name in ("jax", "optax")):
        warnings.warn(
            "This checkpoint's optimiser cannot be compared under another JAX or optax, and is "
            "taken to be the same.",
            stacklevel=1,
        )
        return recorded
    try:
        program = jax.make_jaxpr(lambda x: value.update(x, value.init(x), x))(np.ones(2))
    except (TypeError, ValueError, KeyError):
        return "one that needs a tree of parameters"
    return f"{OPTIMISER} {hashlib.sha256(str(program).encode()).hexdigest()[:12]}"
