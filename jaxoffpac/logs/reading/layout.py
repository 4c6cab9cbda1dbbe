"""How a log is written, and which of its columns holds what."""

import dataclasses
import difflib
import io
import itertools
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeGuard, runtime_checkable

import numpy as np

from jaxoffpac.checks import is_many
from jaxoffpac.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@runtime_checkable
class Frame(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: None = None) -> object: ...


Tabular = str | os.PathLike[str] | Frame


def is_frame(value: object) -> bool:
    """Whether it is a table of any library. A series has Arrow's interface too, but no columns."""
    return hasattr(value, "columns")


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """How a file is written."""

    encoding: str = "utf-8"
    """The encoding of text files, by any of Python's names: cp1252, utf-16, shift_jis, ..."""
    separator: str | None = None
    """What separates the cells of text files, where it is not recognised: a character, or tab."""
    decimal_comma: bool = False
    """Read 1,500 as one and a half, and 1.500 as fifteen hundred."""
    decimal_point: bool = False
    """Read 1.500 as one and a half, and 1,500 as fifteen hundred."""
    skip_rows: int = 0
    """The lines above the header, where they are not recognised as a title."""
    sheet: str | None = None
    """The sheet of a workbook. Default: the largest."""

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"Python has no text encoding '{self.encoding}'. Try utf-8, cp1252 or utf-16."
            ) from error
        if self.separator is not None:
            separator = SEPARATOR_NAMES.get(self.separator, str(self.separator))
            if len(separator) != 1 or separator in '"\r\n\0':
                raise InputError(f"separator is {separator!r}; expected one character, or tab.")
            object.__setattr__(self, "separator", separator)
        if self.decimal_comma and self.decimal_point:
            raise InputError("Give only one of --decimal-comma and --decimal-point.")
        try:
            itertools.islice((), operator.index(self.skip_rows))
        except (TypeError, ValueError) as error:
            raise InputError("skip_rows must be a whole number, 0 or more.") from error

    @property
    def decimal_mark(self) -> str | None:
        return "," if self.decimal_comma else "." if self.decimal_point else None

    def of_table(self) -> dict[str, Any]:
        """The arguments of `Table` for the file that this describes."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Form)}

    def of_side_tables(self) -> dict[str, Any]:
        """The same for a table beside a log, such as a policy, which has its own margins."""
        return self.of_table() | {"skip_rows": 0, "sheet": None}


@dataclasses.dataclass(frozen=True)
class Layout(Form):
    """How to read a log. A column that is not named here is looked for under its usual names."""

    state: tuple[str, ...] = ()
    """The columns whose labels together form the state: `state`, or `state_0`, `state_1`, ..."""
    features: tuple[str, ...] = ()
    """Numbers, text or booleans that describe the state: `feature_0`, `feature_1`, ..."""
    action: tuple[str, ...] = ()
    """The column of action labels, `action`; or of continuous ones: `action_0`, `action_1`, ..."""
    reward: str = "reward"
    """The column of rewards."""
    episode: str | None = None
    """The column that names each row's episode: `episode`."""
    time: str | None = None
    """A column of numbers or dates by which to sort each episode's rows."""
    unit: str | None = None
    """The column that says who or what several episodes have in common, such as a person."""
    propensity: str | None = None
    """The column with the probability that the logged action had."""
    one_step: bool = False
    """Each row is a decision of its own, and no state is needed."""
    next_state: tuple[str, ...] = ()
    """A column for each of the state's: its name after `next_`. If absent, the following row."""
    next_features: tuple[str, ...] = ()
    """The same for the features."""
    terminated: str | None = None
    """The column that flags the true end of an episode: `terminated`."""
    truncated: str | None = None
    """The column that flags a cut, such as a time limit: `truncated`."""
    ignore: tuple[str, ...] = ()
    """Columns that have no role, whatever their names suggest."""
    last_row: Literal["terminated", "truncated"] | None = None
    """How an episode ends where no flag says: terminated, unless there is a column for that."""
    horizon: int | None = None
    """Count only the first so many decisions of each episode, as for a risk by a fixed time."""
    continuous_actions: bool = False
    """Read the action columns as numbers, not labels."""
    fill_reward: float | None = None
    """The reward of rows that have none, where that is known, as with no sale."""
    missing_reward: Literal["at-random"] | None = None
    """Model the missing rewards, taking the named columns to explain which are missing."""
    minimise: bool = False
    """Lower rewards are better, as with a cost or a death."""
    weight: str | None = None
    """The column of sampling weights: how many of the population each episode stands for."""
    stages: tuple[str, ...] = ()
    """For a trial with one row a person: in order, each action's column and the columns that became
    known just before it, as in first=age,sex second=response."""
    start_states: tuple[str, ...] = ()
    """The states in which episodes start; the labels of several columns are joined by commas."""
    starts: Path | None = None
    """The same as a table, with the log's state and feature columns."""
    allowed: Path | None = None
    """A table of permitted actions, by any of the log's columns. A row that it omits has all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.last_row not in (None, "terminated", "truncated"):
            raise InputError(f"last_row is '{self.last_row}'; expected terminated or truncated.")
        if self.missing_reward not in (None, "at-random"):
            raise InputError(f"missing_reward is '{self.missing_reward}'; expected at-random.")
        if self.missing_reward and self.fill_reward is not None:
            raise InputError("Give only one of --missing-reward and --fill-reward.")
        if self.minimise not in (True, False):
            raise InputError(f"minimise is '{self.minimise}'; expected True or False.")
        if self.horizon is not None and (
            np.array(self.horizon).dtype.kind not in "iu"
            or np.ndim(self.horizon)
            or self.horizon < 1
        ):
            raise InputError(f"horizon is '{self.horizon}'; expected a whole number, 1 or more.")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name == "stages":
                value = _stages(value)
            elif field.default == ():
                values = _several(value)
                value = tuple(values if field.name == "start_states" else map(str, values))
            elif field.type in (str, str | None) and value is not None:
                if np.ndim(value):
                    raise InputError(f"{field.name} takes one name, not {value}.")
                value = str(value)
            object.__setattr__(self, field.name, value)

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in arguments if name not in known]:
            close = difflib.get_close_matches(unknown[0], known, 1)
            hint = f"Did you mean '{close[0]}'?" if close else f"It takes: {', '.join(known)}."
            raise InputError(f"read_log has no argument '{unknown[0]}'. {hint}")
        return cls(**arguments)


def _stages(given: Any) -> tuple[tuple[str, ...], ...]:
    """Each stage as its action's column and then its new columns, from a dict or from flags."""
    if isinstance(given, Mapping):
        given = [(action, *_several(known)) for action, known in given.items()]
    stages = []
    for stage in _several(given):
        if isinstance(stage, str):
            action, _, known = stage.partition("=")
            stage = action, *filter(None, map(str.strip, known.split(",")))
        stages.append(tuple(map(str, _several(stage))))
    return tuple(stages)


def _several(value: Any) -> list[Any]:
    return list(value) if is_many(value) else [] if value is None else [value]
