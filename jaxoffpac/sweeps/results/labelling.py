"""From a sweep's plain arrays to labelled ones."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac.sweeps.labels import Label

if TYPE_CHECKING:
    import xarray as xr

Arrays = Mapping[str, np.ndarray | None]
NAMED = 3


def labelled(axes: Mapping[str, ArrayLike], curves: Arrays, arrays: Arrays, warned: Arrays) -> dict:
    """A result's fields that lie along `axes`, which end with `seed` and `step`."""
    import xarray as xr

    def label(values: np.ndarray | None, *names: str) -> xr.DataArray:
        return xr.DataArray(values, {name: coords[name] for name in names if name in axes}, names)

    def curve(name: str, values: np.ndarray | None) -> xr.DataArray:
        own = own_axes(name, np.asarray(values).shape[len(axes) :])
        return label(values, *axes, *own).assign_coords(own)

    coords = {name: _coordinate(labels) for name, labels in axes.items()}
    *grid, seed, _ = axes
    policy, optimal = arrays.get("policy"), arrays.get("optimal")
    return {
        "curves": xr.Dataset({name: curve(name, each) for name, each in curves.items()}, coords),
        "diverged": label(arrays["diverged"], *grid, seed),
        "policy": None if policy is None else label(policy, *grid, seed, "state", "action"),
        "optimal": None if optimal is None else label(optimal, *grid),
        "warned": {text: label(runs, *grid, seed) for text, runs in warned.items() if np.any(runs)},
    }


def own_axes(curve: str, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The axes of a measure that is an array."""
    return {f"{curve}_dim_{axis}": np.arange(size) for axis, size in enumerate(shape)}


def cell_key(labels: Sequence[Label]) -> Label | tuple[Label, ...]:
    """How a dict by cell names one: by its label, or by a tuple if there are several axes."""
    return tuple(labels) if len(labels) > 1 else labels[0]


def cell_keys(axes: Mapping[str, Sequence[Label]]) -> list[Label | tuple[Label, ...]]:
    return list(map(cell_key, itertools.product(*axes.values())))


def among(runs: "xr.DataArray") -> str:
    """The start of a warning about the `runs` that are true, unless all are."""
    if runs.all():
        return ""
    places = []
    for axis in runs.dims[:-1]:
        met = runs.any([other for other in runs.dims if other != axis])
        if not met.all():
            labels = runs[axis].values[met.values].tolist()
            more = f" and {len(labels) - NAMED:,} more" if len(labels) > NAMED else ""
            places.append(f"{axis}={' or '.join(map(repr, labels[:NAMED]))}{more}")
    where = f", at {', '.join(places)}" if places else ""
    return f"In {int(runs.sum()):,} of {runs.size:,} runs{where}: "


def _coordinate(labels: ArrayLike) -> np.ndarray:
    """NumPy would turn the numbers among words into words."""
    array = np.asarray(labels)
    mixed = array.dtype.kind == "U" and array.tolist() != labels
    return np.array(labels, object) if mixed else array
