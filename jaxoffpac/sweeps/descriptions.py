"""A sweep's settings in plain words and numbers, as manifests and tables show them."""

import dataclasses
import enum
import functools
import hashlib
import numbers
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.backend.noise import without_keys
from jaxoffpac.sweeps.case import Case
from jaxoffpac.sweeps.design import Design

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


def plain(value: object) -> Json:
    """A setting as JSON. Of a function, that is only its name."""
    title = type(value).__name__
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real | np.ndarray | jax.Array):
        return np.asarray(without_keys(value)).tolist()
    if isinstance(value, optax.GradientTransformation):
        return OPTIMISER
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {title: [[str(key), plain(value[key])] for key in sorted(value, key=str)]}
    if isinstance(value, functools.partial):
        return {title: [plain(value.func), *map(plain, value.args), plain_settings(value.keywords)]}
    if isinstance(value, enum.Enum):
        return {title: value.name}
    if dataclasses.is_dataclass(kind := type(value)):
        shown = [field.name for field in dataclasses.fields(kind) if field.repr]
        return {title: {name: plain(getattr(value, name)) for name in shown}}
    return getattr(value, "__qualname__", title)


def plain_settings(settings: Mapping[str, object]) -> dict[str, Json]:
    return {name: plain(value) for name, value in settings.items()}


def as_cell_value(setting: Json) -> Json:
    """A `plain` setting for a table's cell: itself if it is a scalar, or else as Python text."""
    if isinstance(setting, Mapping):
        ((title, content),) = setting.items()
        if isinstance(content, Mapping):
            return f"{title}({', '.join(f'{k}={as_cell_value(v)}' for k, v in content.items())})"
        return f"{title}({content})"
    if isinstance(setting, list):
        return f"({', '.join(str(as_cell_value(item)) for item in setting)})"
    return setting


def has_own_prepare(algorithm: Algorithm) -> bool:
    return not algorithm.prepare.__module__.startswith("jaxoffpac.")


def digest(arrays: Iterable[ArrayLike]) -> str:
    """A checksum of the arrays' shapes and contents."""
    checksum = hashlib.sha256()
    for array in map(np.ascontiguousarray, map(without_keys, arrays)):
        checksum.update(str(array.shape).encode())
        checksum.update(array.tobytes() if array.dtype.hasobject else array.ravel().view("u1").data)
    return checksum.hexdigest()
