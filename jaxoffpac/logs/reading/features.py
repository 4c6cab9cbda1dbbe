"""Feature columns as numbers: booleans as 0 and 1, dates as days, and text as codes."""

from collections.abc import Sequence

import numpy as np

from jaxoffpac.logs.predict import ISO, TIME_OF_DAY, Label, Labels, Schema
from jaxoffpac.logs.reading import limits
from jaxoffpac.logs.reading.table import Table

FEW_VALUES = 20
STRAY_SHARE = 0.02
CATEGORY_HINT = " Is it an identifier, or free text? Leave it out of --features."
NUMBER_HINT = " Leave the cell empty if the value is missing."


def find_features(
    table: Table,
    names: Sequence[str],
    next_names: Sequence[str] = (),
    entered: np.ndarray | None = None,
) -> Schema:
    """A schema of the features alone. Categories include those of the next columns in `entered`."""
    categories, dates = [], []
    for place, name in enumerate(names):
        if not _holds_text(table, name):
            continue
        if form := _date_form(table, name):
            dates.append((name, form))
            continue
        texts = _texts(table, name, limits.MAX_CATEGORIES)[1]
        if next_names and entered is not None and entered.any():
            texts += _texts(table.take(entered), next_names[place], limits.MAX_CATEGORIES)[1]
        categories.append(Labels.of([name], texts))
    none = Labels((), ())
    return Schema(none, none, tuple(names), tuple(categories), dates=tuple(dates))


def read_features(
    table: Table,
    schema: Schema,
    names: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
) -> np.ndarray:
    """(N, k): the schema's features or those in `names`, from their columns or from `columns`."""
    names = schema.features if names is None else names
    by_name = {labels.columns[0]: labels for labels in schema.categories}
    features = np.empty((table.rows, len(names)))
    for place, (name, column) in enumerate(zip(names, columns or names, strict=True)):
        if name in by_name:
            codes, texts = _texts(table, column, table.rows)
            features[:, place] = by_name[name].find(texts)[codes]
        elif form := schema.date_form(name):
            features[:, place] = days = table.days(column, form)
            if (unread := np.isnan(days) & ~table.gaps(column)).any():
                like = "a time like 14:05" if form == TIME_OF_DAY else "a date"
                complaint = f"; expected {like}, written as in the log's other rows.{NUMBER_HINT}"
                raise table.fault(column, int(unread.argmax()), complaint)
        else:
            features[:, place] = table.numbers(column, np.nan, NUMBER_HINT)
    return features


def _date_form(table: Table, column: str) -> str | None:
    """How the column writes dates or times of day, if that is what it holds."""
    from jaxoffpac.logs.reading.dates import DAYS

    if table.is_categorical(column):
        return None
    table = table.take(~table.gaps(column))
    ends = table.take(np.array([0, table.rows // 2, -1]))
    read = {}
    for form in ISO, TIME_OF_DAY, "%Y/%m/%d", *DAYS:
        if ISO not in read and not np.isnan(ends.days(column, form)).all():
            days = table.days(column, form)
            if np.isnan(days).sum() <= STRAY_SHARE * table.rows:
                read[form] = days
    if not read:
        return None
    best, *others = sorted(read, key=lambda form: np.isnan(read[form]).sum())
    for other in (form for form in others if not np.isnan(read[form]).any()):
        ranks = [np.unique(read[form], return_inverse=True)[1] for form in (best, other)]
        if (moved := ranks[0] != ranks[1]).any():
            if ranks[0].max() < FEW_VALUES:  # As categories, they need no order.
                return None
            complaint = ", which may have the day or the month first. Write it as 2024-01-31."
            raise table.fault(column, int(moved.argmax()), complaint)
    return best


def _holds_text(table: Table, column: str) -> bool:
    """Words are text, and so are a few numbers among them: 1, 2, 3+. Stray words are not."""
    if table.is_categorical(column):
        return True
    values, gaps = table.rough_numbers(column), table.gaps(column)
    if gaps.all():
        raise table.fault(column, 0, ", and no other row has a value. Leave it out of --features.")
    if not (words := np.isnan(values) & ~gaps).any():
        return False
    numbers = values[~np.isnan(values) & ~table.among(column, ("true", "false", "yes", "no"))]
    if (distinct := len(np.unique(numbers))) <= FEW_VALUES:
        return bool(words.sum() > min(len(numbers) - 1, max(1, STRAY_SHARE * len(numbers))))
    return bool(words.sum() > len(numbers) and table.take(words).groups([column]).max() >= distinct)


def _texts(table: Table, column: str, limit: int) -> tuple[np.ndarray, list[Label]]:
    return table.labels([column], limit, CATEGORY_HINT, empty_is_label=True)
