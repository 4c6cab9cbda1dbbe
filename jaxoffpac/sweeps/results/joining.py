"""From the results of a sweep's cells to one result, with the axes that they lie along."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from jaxoffpac.sweeps.axes import Axes, located
from jaxoffpac.sweeps.descriptions import Json
from jaxoffpac.sweeps.loop import classes_in
from jaxoffpac.sweeps.results.labelling import Arrays, by_cell, labelled
from jaxoffpac.sweeps.results.result import SweepResult

COMMON = "grid", "seeds"


def joined(axes: Axes, results: Sequence[SweepResult]) -> SweepResult:
    """What a cell lacks is NaN: a curve, a step or a state, or everything if it never started."""
    first, cells = results[0], len(axes.cases)
    if not axes.labels:
        return first
    labels = axes.labels | dict(first.description["grid"])
    places = [list(labels).index(name) for name in axes.order]

    def stacked(parts: Sequence[object]) -> np.ndarray | None:
        if not (arrays := {at: np.asarray(x) for at, x in enumerate(parts) if x is not None}):
            return None
        shape = tuple(map(max, zip(*(array.shape for array in arrays.values()), strict=True)))
        kind = np.result_type(*{array.dtype for array in arrays.values()})
        whole = np.full((cells, *shape), np.nan if jnp.issubdtype(kind, jnp.floating) else 0, kind)
        for at, array in arrays.items():
            whole[at, *map(slice, array.shape)] = array
        whole = whole.reshape(*map(len, axes.labels.values()), *shape)
        return np.moveaxis(whole, places, range(len(places)))

    def by_name(parts: Sequence[Mapping]) -> Arrays:
        names = dict.fromkeys(name for each in parts for name in each)
        return {name: stacked([each.get(name) for each in parts]) for name in names}

    def trees(parts: list[ArrayTree]) -> ArrayTree:
        if _alike(parts):
            return jax.tree.map(lambda *leaves: stacked(leaves), *parts)
        return by_cell(axes.labels, parts)

    steps = functools.reduce(np.union1d, (each.curves["step"].values for each in results))
    curves = [each.curves.reindex(step=steps) for each in results]
    params, states = [each.params for each in results], [each.state for each in results]
    description = _shared([each.description for each in results]) | {
        "grid": [[name, labels[name]] for name in axes.order],
        "cell_axes": list(axes.labels),
        "loop": _loops(axes, results),
        "params_by_cell": not _alike(params),
    }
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
    return SweepResult(**arrays, params=trees(params), description=description, state=state)


def _loops(axes: Axes, results: Sequence[SweepResult]) -> str:
    """Each sentence about a loop once, with the first cell that it is about if they differ."""
    places = {}
    for case, result in zip(axes.cases, results, strict=False):
        places.setdefault(result.loop, located(case.labels).removeprefix("At ").removesuffix(": "))
    if len(places) == 1:
        return results[0].loop
    return "; ".join(f"{text} (as at {places[text]})" for text in sorted(places, reverse=True))


def _alike(trees: list[ArrayTree]) -> bool:
    def form(tree: ArrayTree) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, classes_in(tree), [(x.shape, x.dtype) for x in leaves]

    return all(form(tree) == form(trees[0]) for tree in trees)


def _shared(descriptions: list[dict[str, Json]]) -> dict:
    """What all cells have in common, and then the rest of each."""
    first = descriptions[0]
    same = {k: v for k, v in first.items() if all(each.get(k) == v for each in descriptions)}
    return same | {
        "algorithm": ", ".join(dict.fromkeys(str(each["algorithm"]) for each in descriptions)),
        "cells": [{k: v for k, v in each.items() if k not in COMMON} for each in descriptions],
    }
