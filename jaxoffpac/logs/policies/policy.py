"""Policies that speak a log's own labels."""

import abc
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, Self, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.labels import Labels
from jaxoffpac.logs.data.log import Schema, States, Storage
from jaxoffpac.logs.data.restriction import Restriction
from jaxoffpac.logs.policies.portable.arithmetic import chosen, within
from jaxoffpac.logs.reading import columns
from jaxoffpac.logs.reading.layout import Tabular
from jaxoffpac.logs.reading.limits import MAX_ACTIONS, MAX_PAIRS, MAX_STATES
from jaxoffpac.logs.reading.table import Table

if TYPE_CHECKING:
    import pandas as pd

Observations: TypeAlias = "ArrayLike | Mapping[str, object] | pd.DataFrame"
MAX_PREDICTIONS = 100_000_000
# People round the probabilities that they type: 0.33, 0.33, 0.33.
ROUNDING = 0.02


class Architecture(TypedDict):
    """What a policy's manifest says of it. A table has only its kind."""

    kind: str
    hidden: NotRequired[list[int]]
    codings: NotRequired[list[dict]]
    optional: NotRequired[int]
    scaling: NotRequired[dict[str, list[float]]]
    layers: NotRequired[list[list[str]]]
    activation: NotRequired[dict[str, str | float]]
    actions: NotRequired[dict[str, list[float]]]
    tree: NotRequired[dict]
    headers: NotRequired[list[str]]
    storage: NotRequired[list[Storage]]
    rules: NotRequired[list[dict]]


@dataclasses.dataclass(frozen=True, eq=False)
class Policy(abc.ABC):
    """A learned policy. Each kind adds its parameters and says how they give probabilities."""

    schema: Schema = dataclasses.field(repr=False)
    max_share: Mapping[str, float] = dataclasses.field(default_factory=dict, kw_only=True)
    """The budget that its probabilities were made to keep."""
    learned_from: str = dataclasses.field(default="", kw_only=True, repr=False)
    """What it keeps of its log: see `provenance`."""
    restriction: Restriction | None = dataclasses.field(default=None, kw_only=True, repr=False)
    """The actions that it may take in a row."""

    @abc.abstractmethod
    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        """(N, A), on the `allowed` actions. `schema` codes the states; -1 is one that it lacks."""

    @abc.abstractmethod
    def parameters(self) -> tuple[Architecture, dict[str, np.ndarray]]:
        """What is saved: the architecture as JSON, and plain arrays."""

    def details(self) -> dict[str, Any]:
        """What a manifest needs to rebuild it."""
        return {
            "architecture": self.parameters()[0],
            "schema": dataclasses.asdict(self.schema),
            "allowed": self.restriction and self.restriction.to_json(),
        }

    def texts(self) -> dict[str, str]:
        """The policy in other languages, by the name of their file."""
        return {}

    @property
    def needed(self) -> tuple[str, ...]:
        """The features that it reads."""
        return self.schema.features

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a folder that `load_policy` opens, and whose `predict.py` needs NumPy alone."""
        from jaxoffpac.logs.policies.files import save_policy

        save_policy(self, Path(folder), overwrite)

    def probabilities(self, state: Observations) -> dict[str, float] | dict[str, np.ndarray]:
        """Each action's probability: a number for one state, an array for many or a data frame.

        A state is a label, a tuple with one for each column, or a dict.
        """
        (probs, single), actions = (
            self._probs(state),
            (text for (text,) in self.schema.actions.texts),
        )
        return dict(zip(actions, probs[0].tolist() if single else probs.T, strict=True))

    def act(self, state: Observations, rng: np.random.Generator | None = None) -> np.ndarray:
        """The likeliest action, or one drawn with `rng`, for one state or for each of many.

        Under a budget and without `rng`, the states that could go either way take turns, or are
        drawn if they are few.
        """
        probs, single = self._probs(state)
        actions = chosen(probs, self.schema.actions, self.max_share, rng)
        return actions[0] if single else actions

    def predict(self, table: Tabular | Table) -> "pd.DataFrame":
        """A data frame of `row`, `action` and `probability` for a file's or data frame's rows.

        Its `attrs["unseen_rows"]` counts the rows whose state the policy never saw.
        """
        table = Table.of(table)
        if self.schema.states.columns:  # With features alone, a blank row is one of gaps.
            table = table.filled()
        if table.rows * len(self.schema.actions) > MAX_PREDICTIONS:
            raise InputError(
                f"{table.rows:,} rows by {len(self.schema.actions):,} actions is past the limit "
                f"of {MAX_PREDICTIONS:,} probabilities. Split the table."
            )
        return self._predictions(table)

    def probs_in(self, table: Table) -> np.ndarray:
        """(N, A), for a table's rows."""
        return self.probs(*self._read(table))

    def _probs(self, given: Observations) -> tuple[np.ndarray, bool]:
        """(N, A), and whether `given` is a single row."""
        if self.restriction is None:
            states, single = self._states(given)
            return self.probs(states), single
        table, single = self._table(given)
        return self.probs_in(table), single

    def _read(self, table: Table) -> tuple[States, np.ndarray | None]:
        """The rows' states, and the actions that are allowed in them."""
        if self.restriction is None:
            return self._states_in(table), None
        table = self.restriction.completed(table)
        return self._states_in(table), self.restriction.in_table(table, self.schema.states)

    def _named_rows(self, given: Any) -> tuple[Table, bool] | None:
        """A data frame or one named row as a table, and whether it was a single row."""
        import pandas as pd

        if hasattr(given, "columns"):
            return Table(given), False
        # A pandas series is a row if it names a column, and otherwise an array.
        names = {*self.schema.features, *self.schema.states.columns}
        if isinstance(given, Mapping) or (hasattr(given, "keys") and names & set(given.keys())):
            return Table(pd.DataFrame([dict(given) or {"": None}])), True
        return None

    def _named_states(self, given: Any) -> tuple[States, bool] | None:
        found = self._named_rows(given)
        return found and (self._states_in(found[0]), found[1])

    def _table(self, given: Any) -> tuple[Table, bool]:
        """The same for any rows. Unnamed cells are in the order of the schema's columns."""
        import pandas as pd

        names = self.schema.features or self.schema.states.columns
        if found := self._named_rows(
            given if names or hasattr(given, "keys") or hasattr(given, "columns") else {}
        ):
            return found
        cells = np.array(given, None if hasattr(given, "__array__") else object, ndmin=1)
        if cells.shape[cells.ndim - 1 :] != (len(names),) and not cells.ndim == 1 == len(names):
            raise InputError(f"Expected a row or a list of rows, each of: {', '.join(names)}.")
        frame = pd.DataFrame(cells.reshape(-1, len(names)), columns=pd.Index(names))
        return Table(frame.infer_objects()), cells.shape == (len(names),)

    def _states(self, given: Observations, /) -> tuple[States, bool]:
        """The states in `given`, and whether it is a single one."""
        table, single = self._table(given)
        return self._states_in(table), single

    def _states_in(self, table: Table) -> States:
        return columns.states_in(table, self.schema)

    def _unfamiliar(self, states: States) -> np.ndarray:
        return states.discrete() < 0

    def _predictions(self, table: Table) -> "pd.DataFrame":
        states, allowed = self._read(table)
        frame = self._outputs_frame(states, allowed, table.positions)
        frame.attrs["unseen_rows"] = int(self._unfamiliar(states).sum())
        return frame

    def _outputs_frame(
        self, states: States, allowed: np.ndarray | None, rows: np.ndarray
    ) -> "pd.DataFrame":
        keys = {"row": rows.repeat(len(self.schema.actions))}
        return self._long_frame(keys, self.probs(states, allowed))

    def _long_frame(
        self, keys: "Mapping[str, np.ndarray | pd.Categorical]", probs: np.ndarray
    ) -> "pd.DataFrame":
        import pandas as pd

        actions = pd.Categorical([text for (text,) in self.schema.actions.texts])
        actions = actions[np.tile(np.arange(len(actions), dtype=np.int16), len(probs))]
        return pd.DataFrame({**keys, "action": actions, "probability": probs.ravel()})


@dataclasses.dataclass(frozen=True, eq=False)
class TablePolicy(Policy):
    """Probabilities for each discrete state."""

    table: np.ndarray
    """(S, A)."""
    unseen: np.ndarray
    """(A,): the probabilities in any other state; 0 if the policy has no rule for those."""

    @classmethod
    def from_array(cls, probs: ArrayLike) -> Self:
        """(S, A) probabilities for states and actions that are numbered from 0."""
        probs = checks.distributions("policy", checks.numbers("policy", probs, ("S", "A")))
        states, actions = (
            Labels((name,), tuple((str(number),) for number in range(size)))
            for name, size in zip(("state", "action"), probs.shape, strict=True)
        )
        return cls(Schema(states, actions), probs, np.zeros(len(actions)))

    @classmethod
    def from_table(cls, table: Table, schema: Schema) -> Self:
        """Read the columns of `policy.csv`, for a log with `schema`.

        Without a `probability` column, each state lists the one action that it takes.
        """
        table = table.filled()
        names = columns.named(table, schema.states, "state")
        state_labels, states = columns.read_labels(table, names, MAX_STATES, empty_is_label=True)
        names = columns.named(table, schema.actions, "action")
        action_labels, actions = columns.read_labels(table, names, MAX_ACTIONS)
        shape = len(state_labels), len(action_labels)
        if np.prod(shape) > MAX_PAIRS:
            raise InputError(f"The policy is past the limit of {MAX_PAIRS:,} pairs.")
        columns.refuse_misspellings(table, schema)
        stated = "probability" in table
        chances = table.numbers("probability") if stated else np.ones(table.rows)
        if (chances < 0).any():
            hint = " Are these log-probabilities? Give probabilities." * bool(chances.max() <= 0)
            raise table.fault("probability", int(chances.argmin()), f", which is negative.{hint}")
        probs = np.bincount(states * shape[1] + actions, chances, np.prod(shape)).reshape(shape)
        totals = probs.sum(1)
        if (wrong := np.abs(totals - 1) > ROUNDING).any():
            state = int(wrong.argmax())
            where = f"'{state_labels.name(state)}' (row {table.positions[states == state][0] + 1})"
            raise InputError(
                f"In {table.name}, the probabilities of state {where} sum to {totals[state]:.6g}, "
                "not 1." + " There is no 'probability' column." * (not stated)
            )
        return cls(Schema(state_labels, action_labels), probs / totals[:, None], np.zeros(shape[1]))

    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        return within(np.vstack([self.table, self.unseen])[states.discrete()], allowed)

    def parameters(self) -> tuple[Architecture, dict[str, np.ndarray]]:
        return {"kind": "table"}, {"table": self.table, "unseen": self.unseen}

    def to_frame(self) -> "pd.DataFrame":
        """The rows of `policy.csv`, as a pandas data frame."""
        import pandas as pd

        labels = self.schema.states
        names = labels.columns if len(labels.columns) != 1 else ("state",)
        states = np.arange(len(labels)).repeat(len(self.schema.actions))
        texts = (pd.Categorical(column)[states] for column in zip(*labels.texts, strict=True))
        return self._long_frame(dict(zip(names, texts, strict=True)), self.table)

    def aligned(self, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
        """The table in another log's codes, and the states for which the policy has a rule.

        A row falls short of 1 by the probability of actions that the other log lacks.
        """
        states = self.schema.states.find(schema.states.texts)
        if (states < 0).all():
            raise InputError(
                f"The policy has none of the log's states: it has '{self.schema.states.name(0)}' "
                f"where the log has '{schema.states.name(0)}'."
            )
        probs = np.pad(self.probs(States(states)), ((0, 0), (0, 1)))
        return probs[:, self.schema.actions.find(schema.actions.texts)], probs.sum(1) > 0

    def _states(self, given: Any) -> tuple[States, bool]:
        import pandas as pd

        if found := self._named_states(given):
            return found
        names = self.schema.states.columns
        if not names:
            return States(np.zeros(1, int)), True
        # As objects, the numbers of a float32 array would gain digits.
        cells = np.array(given, None if hasattr(given, "__array__") else object, ndmin=1)
        single = cells.shape == (len(names),)
        fits = cells.shape[1:] == (len(names),) or (cells.ndim == 1 == len(names))
        if not ((single or fits) and all(map(pd.api.types.is_scalar, cells.flat))):
            raise InputError(
                f"Expected a state or a list of states, with a label for each of: "
                f"{', '.join(names)}."
            )
        return States(self.schema.states.find([cells] if single else cells)), single
