"""How a sweep goes on from a checkpoint of an earlier format: its settings, and its arrays."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxoffpac.algorithms.base import Algorithm, WeightedSum
from jaxoffpac.algorithms.dr_offpac import DROffPAC
from jaxoffpac.algorithms.dr_offpac.assembly import needs_linear_critics
from jaxoffpac.algorithms.online.buffer import Buffer
from jaxoffpac.algorithms.two_timescale import TwoTimescale
from jaxoffpac.models.networks import MLP
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.environments.world import Position
from jaxoffpac.sweeps.checkpoints.snapshots import Snapshot
from jaxoffpac.sweeps.descriptions import plain
from jaxoffpac.sweeps.devices import is_key
from jaxoffpac.sweeps.loop import Carry

# The last formats before the `changed` settings changed, and before the online defaults did.
BEFORE_CHANGES, BEFORE_ROUNDS = 2, 3


def as_begun(algorithm: Algorithm, problem: object, begun_in: int) -> Algorithm:
    """`algorithm`, with the defaults that it had in that format."""
    former = _former(algorithm, problem, begun_in)
    defaults = {field.name: field.default for field in dataclasses.fields(algorithm)}
    unset = {
        name: x
        for name, x in former.items()
        if _is_default(getattr(algorithm, name), defaults[name])
    }
    return algorithm.replace(**unset) if unset else algorithm


def with_former_settings(
    manifest: Mapping[str, Any], algorithm: Algorithm, problem: object, begun_in: int
) -> Mapping[str, Any]:
    """A checkpoint's manifest, with the settings that it left to their defaults spelt out."""
    former, recorded = _former(algorithm, problem, begun_in), manifest["settings"]
    spelt = {name: plain(value) for name, value in former.items() if recorded.get(name) is None}
    return {**manifest, "settings": recorded | spelt}


def notes(algorithm: Algorithm, begun_in: int) -> list[str]:
    """What a result has to say if its runs began under another method."""
    if begun_in > BEFORE_CHANGES or not (amendment := algorithm.amendment()):
        return []
    return [
        "The checkpoint was begun by an earlier release. Its records from then are unchanged; "
        f"later steps follow the mended method, in which {amendment}."
    ]


def migrated(snapshot: Snapshot, like: Carry, source: Any) -> Snapshot:
    """The snapshot with the leaves of the carry `like`, of which earlier formats had fewer."""
    if "format" in snapshot:
        return snapshot
    saved = (snapshot.get(f"carry-{index}") for index in itertools.count())
    nodes = jax.tree.leaves(like, lambda node: isinstance(node, Position | Buffer | WeightedSum))
    leaves = (
        leaf for node in nodes for leaf in _leaves(node, saved, source, len(snapshot["diverged"]))
    )
    carried = {f"carry-{index}": leaf for index, leaf in enumerate(leaves) if leaf is not None}
    return {name: x for name, x in snapshot.items() if not name.startswith("carry-")} | carried


def _former(algorithm: Algorithm, problem: object, begun_in: int) -> dict[str, object]:
    """The defaults of that format that are defaults no longer, as ordinary settings."""
    former = {
        field.name: field.metadata["formerly"]
        for field in dataclasses.fields(algorithm)
        if "formerly" in field.metadata and begun_in <= BEFORE_CHANGES
    }
    if begun_in <= BEFORE_ROUNDS and isinstance(algorithm, DROffPAC):
        former |= {"ratio_clip": 10.0, "target_step": 0.03, "iterate": "last"}
        former |= dict.fromkeys(("entropy", "novelty", "warm_up"))
    if begun_in <= BEFORE_ROUNDS and isinstance(algorithm, TwoTimescale):
        former["rate_step"] = 1.0
    if begun_in > BEFORE_ROUNDS or not isinstance(problem, Environment):
        return former
    if isinstance(algorithm, TwoTimescale):
        former |= {"step_rule": "paper", "standardise": "numbers"}
    if isinstance(algorithm, DROffPAC):
        former |= {"num_envs": 1, "updates_per_step": 1, "n_step": 1, "batch_size": 32}
        former |= {"buffer_size": 50_000, "action_gradient": "score", "standardise": "numbers"}
        chosen = algorithm.optimizer
        if chosen == "adam" or (callable(chosen) and chosen is not optax.sgd):
            former["actor_step"] = 0.001
        networks = ["policy"] * (algorithm.mode == "adjoint")
        if not needs_linear_critics(algorithm):
            networks += "q", "ratio", "grad_q", "grad_ratio"
        former |= dict.fromkeys(networks, MLP((64,)))
    return former


def _is_default(value: object, default: object) -> bool:
    return value is None if default is None else value == default


def _leaves(node: Any, saved: Iterator[Any], source: Any, runs: int) -> list[np.ndarray | None]:
    """What one node of the carry is now, from the next few `saved` leaves."""

    def cast(leaf: np.ndarray | None, like: jax.Array) -> np.ndarray | None:
        """A position has gained an axis of environments, and an observation its own type."""
        if leaf is None or is_key(like):
            return leaf if leaf is None else leaf.reshape(runs, *like.shape[1:], -1)
        whole = leaf.dtype.kind == "f" and like.dtype.kind in "iub"
        return (leaf.round() if whole else leaf).astype(like.dtype).reshape(runs, *like.shape[1:])

    def zeros(tree: object) -> list:
        return [np.zeros((runs, *x.shape[1:]), x.dtype) for x in jax.tree.leaves(tree)]

    match node:
        case WeightedSum():
            return zeros(node)
        case Position():
            # The episode under way is not `counted`, since its rewards so far are unknown.
            return [cast(next(saved), like) for like in jax.tree.leaves(node[:2])] + zeros(node[2:])
        case Buffer():
            scaling, (column,) = source.policy.scaling, node.views.leaves
            raw = next(saved) * np.asarray(scaling.spread) + np.asarray(scaling.centre)
            rest = list(itertools.islice(saved, 7))
            return [cast(raw, column), *rest, ~rest[2]]
    return [next(saved)]
