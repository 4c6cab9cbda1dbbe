"""From the results of a sweep's cells to one result, with the axes that they lie along."""

import functools
from collections.abc import Mapping, Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from jaxoffpac.sweeps.axes import Axes
from jaxoffpac.sweeps.case import Case
from jaxoffpac.sweeps.descriptions import Json, plain_settings
from jaxoffpac.sweeps.labels import TRIAL, located
from jaxoffpac.sweeps.loop import classes_in
from jaxoffpac.sweeps.results.exporting import Exports
from jaxoffpac.sweeps.results.labelling import Arrays, cell_key, labelled
from jaxoffpac.sweeps.results.result import SweepResult

COMMON = "grid", "seeds", "trials"


def joined(axes: Axes, results: Sequence[SweepResult]) -> SweepResult:
    """What a cell lacks is NaN: a curve, a step or a state, or everything if it never started."""
    if not axes.labels:
        return results[0]
    cases = axes.cases[: len(results)]
    labels = dict(results[0].description["grid"]) | axes.labels
    order = [*axes.labels, *(name for name in axes.order if name not in axes.labels)]
    places = [order.index(name) for name in axes.order]
    # Where trials are divided among cells, the first axis of each cell's arrays is its share.
    shared = int(TRIAL in axes.labels and bool(cases[0].trials))
    indices = {name: {x: at for at, x in enumerate(each)} for name, each in axes.labels.items()}

    def position(case: Case) -> tuple[int | list[int], ...]:
        at = [indices[name][label] for name, label in case.labels.items()]
        return (*at[:-1], list(case.trials or ())) if shared else tuple(at)

    def stacked(parts: Sequence[object]) -> np.ndarray | None:
        if not (arrays := {at: np.asarray(x) for at, x in enumerate(parts) if x is not None}):
            return None
        sizes = zip(*(array.shape[shared:] for array in arrays.values()), strict=True)
        kind = np.result_type(*{array.dtype for array in arrays.values()})
        blank = np.nan if jnp.issubdtype(kind, jnp.floating) else 0
        whole = np.full((*map(len, axes.labels.values()), *map(max, sizes)), blank, kind)
        for at, array in arrays.items():
            whole[*position(cases[at]), *map(slice, array.shape[shared:])] = array
        return np.moveaxis(whole, places, range(len(places)))

    def by_name(parts: Sequence[Mapping]) -> Arrays:
        names = dict.fromkeys(name for each in parts for name in each)
        return {name: stacked([each.get(name) for each in parts]) for name in names}

    def trees(parts: list[ArrayTree]) -> ArrayTree:
        if _alike(parts, shared):
            return jax.tree.map(lambda *leaves: stacked(leaves), *parts)
        cells = zip(cases, parts, strict=True)
        if not shared:
            return {cell_key([*case.labels.values()]): tree for case, tree in cells}
        return {
            cell_key([*(case.labels | {TRIAL: trial}).values()]): jax.tree.map(itemgetter(at), tree)
            for case, tree in cells
            for at, trial in enumerate(case.trials or ())
        }

    steps = functools.reduce(np.union1d, (each.curves["step"].values for each in results))
    curves = [each.curves.reindex(step=steps) for each in results]
    params, states = [each.params for each in results], [each.state for each in results]
    description = _shared([each.description for each in results]) | {
        "grid": [[name, labels[name]] for name in axes.order],
        "cell_axes": list(axes.labels),
        "loop": _loops(axes, results),
        "params_by_cell": not _alike(params, shared),
    }
    if shared:
        trials = {at: trial for case in axes.cases for at, trial in (case.trials or {}).items()}
        description["trials"] = [plain_settings(trials[at]) for at in sorted(trials)]
    arrays = labelled(
        dict(description["grid"], seed=description["seeds"], step=steps),
        by_name(curves),
        {
            name: stacked([getattr(each, name) for each in results])
            for name in ("diverged", "policy", "optimal")
        },
        by_name([each.warned for each in results]),
    )
    state = None if any(state is None for state in states) else trees(states)
    own = [each.exports for each in results if each.exports]
    located_at = stacked([each.places + np.array([cell, 0]) for cell, each in enumerate(own)])
    exports = Exports([each.cells[0] for each in own], np.asarray(located_at))
    return SweepResult(
        **arrays, params=trees(params), description=description, state=state, exports=exports
    )


def _loops(axes: Axes, results: Sequence[SweepResult]) -> str:
    """Each sentence about a loop once, with the first cell that it is about if they differ."""
    places = {}
    for case, result in zip(axes.cases, results, strict=False):
        places.setdefault(result.loop, located(case.labels))
    if len(places) == 1:
        return results[0].loop
    return "; ".join(f"{text} (as at {places[text]})" for text in sorted(places, reverse=True))


def _alike(trees: list[ArrayTree], ignored: int) -> bool:
    """Whether they have the same shapes, after the first `ignored` axes."""

    def form(tree: ArrayTree) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, classes_in(tree), [(x.shape[ignored:], x.dtype) for x in leaves]

    return all(form(tree) == form(trees[0]) for tree in trees)


def _shared(descriptions: list[dict[str, Json]]) -> dict:
    """What all cells have in common, and then the rest of each."""
    first = descriptions[0]
    same = {k: v for k, v in first.items() if all(each.get(k) == v for each in descriptions)}
    return same | {
        "algorithm": ", ".join(dict.fromkeys(str(each["algorithm"]) for each in descriptions)),
        "cells": [{k: v for k, v in each.items() if k not in COMMON} for each in descriptions],
    }
