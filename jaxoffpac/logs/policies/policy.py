"""What the package adds to the rules of `predict.py`: any kind of table as input, and saving."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.log import States
from jaxoffpac.logs.policies.method import method
from jaxoffpac.logs.policies.table_rows import TableRows
from jaxoffpac.logs.predict import UNSEEN, PlainRows, Predictions, Rows, Rule
from jaxoffpac.logs.reading.layout import Tabular, is_frame
from jaxoffpac.logs.reading.table import Table
from jaxoffpac.storage import folders, manifests, npz

if TYPE_CHECKING:
    import pandas as pd

Observations: TypeAlias = "ArrayLike | Mapping[str, object] | pd.DataFrame"
MAX_PREDICTIONS = 100_000_000
# People round the probabilities that they type: 0.33, 0.33, 0.33.
ROUNDING = 0.02
FOLDER, ARRAYS = "policy", "parameters.npz"
SCRIPT = resources.files("jaxoffpac.logs") / "predict.py"


@dataclasses.dataclass(frozen=True, eq=False)
class Policy(Rule):
    """A learned policy, which speaks a log's own columns and labels."""

    learned_from: str = dataclasses.field(default="", kw_only=True, repr=False)
    """What it keeps of its log: see `provenance`."""

    @abc.abstractmethod
    def parameters(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What is saved: the architecture as JSON, and plain arrays. `restore` is the inverse."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise an error if what was restored does not fit together."""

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

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a folder that `load_policy` opens, and whose `predict.py` needs NumPy alone."""
        with folders.output_folder(Path(folder), "policy", self._manifest(), overwrite) as draft:
            self._write(draft, draft)

    def save_beside_report(self, draft: Path) -> None:
        """Write `policy/`, and beside it the readable forms, into a draft output folder."""
        (folder := draft / FOLDER).mkdir()
        self._write(folder, draft)
        manifests.write_manifest(folder, "policy", self._manifest())

    def probs(self, states: States, allowed: np.ndarray | None = None) -> np.ndarray:
        """(N, A), on the `allowed` actions. `schema` codes the states; -1 is one that it lacks."""
        self._check_discrete()
        if not self.schema.features or states.features is None:
            return self.apply(states.discrete(), allowed)
        absent = (0, 0), (0, len(self.schema.features) - states.features.shape[1])
        return self.apply(np.pad(states.features, absent, constant_values=UNSEEN), allowed)

    def probabilities(self, state: Observations) -> dict[str, float] | dict[str, np.ndarray]:
        """Each action's probability: a number for one state, an array for many or a data frame.

        A state is a label, a tuple with one for each column, or a dict.
        """
        self._check_discrete()
        with _as_input_errors():
            return self.outputs_by_name(*self._rows(state))

    def act(self, state: Observations, rng: np.random.Generator | None = None) -> Any:
        """The likeliest action, or one drawn with `rng`, for one state or for each of many.

        An action comes as its label: a whole number if all the labels are, an array for a
        combination of those, and otherwise a text. Under a budget and without `rng`, the states
        that could go either way take turns, or are drawn if they are few.
        """
        with _as_input_errors():
            return self.actions_for(*self._rows(state), rng)

    def predict(self, table: Tabular | Table) -> "pd.DataFrame":
        """A data frame of `row`, `action` and `probability` for a file's or data frame's rows.

        Continuous actions have `row` and a column each. A trial has a `stage` too: each up to a
        person's next, unless the rows name theirs. `attrs["unseen_rows"]` counts the rows with
        something that the policy never saw.
        """
        import pandas as pd

        table, actions = Table.of(table), self.schema.actions
        if self.schema.states.columns:  # With features alone, a blank row is one of gaps.
            table = table.filled()
        if table.rows * len(actions) > MAX_PREDICTIONS:
            raise InputError(
                f"{table.rows:,} rows by {len(actions):,} actions is past the limit of "
                f"{MAX_PREDICTIONS:,} probabilities. Split the table."
            )
        rows, outputs, unfamiliar, stages = self.predictions(TableRows(table), every_stage=True)
        keys = {"row": table.positions[rows]} | ({} if stages is None else {"stage": stages + 1})
        if actions.texts:
            keys = {name: values.repeat(len(actions)) for name, values in keys.items()}
            frame = self._long_frame(keys, outputs)
        else:
            frame = pd.DataFrame(keys | dict(zip(actions.columns, outputs.T, strict=True)))
        frame.attrs["unseen_rows"] = len(np.unique(rows[unfamiliar]))
        return frame

    def predictions(self, rows: Any, every_stage: bool = False) -> Predictions:
        if self.restriction and isinstance(rows, TableRows):
            rows = rows.with_flags(self.restriction)
        return super().predictions(rows, every_stage)

    def _rows(self, given: Any) -> tuple[Rows, bool]:
        """What `act` takes as rows, and whether it is a single one."""
        import pandas as pd

        names = self.schema.features or self.schema.states.columns
        if is_frame(given):
            return TableRows(Table(given)), False
        # A pandas series is a row if it names a column, and otherwise an array.
        is_named = isinstance(given, pd.Series) and not set(names).isdisjoint(given.index)
        if is_named or isinstance(given, Mapping):
            return TableRows(Table(pd.DataFrame([dict(given) or {"": None}]))), True
        plain = PlainRows(self._cells(given, names) if names else {"": None}, names)
        if self.restriction or self.schema.stages:  # An allowed= function takes a data frame.
            return TableRows(Table(pd.DataFrame(plain.columns).infer_objects())), plain.single
        return plain, plain.single

    def _cells(self, given: Any, names: Sequence[str]) -> np.ndarray:
        """One row or several, each with a cell for each of `names` in order."""
        # As objects, the numbers of a float32 array would gain digits.
        cells = np.array(given, None if hasattr(given, "__array__") else object, ndmin=1)
        fits = cells.shape[-1] == len(names) or cells.ndim == 1 == len(names)
        if not fits or cells.ndim > 2 or (cells.dtype == object and any(map(np.ndim, cells.flat))):
            raise InputError(
                f"Expected a state or a list of states, with a label for each of: "
                f"{', '.join(names)}."
            )
        return cells

    def _check_discrete(self) -> None:
        if not self.schema.actions.texts:
            raise InputError("This policy's actions are continuous: use act, not probabilities.")

    def _manifest(self) -> dict[str, object]:
        details = self.details()
        kept = {"max_share": dict(self.max_share), "learned_from": self.learned_from}
        return {"method": method(details), **details, **kept}

    def _write(self, folder: Path, readable: Path) -> None:
        npz.write_arrays(folder / ARRAYS, self.parameters()[1])
        (folder / SCRIPT.name).write_bytes(SCRIPT.read_bytes())
        for name, text in self.texts().items():
            (readable / name).write_text(text, encoding="utf-8", newline="")

    def _long_frame(
        self, keys: "Mapping[str, np.ndarray | pd.Categorical]", probs: np.ndarray
    ) -> "pd.DataFrame":
        import pandas as pd

        actions = pd.Categorical([text for (text,) in self.schema.actions.texts])
        actions = actions[np.tile(np.arange(len(actions), dtype=np.int16), len(probs))]
        return pd.DataFrame({**keys, "action": actions, "probability": probs.ravel()})


@contextlib.contextmanager
def _as_input_errors() -> Iterator[None]:
    """`predict.py` knows only `ValueError`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(str(error)) from error
