"""Where a policy departs most from the log."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np
from scipy import sparse

from jaxoffpac.logs.data.log import Log
from jaxoffpac.logs.data.target import TargetPolicy
from jaxoffpac.logs.nuisance.empirical_mdp import normalised

SHOWN = 15
# A state of several columns gives way to broader groups, unless it has so many rows.
ROWS_PER_STATE = 20


class Shift(TypedDict):
    action: str
    logged: float
    policy: float


class Change(TypedDict):
    state: str
    visit_share: float
    rows: int
    up: Shift
    down: Shift


def largest_changes(
    log: Log, target: TargetPolicy, visits: np.ndarray, broad: tuple[list[str], np.ndarray]
) -> list[Change]:
    """The states, or else the `broad` groups, in which most of the policy's decisions differ.

    `broad` has their names and each row's group. `visits` is per row.
    """
    found: list[tuple[float, Change]] = []
    index, ones = target.index[: len(log)], np.ones(len(log))
    names, groups = _states(log) if _lists_states(log) else broad
    for actions, logged, table in _actions(log, target):
        counts = sparse.coo_array((ones, (groups, logged)), (len(names), len(actions))).toarray()
        members = sparse.csr_array((ones, (groups, index)), (len(names), len(table)))
        before, after = normalised(counts), normalised(members @ table)
        shares = normalised(np.bincount(groups, np.maximum(visits, 0), len(names)))
        distances = np.abs(after - before).sum(1) / 2
        sizes = shares * distances * (distances > 0.005)
        for group in np.argsort(-sizes, kind="stable")[:SHOWN]:
            moves = after[group] - before[group]
            up, down = (
                Shift(
                    action=actions[a],
                    logged=before[group, a].item(),
                    policy=after[group, a].item(),
                )
                for a in (moves.argmax(), moves.argmin())
            )
            share, rows = shares[group].item(), int(counts[group].sum())
            change = Change(state=names[group], visit_share=share, rows=rows, up=up, down=down)
            found.append((sizes[group], change))
    return [change for size, change in sorted(found, key=lambda each: -each[0])[:SHOWN] if size > 0]


def _lists_states(log: Log) -> bool:
    states = log.schema.states
    is_sparse = len(states.columns) > 1 and len(log) < ROWS_PER_STATE * len(states)
    return not (log.schema.features or is_sparse)


def _states(log: Log) -> tuple[list[str], np.ndarray]:
    states = log.schema.states
    return [states.name(code) or "everywhere" for code in range(len(states))], log.states.discrete()


def _actions(log: Log, target: TargetPolicy) -> Iterator[tuple[list[str], np.ndarray, np.ndarray]]:
    """The actions' names, each row's logged one, and the policy's table of chances."""
    if texts := log.schema.actions.texts:
        table = np.column_stack([target.table, target.behaviour_share])
        yield [*(text for (text,) in texts), "(not in the log)"], log.actions, table
        return
    for name, logged, own in zip(
        log.schema.actions.columns, log.actions.T, target.table.T, strict=True
    ):
        edges = np.linspace(logged.min(), logged.max(), 4)[1:3]
        before, after = (np.digitize(each, edges, right=True) for each in (logged, own))
        yield _band_names(name, edges), before, np.eye(3)[after]


def _band_names(name: str, edges: np.ndarray) -> list[str]:
    first, last = (f"{edge:.5g}" for edge in (edges[0], edges[-1]))
    between = [f"{name} from {first} to {last}"] * (len(edges) - 1)
    return [f"{name} up to {first}", *between, f"{name} above {last}"]
