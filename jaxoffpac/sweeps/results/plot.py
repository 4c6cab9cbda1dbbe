"""Learning curves with their intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxoffpac.errors import InputError

MAX_LINES = 10
MAX_PANELS = 12
PANELS_PER_ROW = 3
LABELS = {
    "gap": "share of the initial optimality gap left",
    "squared_gradient": "squared norm of the true gradient",
    "evaluation": "return of the likeliest actions",
    "return": "return while exploring",
    "estimate": "the algorithm's own estimate of its value",
}


class Chart(NamedTuple):
    statistics: xr.Dataset
    optimal: xr.DataArray | None
    title: str
    quantity: str
    runs: int
    """Behind each line, if none is left out."""
    log: bool

    def draw(self, ax: Axes | Sequence[Axes] | np.ndarray | None) -> Figure:
        """On one `Axes`, on one for each problem, or in a new figure with a panel for each."""
        problems = self.statistics.sizes.get("problem", 1)
        if ax is None:
            return self._figure(_evenly(problems, MAX_PANELS))
        panels = np.ravel(np.array(ax, object))
        if len(panels) not in (1, problems) or not all(isinstance(each, Axes) for each in panels):
            raise InputError("ax must be one Matplotlib Axes, or one for each problem.")
        for place, axes in enumerate(panels):
            (self._of_problem(place) if len(panels) > 1 else self)._panel(axes, legend=place == 0)
        return panels[0].figure.figure

    def _figure(self, problems: np.ndarray) -> Figure:
        columns, rows = (
            min(len(problems), PANELS_PER_ROW),
            math.ceil(len(problems) / PANELS_PER_ROW),
        )
        size = (7, 4.2) if len(problems) == 1 else (4.4 * columns, 3.2 * rows + 0.4)
        figure = plt.figure(figsize=size, layout="constrained")
        # Closed, the figure shows once in a notebook and does not pile up in a script.
        plt.close(figure)
        if len(problems) == 1:
            self._panel(figure.add_subplot(), legend=True)
            return figure
        for place, problem in enumerate(problems):
            axes = figure.add_subplot(rows, columns, place + 1)
            self._of_problem(problem)._replace(quantity="")._panel(axes, legend=place == 0)
        left_out = _share(len(problems), self.statistics.sizes["problem"], "problems")
        figure.suptitle(self.title + left_out)
        figure.supylabel(self.quantity, fontsize="medium", parse_math=False)
        return figure

    def _of_problem(self, place: int) -> "Chart":
        statistics = self.statistics.isel(problem=place)
        optimal = None if self.optimal is None else self.optimal.isel(problem=place)
        title = label_of("problem", statistics["problem"].item())
        return self._replace(statistics=statistics, optimal=optimal, title=title)

    def _panel(self, axes: Axes, legend: bool) -> None:
        """One line per combination of settings; past `MAX_LINES`, an even selection of them."""
        grid = [str(name) for name in self.statistics["mean"].dims if name != "step"]
        places = list(np.ndindex(*(self.statistics.sizes[name] for name in grid)))
        shown = _evenly(len(places), MAX_LINES)
        # Lines that are there already keep their colours to themselves.
        taken = sum(line.get_linestyle() == "-" for line in axes.lines)
        colours = colormaps["tab10"]((taken + np.arange(len(shown))) % MAX_LINES)
        for index, colour in zip(shown, colours, strict=True):
            line = self.statistics.isel(dict(zip(grid, places[index], strict=True)))
            label = ", ".join(label_of(name, line[name].item()) for name in grid) or "mean"
            line = line.dropna("step", subset=["mean"])
            if lost := self.runs - sum(line["seeds"].values[-1:]):
                label, legend = f"{label} (without {lost} seeds)", True
            steps, marker = line["step"], "o" if line.sizes["step"] < 5 else None
            axes.plot(steps, line["mean"], color=colour, label=label, marker=marker)
            axes.fill_between(steps, line["low"], line["high"], color=colour, alpha=0.2, lw=0)
        levels = np.unique([] if self.optimal is None else self.optimal)
        for index, level in enumerate(levels[np.isfinite(levels)]):
            axes.axhline(level, color="grey", ls="--", lw=1, label=None if index else "optimal")

        axes.set_title(self.title + _share(len(shown), len(places), "settings"), parse_math=False)
        axes.set_ylabel(self.quantity, parse_math=False)
        axes.set_xlabel("step")
        if self.log:
            axes.set(xscale="log", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(frameon=False, fontsize="small").texts if legend else ():
            text.set_parse_math(False)


def _evenly(total: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, total - 1, most).round().astype(int))


def _share(shown: int, total: int, things: str) -> str:
    return f" ({shown} of {total} {things})" if shown < total else ""


def label_of(axis: str, label: object) -> str:
    if isinstance(label, float):
        return f"{axis} {label:g}"
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    if isinstance(label, str) and axis in ("algorithm", "problem") and label[:1] not in "_":
        return label
    return f"{axis} {label}"
