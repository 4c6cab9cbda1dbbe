"""A file or a data frame as the rows that a policy reads, parsed as a log's own columns are."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxoffpac.errors import InputError
from jaxoffpac.logs.data.columns import flag_columns
from jaxoffpac.logs.predict import MISSING_WORDS, Labels, Restriction, Schema
from jaxoffpac.logs.reading.features import read_features
from jaxoffpac.logs.reading.table import Table


@dataclasses.dataclass(frozen=True)
class TableRows:
    """It follows the protocol `People`."""

    table: Table

    def __len__(self) -> int:
        return self.table.rows

    def __contains__(self, column: str) -> bool:
        return column in self.table

    def codes(self, labels: Labels, columns: Sequence[str]) -> np.ndarray:
        codes, texts = self.table.labels(columns, empty_is_label=True)
        return labels.find(texts)[codes]

    def feature(self, schema: Schema, name: str, column: str) -> np.ndarray:
        return read_features(self.table, schema, [name], [column])[:, 0]

    def take(self, rows: np.ndarray) -> "TableRows":
        return TableRows(self.table.take(rows))

    def is_filled(self, column: str) -> np.ndarray:
        return ~self.table.among(column, MISSING_WORDS)

    def fault(self, column: str, row: int, complaint: str) -> Exception:
        return self.table.fault(column, row, complaint)

    def with_flags(self, restriction: Restriction) -> "TableRows":
        """With the answers of an allowed= function, if they are needed and the table lacks them."""
        lacking = [name for name in restriction.schema.features if name not in self]
        if not (restriction.flagged and lacking):
            return self
        if restriction.function is None:
            raise InputError(
                f"This policy keeps to an allowed= function that could not be saved with it. Add "
                f"the column '{lacking[0]}' to {self.table.name}: true where that action is "
                "allowed."
            )
        frame = self.table.frame()
        flags = flag_columns(restriction, restriction.function(frame))
        return TableRows(Table(frame.assign(**flags)))
