"""What a result keeps so that any run's policy can be exported, even once saved and loaded."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
from flax import serialization, traverse_util
from jax import Array

from jaxoffpac.errors import InputError
from jaxoffpac.models.heads import Categorical, Head
from jaxoffpac.models.layouts import Layout
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.problems.environments import Environment
from jaxoffpac.storage import folders, npz
from jaxoffpac.sweeps.evaluation import likeliest
from jaxoffpac.sweeps.loop import is_numeric
from jaxoffpac.sweeps.results.exported_policy import ARRAYS, ExportedPolicy, leaf_name
from jaxoffpac.sweeps.results.programs import StoredProgram


class PolicyTemplate(NamedTuple):
    """A cell's `ExportedPolicy`, but for a run's parameters."""

    architecture: dict[str, Any]
    """If the policy cannot be exported, this holds only the `reason`."""
    arrays: dict[str, np.ndarray]
    """But for the `code`, each has a first axis of the environment's variants."""

    def filled(self, variant: int, params: optax.Params) -> ExportedPolicy:
        if "reason" in self.architecture:
            raise InputError(f"This policy cannot be exported: {self.architecture['reason']}.")
        arrays = {name: x if name == "code" else x[variant] for name, x in self.arrays.items()}
        return ExportedPolicy(self.architecture, arrays | _by_name(params))


@dataclass(frozen=True)
class LivePolicy:
    """A cell's live policy. It becomes a `PolicyTemplate` only when it is saved or exported."""

    policies: Sequence[Any]
    """One for each variant of the environment."""
    observation: Any
    """The shapes and types of one."""
    head: Head
    masked: bool
    params: Any = None
    """The shapes and types of a run's."""

    @classmethod
    def of(cls, policies: Sequence[Any], environment: Environment | None) -> Self | None:
        """None if the policy does not act on observations."""
        policy = policies[0]
        if environment and hasattr(policy, "act"):
            observation = jax.eval_shape(environment.reset, jax.random.key(0))[1]
            observation = jax.tree.map(shape_of, observation)
            return cls(policies, observation, environment.head, bool(environment.allowed))
        if isinstance(policy, ObservedPolicy):
            return cls(policies, shape_of(policy.scaling.centre), policy.head, masked=False)
        return None

    @functools.cached_property
    def template(self) -> PolicyTemplate:
        try:
            return self._template()
        except Exception as error:  # A user's module may fail in any way, and a save must not.
            return PolicyTemplate({"reason": f"{error!s:.300}"}, {})

    def _template(self) -> PolicyTemplate:
        layout, first = Layout.of(self.observation), self.policies[0]
        takes_mask = isinstance(self.head, Categorical)
        takes_mask &= self.masked or isinstance(first, ObservedPolicy)
        leaves, structure = jax.tree.flatten(first)
        places = jax.tree.structure(self.params).unflatten(range(len(jax.tree.leaves(self.params))))

        def act(inputs: dict[str, Array]) -> Array:
            policy = structure.unflatten(inputs.get(f"policy/{i}", x) for i, x in enumerate(leaves))
            names = {place: name for name, place in _by_name(places).items()}
            params = jax.tree.map(lambda place: inputs[names[place]], places)
            seen = layout.unflattened(inputs["observation"])
            if not _is_centred(first):
                seen = jax.tree.map(lambda x, like: x.astype(like.dtype), seen, self.observation)
            seen, allowed = jax.tree.map(lambda x: x[None], (seen, inputs.get("allowed")))
            return likeliest(policy, params, seen, allowed, self.head)[0]

        variants = [_arrays(policy, layout.size) for policy in self.policies]
        inputs = {"observation": np.zeros(layout.size), **variants[0], **_by_name(self.params)}
        inputs |= {"allowed": np.zeros(self.head.outputs, bool)} if takes_mask else {}
        program = StoredProgram.of(act, jax.tree.map(shape_of, inputs))
        kept = [name for name in variants[0] if name in program.inputs or name == "centre"]
        arrays = {name: np.stack([each[name] for each in variants]) for name in kept}
        parts = jax.tree.leaves_with_path(self.observation)
        architecture = {
            "kind": ExportedPolicy.KIND,
            "observation": [[leaf_name(path), list(part.shape)] for path, part in parts],
            "choices": list(getattr(self.head, "sizes", None) or [self.head.outputs]) * takes_mask,
            "masked": self.masked,
            "signature": program.signature,
        }
        return PolicyTemplate(
            architecture, arrays | {"code": np.frombuffer(program.code, np.uint8)}
        )


class Exports(NamedTuple):
    """Those of all the cells that began."""

    cells: list[LivePolicy | PolicyTemplate | None]
    places: np.ndarray
    """The cell and the variant at each point of the grid, along a last axis."""

    def template(self, cell: int) -> PolicyTemplate | None:
        policy = self.cells[cell]
        return policy.template if isinstance(policy, LivePolicy) else policy


def save_table(probs: np.ndarray, folder: Path, overwrite: bool) -> None:
    """Write (S, A) probabilities in the stored format of a log's table, with numbers as labels."""
    states, actions = (
        {"columns": [name], "texts": [[str(number)] for number in range(count)]}
        for name, count in zip(("state", "action"), probs.shape, strict=True)
    )
    schema = {"states": states, "actions": actions, "features": []}
    details = {"architecture": {"kind": "table"}, "schema": schema}
    with folders.output_folder(folder, "policy", details, overwrite) as draft:
        npz.write_arrays(draft / ARRAYS, {"table": probs, "unseen": probs.mean(0)})


def shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def _by_name(params: optax.Params) -> dict[str, Any]:
    """By the names that a saved result has for them, whatever their containers were."""
    return traverse_util.flatten_dict({"params": serialization.to_state_dict(params)}, sep="/")


def _is_centred(policy: object) -> bool:
    """Whether it begins by subtracting its scaling's centre, which `act` can then do in float64."""
    own = (getattr(type(policy), x, None) is getattr(ObservedPolicy, x) for x in ("act", "outputs"))
    return all(own)


def _arrays(policy: Any, size: int) -> dict[str, np.ndarray]:
    centre = np.zeros(size)
    if _is_centred(policy):
        scaling = policy.scaling
        centre, policy = scaling.centre, policy.replace(scaling=scaling.replace(centre=centre))
    leaves = enumerate(jax.tree.leaves(policy))
    return {f"policy/{i}": np.asarray(x) for i, x in leaves if is_numeric(x)} | {"centre": centre}
