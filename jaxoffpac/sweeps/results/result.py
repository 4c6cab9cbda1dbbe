"""A sweep's result: labelled arrays, their summary over seeds, and their files."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

from jaxoffpac.errors import InputError
from jaxoffpac.sweeps.descriptions import Json, as_cell_value
from jaxoffpac.sweeps.labels import TRIAL, Label, native
from jaxoffpac.sweeps.results import files, intervals
from jaxoffpac.sweeps.results.exporting import Exports, save_table
from jaxoffpac.sweeps.results.intervals import Centre
from jaxoffpac.sweeps.results.labelling import among, cell_key, labelled

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Outcome(NamedTuple):
    """What a result keeps of a group of runs, stacked along the first axis."""

    curves: dict[str, np.ndarray]
    initial: dict[str, np.ndarray]
    """The measures before the first step."""
    diverged: np.ndarray
    recorded: np.ndarray
    """How many records were reached."""
    params: optax.Params
    probs: ArrayTree | None
    state: ArrayTree | None
    warned: dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class SweepResult:
    """Every array's axes are any `algorithm` and `problem`, the grid's, `seed`, then its own."""

    curves: "xr.Dataset"
    """By `step`: the step's info averaged since the last record, and any measures. On a finite
    MDP those are the exact `value`, the `squared_gradient` and the share of the `gap` left."""
    diverged: "xr.DataArray"
    policy: "xr.DataArray | None"
    """The final probabilities by `state` and `action`, where both are finite."""
    optimal: "xr.DataArray | None"
    """The best value of any policy, where it is known."""
    params: Any
    """The final policies' parameters. If their shapes differ between algorithms, problems or
    choices, this is a dict from those labels to each one's. So is `state`."""
    description: dict[str, Any]
    """The algorithm, its settings, the grid and the seeds."""
    state: Any = field(default=None)
    """The algorithm's final state. It is not saved, nor kept if the sweep ran in groups."""
    warned: "dict[str, xr.DataArray]" = field(default_factory=dict)
    """For the sentence of each of the `warnings`, the runs that it is about."""
    exports: Exports | None = None
    """What `export_policy` needs beside the parameters."""

    @classmethod
    def assemble(
        cls,
        outcomes: list[Outcome],
        axes: dict[str, np.ndarray],
        schedule: list[int],
        optimal: np.ndarray | None,
        description: dict[str, Json],
        exports: Exports,
    ) -> Self:
        """Join the groups' outcomes. Runs and records that were never reached are missing."""
        shape = tuple(map(len, axes.values()))

        def join(*parts: np.ndarray) -> np.ndarray:
            own = parts[0].shape[1:]
            blank = np.nan if jnp.issubdtype(parts[0].dtype, jnp.floating) else 0
            missing = math.prod(shape) - sum(map(len, parts))
            filler = np.full((missing, *own), blank, parts[0].dtype)
            return np.concatenate([*parts, filler]).reshape(*shape, *own)

        def with_every_warning(group: Outcome) -> Outcome:
            texts = (text for each in outcomes for text in each.warned)
            none = dict.fromkeys(texts, np.zeros_like(group.diverged))
            return group._replace(warned=none | group.warned)

        found = jax.tree.map(join, *map(with_every_warning, outcomes))
        curves = found.curves
        if optimal is not None:
            curves = with_gap(curves, found.initial["value"][..., None], optimal[..., None, None])
            optimal = optimal.copy()
        reached = outcomes[0].recorded.max()
        first_records = (slice(None),) * len(shape) + (slice(reached),)
        arrays = labelled(
            axes | {"step": np.array(schedule[:reached], int)},
            {name: curve[first_records] for name, curve in curves.items()},
            {"diverged": found.diverged, "policy": found.probs, "optimal": optimal},
            {text: runs & ~found.diverged for text, runs in found.warned.items()},
        )
        return cls(
            **arrays,
            params=found.params,
            description=description,
            state=found.state,
            exports=exports,
        )

    @property
    def trials(self) -> "pd.DataFrame | None":
        """Each trial's settings, if the grid was a list. NaN where a trial left one as it was."""
        import pandas as pd

        if "trials" not in self.description:
            return None
        rows = [
            {k: as_cell_value(v) for k, v in trial.items()} for trial in self.description["trials"]
        ]
        return pd.DataFrame(rows, pd.RangeIndex(len(rows), name=TRIAL))

    @property
    def warnings(self) -> list[str]:
        """What `sweep` warned of once the runs had ended, and in which of them."""
        return [among(runs) + sentence for sentence, runs in self.warned.items()]

    @property
    def loop(self) -> str:
        """`native` or `xla`, and why. If cells differ it lists each, those on XLA's loop first."""
        return self.description.get(
            "loop", "unknown: the release that saved it did not record that"
        )

    def statistics(
        self,
        curve: str | None = None,
        centre: Centre = "mean",
        *,
        pool: bool | None = None,
        baseline: Mapping[str, Label] | None = None,
    ) -> "xr.Dataset":
        """A curve's `mean` over the `seeds` that did not diverge, with a 95% `low` and `high`.

        The mean of one problem's runs has Student's interval. All else has a percentile
        bootstrap's, which draws seeds anew within each problem.

        Args:
            curve: By default the first of `value`, `evaluation`, `return` and `estimate`.
            centre: "iqm" makes `mean` the interquartile mean: that of the middle half of the runs.
            pool: Whether to take all problems' runs together. By default only "iqm" does.
            baseline: A label on one or more axes, as in `{"algorithm": "AC-DC"}`. From each run,
                the run there with the same seed and other labels is subtracted.
        """
        return self._statistics(self._runs(curve, baseline), centre, pool)

    def summary(
        self,
        curve: str | None = None,
        centre: Centre = "mean",
        *,
        pool: bool | None = None,
        baseline: Mapping[str, Label] | None = None,
    ) -> "pd.DataFrame":
        """One row per combination of labels: any trial's settings, then the last `statistics`."""
        last = self._last_records()

        def final(curve: str | None) -> "xr.Dataset":
            runs = self._runs(curve, baseline).isel(step=last).drop_vars("step")
            return self._statistics(runs, centre, pool)

        table, over = final(curve), self._summarised_axes(centre, pool)
        table["diverged"] = self.diverged.sum(over)
        if self.optimal is not None and self._curve(curve) == "value":
            if "problem" not in over and not baseline:
                table["optimal"] = self.optimal
            table["gap"] = final("gap")["mean"]
        if np.ndim(last):
            table["steps"] = self.curves["step"][last].drop_vars("step")
        if not table.dims:
            table = table.expand_dims(algorithm=[self.description["algorithm"]])
        frame = table.to_dataframe(table["mean"].dims)
        if (trials := self.trials) is None:
            return frame
        settings = trials.loc[frame.index.get_level_values(TRIAL)].set_axis(frame.index)
        settings = settings.rename(columns={name: f"{name} (setting)" for name in frame})
        return settings.assign(**{str(name): frame[name].to_numpy() for name in frame})

    def plot(
        self,
        curve: str | None = None,
        *,
        log: bool = False,
        ax: "Axes | Sequence[Axes] | np.ndarray | None" = None,
        centre: Centre = "mean",
        pool: bool | None = None,
        baseline: Mapping[str, Label] | None = None,
    ) -> "Figure":
        """`statistics`, with a line per combination of labels and a panel per problem.

        `ax` is a Matplotlib `Axes` to draw all the lines on, or one for each problem.
        """
        from jaxoffpac.sweeps.results.plot import LABELS, Chart, label_of

        curve, sizes = self._curve(curve), self.curves.sizes
        statistics = self.statistics(curve, centre, pool=pool, baseline=baseline)
        over = self._summarised_axes(centre, pool)
        per_step = {
            cell["gamma"] is None for cell in self.description.get("cells", [self.description])
        }
        value = " or ".join(
            "reward per step" if each else "expected return" for each in sorted(per_step)
        )
        quantity = (LABELS | {"value": value}).get(curve, curve)
        if baseline:
            quantity += f",\nminus that of {', '.join(map(label_of, baseline, baseline.values()))}"
        counts = " by ".join(f"{sizes[axis]} {axis}s" for axis in over)
        title = f"{'IQM' if centre == 'iqm' else 'mean'} and 95% interval, {counts}"
        if "algorithm" not in sizes:
            title = f"{self.description['algorithm']}: {title}"
        optimal = (
            self.optimal if curve == "value" and "problem" not in over and not baseline else None
        )
        runs = math.prod(sizes[axis] for axis in over)
        return Chart(statistics, optimal, title, quantity, runs, log).draw(ax)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the arrays, the summary and the plot. Of several hosts, only the first writes."""
        if jax.process_index() == 0:
            files.write(self, Path(folder), overwrite)

    def export_policy(
        self,
        folder: str | Path,
        seed: int | None = None,
        *,
        overwrite: bool = False,
        **labels: Label,
    ) -> None:
        """Write one run's policy, for `load_policy`. Of several hosts, only the first writes.

        Args:
            folder: Where to write it.
            seed: The run's seed; by default the first.
            overwrite: Whether to replace what jaxoffpac wrote there earlier.
            labels: The run's label on each other axis that has several, as in `trial=3`.
        """
        at = self._place(labels | {"seed": self.description["seeds"][0] if seed is None else seed})
        params = self._params_at(at)
        if self.diverged[at] or params is None:
            raise InputError("That run diverged or never began, so it has no policy.")
        if jax.process_index() > 0:
            return
        if self.policy is not None and len(probs := self.policy[at].dropna("state", how="all")):
            return save_table(probs.dropna("action").values, Path(folder), overwrite)
        if self.exports is None:
            raise InputError(
                "The release that saved this result kept its parameters, but not its model. Run "
                "the sweep again, or resume its checkpoint, and export from that result."
            )
        cell, variant = self.exports.places[tuple(at.values())[:-1]]
        if (template := self.exports.template(cell)) is None:
            raise InputError("To be exported, a policy needs numbered states or an act method.")
        template.filled(variant, params).save(folder, overwrite)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read what `save` wrote."""
        return cls(**files.read(Path(folder)))

    def __repr__(self) -> str:
        if not self.curves:
            return f"{self.description['algorithm']}, {self.diverged.size:,} runs without curves"
        table, title = self.summary(), f"{self.description['algorithm']}, {self._curve(None)}"
        if "steps" not in table:
            title += f" after {self.curves['step'].values[-1]:,} steps"
        warnings = (f"Warning: {text}" for text in self.warnings)
        return "\n".join([title, table.to_string(float_format="{:.5g}".format), *warnings])

    def _place(self, labels: Mapping[str, Label]) -> dict[str, int]:
        """One run's index along each axis."""
        known = {str(axis): self.diverged[axis].values.tolist() for axis in self.diverged.dims}
        if unknown := sorted(labels.keys() - known.keys()):
            raise InputError(f"There is no axis '{unknown[0]}'. There are {', '.join(known)}.")
        place = {}
        for axis, choices in known.items():
            if axis not in labels and len(choices) > 1:
                raise InputError(f"Say which {axis} to take, of {choices!r:.200}.")
            if (label := native(labels.get(axis, choices[0]))) not in choices:
                raise InputError(f"No run has {axis}={label!r}. Choose from {choices!r:.200}.")
            place[axis] = choices.index(label)
        return place

    def _params_at(self, place: Mapping[str, int]) -> Any:
        """One run's parameters, or None if it never began."""
        params, place = self.params, dict(place)
        if self.description.get("params_by_cell"):
            labels = dict(self.description["grid"])
            key = [labels[axis][place.pop(axis)] for axis in self.description["cell_axes"]]
            params = params.get(cell_key(key))
        params = jax.tree.map(operator.itemgetter(tuple(place.values())), params)
        return None if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(params)) else params

    def _runs(self, curve: str | None, baseline: Mapping[str, Label] | None) -> "xr.DataArray":
        """A curve of each run, less that of its partner at `baseline`. NaN if either diverged."""
        runs = self.curves[self._curve(curve)].where(~self.diverged).astype(float)
        if not baseline:
            return runs
        known = {str(axis): runs[axis].values.tolist() for axis in self.diverged.dims[:-1]}
        try:
            places = {axis: known[axis].index(label) for axis, label in dict(baseline).items()}
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(
                f"baseline is {baseline!r:.100}; expected a dict from an axis to one of its "
                f"labels. They are {known!r:.300}."
            ) from error
        return runs - runs.isel(places, drop=True)

    def _summarised_axes(self, centre: Centre, pool: bool | None) -> list[str]:
        if centre not in intervals.TRIMMED:
            raise InputError(f"centre is {centre!r}; expected 'mean' or 'iqm'.")
        pooled = (centre == "iqm" if pool is None else pool) and "problem" in self.diverged.dims
        return ["problem", "seed"] if pooled else ["seed"]

    def _statistics(self, runs: "xr.DataArray", centre: Centre, pool: bool | None) -> "xr.Dataset":
        import xarray as xr

        over = self._summarised_axes(centre, pool)
        values, count = runs.transpose(..., *over).values, runs.count(over)
        if "problem" in over:
            found = intervals.stratified(values, centre)
        elif centre == "iqm":
            found = intervals.stratified(values[..., None, :], centre)
        else:
            found = intervals.student(values)
        mean, low, high = (count.copy(data=each) for each in found)
        return xr.Dataset({"mean": mean, "low": low, "high": high, "seeds": count})

    def _last_records(self) -> "int | xr.DataArray":
        """The place of the last step, or of each algorithm's if some took more steps."""
        if "algorithm" not in self.curves.dims or not self.curves:
            return -1
        filled = (
            curve.notnull().any([axis for axis in curve.dims if axis not in ("algorithm", "step")])
            for curve in self.curves.values()
        )
        last = -1 - functools.reduce(operator.or_, filled)[:, ::-1].argmax("step")
        return -1 if (last == -1).all() else last

    def _curve(self, name: str | None) -> str:
        known = [str(curve) for curve in self.curves]
        if not known:
            raise InputError("There are no curves. Have the step give some, or add a measure.")
        if name is None:
            # Where no episode ever ends, `return` says nothing.
            ended = "return" in known and self.curves["return"].notnull().any()
            preferred = "value", "evaluation", *["return"] * bool(ended), "estimate", *known
            return next(curve for curve in preferred if curve in known)
        if name not in known:
            raise InputError(f"There is no curve '{name}'. Choose from {', '.join(known)}.")
        return name


def with_gap(
    curves: dict[str, np.ndarray], first: np.ndarray, best: np.ndarray
) -> dict[str, np.ndarray]:
    """With the share of the optimality gap that is left, of that at the `first` value."""
    gap, rounding = best - first, 1e-5 * np.abs(best)
    left = (best - curves["value"]) / np.where(gap > rounding, gap, np.nan)
    return curves | {"gap": curves.get("gap", left)}
