"""A network as a policy that speaks a log's own columns and labels."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from flax import traverse_util

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.encoder import UNSEEN, Coding, encoded
from jaxoffpac.logs.data.log import Schema, States
from jaxoffpac.logs.policies.policy import Architecture, Observations, Policy
from jaxoffpac.logs.policies.portable.arithmetic import softmax, squashed, through_layers
from jaxoffpac.logs.reading import columns
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.models.heads import Categorical, Gaussian
from jaxoffpac.models.networks import LEAK, MLP, Scaling, one_hot
from jaxoffpac.models.observed_policy import ObservedPolicy

if TYPE_CHECKING:
    import pandas as pd

CHUNK = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkPolicy(Policy):
    """An MLP on the state's features. With continuous actions it is deterministic."""

    network: ObservedPolicy = dataclasses.field(repr=False)
    """Its `initial` parameters are the learned ones."""
    codings: tuple[Coding, ...] = dataclasses.field(default=(), repr=False)
    """One for each feature. Without features, the inputs are one-hot states."""
    optional: int = dataclasses.field(default=0, repr=False)
    """The last features, which were the log's state columns. Left out, they count as unseen."""

    @classmethod
    def restore(
        cls, schema: Schema, architecture: Architecture, arrays: dict[str, np.ndarray]
    ) -> Self:
        """The inverse of `parameters`."""

        def stated(group: str, *names: str, size: int | str) -> list[np.ndarray]:
            return [checks.numbers(name, architecture[group][name], (size,)) for name in names]

        def saved(path: tuple, like: np.ndarray) -> np.ndarray:
            name = "/".join(path)
            return checks.numbers(name, arrays[name], like.shape)

        codings = [Coding(**coding) for coding in architecture.get("codings", ())]
        if not codings:  # Format 1 has numbers only.
            codings = [Coding(fill) for fill in architecture.get("scaling", {})["centre"]]
        codings = codings[: len(schema.features)]
        size = sum(coding.width for coding in codings) or len(schema.states)
        head = Categorical(len(schema.actions))
        if not schema.actions.texts:
            box = stated("actions", "centre", "scale", size=len(schema.actions.columns))
            head = Gaussian(box[0], box[1], bounded=True)
        scaling = Scaling(*stated("scaling", "centre", "spread", size=size))
        network = ObservedPolicy.build(MLP(tuple(architecture.get("hidden", ()))), head, scaling)
        blank = jax.device_get(network.initial)
        network = network.replace(initial=traverse_util.path_aware_map(saved, blank))
        return cls(schema, network, tuple(codings), int(architecture.get("optional", 0)))

    def parameters(self) -> tuple[Architecture, dict[str, np.ndarray]]:
        network, params = self.network, jax.device_get(self.network.initial)
        hidden = [len(layer["bias"]) for layer in hidden_layers(params)]
        paths = [*(f"body/params/Dense_{number}/" for number in range(len(hidden))), ""]
        architecture: Architecture = {
            "kind": "mlp",
            "hidden": hidden,
            "layers": [[f"{path}kernel", f"{path}bias"] for path in paths],
            "activation": {"name": "leaky_relu", "negative_slope": LEAK},
            "codings": [dataclasses.asdict(coding) for coding in self.codings],
            "optional": self.optional,
            "scaling": {name: values.tolist() for name, values in vars(network.scaling).items()},
        }
        if head := self._box:
            architecture["actions"] = {"centre": head.centre.tolist(), "scale": head.scale.tolist()}
        return architecture, {
            name: np.asarray(leaf)
            for name, leaf in traverse_util.flatten_dict(params, sep="/").items()
        }

    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        if not self.schema.actions.texts:
            raise InputError("This policy's actions are continuous: use act, not probabilities.")
        return softmax(self._outputs(states), allowed)

    def quantities(self, states: States) -> np.ndarray:
        """(N, d): the continuous actions."""
        if not (head := self._box):
            raise InputError("This policy's actions are labels: use act or probabilities.")
        return squashed(self._outputs(states), head.centre, head.scale)

    def probabilities(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, observation: Observations
    ) -> dict[str, float] | dict[str, np.ndarray]:
        """Each discrete action's probability: a number for one observation, an array for many."""
        return super().probabilities(observation)

    def act(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, observation: Observations, rng: np.random.Generator | None = None
    ) -> Any:
        """The action for one observation, (k,) or a dict, or for each of many, (N, k) or a frame.

        A discrete action is the likeliest, or is drawn with `rng`. It comes as its label: a whole
        number if all the labels are, an array for a combination of those, and otherwise a text.
        """
        if self.schema.actions.texts:
            return super().act(observation, rng)
        states, single = self._states(observation)
        actions = self.quantities(states)
        return actions[0] if single else actions

    @property
    def _box(self) -> Gaussian | None:
        return head if isinstance(head := self.network.head, Gaussian) else None

    def _outputs_frame(
        self, states: States, allowed: np.ndarray | None, rows: np.ndarray
    ) -> "pd.DataFrame":
        """With continuous actions, `row` and a column per dimension."""
        import pandas as pd

        if self.schema.actions.texts:
            return super()._outputs_frame(states, allowed, rows)
        frame = pd.DataFrame(self.quantities(states), columns=pd.Index(self.schema.actions.columns))
        frame.insert(0, "row", rows)
        return frame

    def _states_in(self, table: Table) -> States:
        names = self.schema.features
        if all(name in table for name in names[len(names) - self.optional :]):
            return super()._states_in(table)
        schema = dataclasses.replace(self.schema, features=names[: -self.optional])
        return columns.states_in(table, schema)

    def _unfamiliar(self, states: States) -> np.ndarray:
        if states.features is None:
            return super()._unfamiliar(states)
        pairs = zip(self.codings, self._completed(states.features).T, strict=True)
        return np.any([coding.unfamiliar(values) for coding, values in pairs], 0)

    def _states(self, observation: Any) -> tuple[States, bool]:
        """The states, and whether they came as a single observation."""
        import pandas as pd

        names = self.schema.features
        if found := self._named_states(observation):
            return found
        if not names:
            single = np.ndim(observation) == (len(self.schema.states.columns) > 1)
            return States(self.schema.states.find([observation] if single else observation)), single
        plain = not (self.schema.dates or any(c.flagged or c.categories for c in self.codings))
        array = np.asarray(observation, None if plain else object)
        if array.ndim not in (1, 2) or array.shape[-1] not in (
            len(names),
            len(names) - self.optional,
        ):
            raise InputError(
                f"observation has shape {array.shape}; expected ({len(names)},) or "
                f"(N, {len(names)}), for {', '.join(names)}."
            )
        if plain:
            return States(
                None, np.atleast_2d(checks.numbers("observation", array))
            ), array.ndim == 1
        frame = pd.DataFrame(np.atleast_2d(array), columns=pd.Index(names[: array.shape[-1]]))
        return self._states_in(Table(frame.infer_objects())), array.ndim == 1

    def _completed(self, features: np.ndarray) -> np.ndarray:
        absent = len(self.codings) - features.shape[1]
        return np.pad(features, ((0, 0), (0, absent)), constant_values=UNSEEN)

    def _outputs(self, states: States) -> np.ndarray:
        def outputs(states: States) -> np.ndarray:
            if states.features is None:
                inputs = one_hot(states.discrete(), len(self.schema.states))
            else:
                inputs = encoded(self.codings, self._completed(states.features))
            return mlp_outputs(params, self.network.scaling(inputs))

        rows, params = np.arange(len(states)), jax.device_get(self.network.initial)
        return np.vstack([outputs(states[rows[at : at + CHUNK]]) for at in rows[::CHUNK]])


def mlp_outputs(params: Mapping, inputs: np.ndarray) -> np.ndarray:
    """An `MLP` in NumPy, which need not compile again for each number of rows."""
    layers = *hidden_layers(params), params
    arrays = [(np.asarray(layer["kernel"]), np.asarray(layer["bias"])) for layer in layers]
    return through_layers(arrays, inputs, LEAK)


def hidden_layers(params: Mapping) -> list[Mapping[str, np.ndarray]]:
    layers = params["body"].get("params", {})
    return [layers[f"Dense_{number}"] for number in range(len(layers))]
