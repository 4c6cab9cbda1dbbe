"""One record of a group of runs, labelled as a result's curves are, for `on_record`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxoffpac.sweeps.labels import Label
from jaxoffpac.sweeps.results.labelling import own_axes
from jaxoffpac.sweeps.results.result import with_gap

if TYPE_CHECKING:
    import xarray as xr


class Records:
    """Labels the records of one cell."""

    def __init__(
        self, labels: Mapping[str, Label], axes: dict[str, np.ndarray], optimal: np.ndarray | None
    ) -> None:
        import xarray as xr

        self._dims, self._shape = tuple(axes), tuple(map(len, axes.values()))
        self._empty, self._optimal = xr.Dataset(coords={**labels, **axes}), optimal

    def at(
        self,
        step: int,
        first: int,
        curves: Mapping[str, np.ndarray],
        initial: Mapping[str, np.ndarray],
        diverged: np.ndarray,
    ) -> "xr.Dataset":
        """From arrays about the runs from `first` on. Other runs, and diverged ones, are NaN."""

        def placed(values: np.ndarray) -> np.ndarray:
            whole = np.full((math.prod(self._shape), *values.shape[1:]), np.nan, values.dtype)
            whole[first + np.flatnonzero(~diverged)] = values[~diverged]
            return whole.reshape(*self._shape, *values.shape[1:])

        found = {name: placed(values) for name, values in curves.items()}
        if self._optimal is not None:
            found = with_gap(found, placed(initial["value"]), self._optimal[..., None])
        variables, coords = {}, {"step": step}
        for name, values in found.items():
            own = own_axes(name, values.shape[len(self._shape) :])
            variables[name], coords = ((*self._dims, *own), values), coords | own
        return self._empty.assign(variables).assign_coords(coords)
