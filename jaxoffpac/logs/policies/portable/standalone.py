"""Applies the policy in this folder to raw rows. It needs Python 3.11 and NumPy, and nothing else.

    python predict.py rows.csv > actions.csv

    from predict import act, predict
    predict(rows)  # {action: probability}, or {column: quantity} if actions are continuous
    act(rows)      # the actions themselves; with rng=, drawn from the probabilities

`rows` is a dict for one row, a list of dicts, a dict of columns, a data frame, or an array with
the columns in the manifest's order. This file is the same for every policy: the policy itself is
in manifest.json and parameters.npz.
"""

import argparse
import copy
import csv
import functools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np

from jaxoffpac.logs.data.dates import in_days
from jaxoffpac.logs.data.encoder import UNSEEN, Coding, encoded
from jaxoffpac.logs.data.labels import GAP_WORDS, MISSING_WORDS, Labels, folded, from_cell
from jaxoffpac.logs.policies.portable.arithmetic import (
    chosen,
    due_stages,
    of_stage,
    softmax,
    squashed,
    through_layers,
    within,
)
from jaxoffpac.logs.policies.portable.trees import allowed_by, tree_from_json
from jaxoffpac.spreadsheets import as_cell

NUMBER_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0} | dict.fromkeys(GAP_WORDS, np.nan)


class Rows:
    """Columns of cells, which are found by name as the log's were."""

    def __init__(self, given: Mapping | Sequence | np.ndarray, names: Sequence[str]) -> None:
        columns = _by_name(given, names)
        self.single = all(np.ndim(cells) == 0 for cells in columns.values())
        self.columns = {
            from_cell(str(name).strip()): [cells] if self.single else _unwidened(cells)
            for name, cells in columns.items()
        }
        if len(sizes := {*map(len, self.columns.values())} or {1}) > 1:
            raise ValueError("The columns differ in length.")
        self.size = sizes.pop()

    def take(self, rows: np.ndarray) -> "Rows":
        part = copy.copy(self)
        listed = ((name, [*cells]) for name, cells in self.columns.items())
        part.columns = {name: [cells[row] for row in rows] for name, cells in listed}
        part.size = len(rows)
        return part

    def find(self, name: str) -> str | None:
        similar = (each for each in self.columns if folded(each) == folded(name))
        return name if name in self.columns else next(similar, None)

    def cells(self, name: str) -> Iterable:
        if (found := self.find(name)) is None:
            raise ValueError(f"There is no column '{name}', only: {', '.join(self.columns):.400}.")
        return self.columns[found]

    def codes(self, labels: Labels, names: Sequence[str]) -> np.ndarray:
        texts = [[*map(_text, self.cells(name))] for name in names]
        return labels.find(zip(*texts, strict=True) if names else [()] * self.size)

    def numbers(self, name: str) -> np.ndarray:
        try:
            values = np.array(
                [NUMBER_WORDS.get(_text(c).lower(), _timeless(c)) for c in self.cells(name)], "O"
            )
            values = values.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Expected numbers such as 1200.5 in '{name}'. {error}") from error
        if np.isinf(values).any():
            raise ValueError(f"Expected finite numbers in '{name}'.")
        return values

    def days(self, name: str, form: str) -> np.ndarray:
        texts = [*map(_text, self.cells(name))]
        days = np.array([in_days(text, form) for text in texts])
        if wrong := [
            texts[at] for at in np.flatnonzero(np.isnan(days)) if texts[at].lower() not in GAP_WORDS
        ]:
            raise ValueError(f"Expected dates or times in '{name}'; found '{wrong[0]:.60}'.")
        return days

    def features(self, schema: Mapping, read: Iterable[int]) -> np.ndarray:
        """Those of a manifest's `schema` that are at the places `read`."""
        categories = {each["columns"][0]: each for each in schema["categories"]}
        dates = dict(schema.get("dates", ()))
        features = np.full((self.size, len(schema["features"])), float(UNSEEN))
        for place in read:
            if (name := schema["features"][place]) in categories:
                features[:, place] = self.codes(Labels.from_json(categories[name]), [name])
            else:
                features[:, place] = (
                    self.days(name, dates[name]) if name in dates else self.numbers(name)
                )
        return features


class Rule:
    """A policy's arithmetic. The manifest's `method` says the same in words."""

    def __init__(self, details: Mapping, arrays: Mapping[str, np.ndarray]) -> None:
        self.schema, self.architecture = details["schema"], details["architecture"]
        self.allowed, self.arrays = details.get("allowed"), arrays
        self.states, self.actions = (
            Labels.from_json(self.schema[n]) for n in ("states", "actions")
        )
        self.features = self.schema["features"]

    def outputs(self, rows: Rows) -> np.ndarray:
        kinds = {
            "table": self._table,
            "mlp": self._network,
            "tree": self._tree,
            "stages": self._stages,
        }
        return kinds[self.architecture["kind"]](rows)

    def due(self, rows: Rows) -> np.ndarray:
        """Each row's stage, from 0."""
        actions, name = [action for action, _ in self.schema["stages"]], self.features[0]
        if rows.find(name):
            if not np.isin(numbers := rows.numbers(name) - 1, range(len(actions))).all():
                raise ValueError(f"Expected numbers from 1 to {len(actions)} in '{name}'.")
            return numbers.astype(int)
        recorded = np.zeros((rows.size, len(actions) - 1), bool)
        for action, flags in zip(actions, recorded.T, strict=False):
            if rows.find(action):
                flags[:] = [
                    _text(c).lower() not in ("", *MISSING_WORDS) for c in rows.cells(action)
                ]
        return due_stages(recorded)

    def _stages(self, rows: Rows) -> np.ndarray:
        due, probs = self.due(rows), np.empty((rows.size, len(self.actions)))
        for number in np.unique(due):
            rule = Rule(self.architecture["rules"][number], of_stage(self.arrays, number))
            probs[due == number] = rule.outputs(rows.take(np.flatnonzero(due == number)))
        return probs

    def _allowed(self, rows: Rows) -> np.ndarray | None:
        if not self.allowed:
            return None
        schema, trees = self.allowed["schema"], map(tree_from_json, self.allowed["trees"])
        return allowed_by([*trees], rows.features(schema, range(len(schema["features"]))))

    def _table(self, rows: Rows) -> np.ndarray:
        probs = np.vstack([self.arrays["table"], self.arrays["unseen"]])[self._states(rows)]
        return within(probs, self._allowed(rows))

    def _network(self, rows: Rows) -> np.ndarray:
        stated = self.architecture
        if self.features:
            read = range(len(self.features))
            if not all(map(rows.find, self.features[len(read) - stated["optional"] :])):
                read = read[: -stated["optional"]]
            codings = [Coding(**coding) for coding in stated["codings"]]
            inputs = encoded(codings, rows.features(self.schema, read))
        else:
            inputs = self._states(rows)[:, None] == np.arange(len(self.states))
        inputs = (inputs - np.array(stated["scaling"]["centre"])) / stated["scaling"]["spread"]
        layers = [(self.arrays[kernel], self.arrays[bias]) for kernel, bias in stated["layers"]]
        outputs = through_layers(layers, inputs, stated["activation"]["negative_slope"])
        if self.actions.texts:
            return softmax(outputs, self._allowed(rows))
        return squashed(outputs, **stated["actions"])

    def _tree(self, rows: Rows) -> np.ndarray:
        tree = tree_from_json(self.architecture["tree"])
        features = rows.features(self.schema, {question.column for question in tree.questions()})
        return 1.0 * (tree.actions(features)[:, None] == np.arange(len(self.actions)))

    def _states(self, rows: Rows) -> np.ndarray:
        names = self.states.columns
        if len(names) == 1 and not rows.find(names[0]) and rows.find("state"):
            rows.columns[names[0]] = [*rows.cells("state")]
        return rows.codes(self.states, names)


class SavedPolicy(Rule):
    def __init__(self, folder: str | Path) -> None:
        manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        with np.load(Path(folder, "parameters.npz"), allow_pickle=False) as arrays:
            super().__init__(manifest, dict(arrays))
        self.max_share = manifest["max_share"]

    def predict(self, rows: Mapping | Sequence | np.ndarray) -> dict:
        found, single = self._outputs(rows)
        names = [text for (text,) in self.actions.texts] or self.actions.columns
        return dict(zip(names, found[0].tolist() if single else found.T, strict=True))

    def act(
        self, rows: Mapping | Sequence | np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        found, single = self._outputs(rows)
        if self.actions.texts:
            found = chosen(found, self.actions, self.max_share, rng)
        return found[0] if single else found

    def _outputs(self, given: Mapping | Sequence | np.ndarray) -> tuple[np.ndarray, bool]:
        rows = Rows(given, self.features or self.states.columns)
        return self.outputs(rows), rows.single


def _by_name(given: Mapping | Sequence | np.ndarray, names: Sequence[str]) -> Mapping:
    if hasattr(given, "keys"):
        return dict(given)
    if (columns := getattr(given, "columns", None)) is not None:
        return {name: given[name] for name in columns}
    if np.iterable(given) and len(given) and hasattr(given[0], "keys"):
        every = dict.fromkeys(name for row in given for name in row)
        return {name: [row.get(name) for row in given] for name in every or [""]}
    cells = np.array(given, None if hasattr(given, "dtype") else object, ndmin=1)
    if len(names) == 1 == cells.ndim != len(cells):
        cells = cells[:, None]
    if cells.ndim > 2 or cells.shape[-1] > len(names):
        raise ValueError(f"Expected rows of {', '.join(names)}; found the shape {cells.shape}.")
    return dict(zip(names, cells.T, strict=False))


def _unwidened(cells: Sequence) -> Sequence | np.ndarray:
    """A data frame would hand out a float32 with digits that its label lacks."""
    return np.asarray(cells) if str(getattr(cells, "dtype", "")).lower() == "float32" else cells


def _timeless(cell: object) -> object:
    """A duration, in days."""
    if isinstance(cell, timedelta | np.timedelta64):
        return np.timedelta64(cell) / np.timedelta64(1, "D")
    return cell


def _text(cell: object) -> str:
    """A gap, in any library's spelling, is the empty text."""
    try:
        return "" if cell is None or cell != cell else str(cell).strip()
    except TypeError:
        return ""


@functools.cache
def _own_policy() -> SavedPolicy:
    return SavedPolicy(Path(__file__).parent)


def predict(rows: Mapping | Sequence | np.ndarray) -> dict:
    """Each action's probability, or each continuous action: a number for one row, else an array."""
    return _own_policy().predict(rows)


def act(
    rows: Mapping | Sequence | np.ndarray, rng: np.random.Generator | None = None
) -> np.ndarray:
    """The action for one row, or for each of many."""
    return _own_policy().act(rows, rng)


def _each_decision(columns: Mapping) -> tuple[Mapping[str, Sequence[int]], Mapping]:
    """What names each decision, and its columns. A person has one at each stage up to the next."""
    policy, rows = _own_policy(), Rows(columns, ())
    if not policy.schema.get("stages"):
        return {"row": range(rows.size)}, columns
    due, name = policy.due(rows)[:, None], policy.features[0]
    stages, stated = np.arange(due.max() + 1), rows.find(name)
    people, stages = np.nonzero(stages == due if stated else stages <= due)
    keys = {"row": people.tolist(), "stage": (stages + 1).tolist()}
    return keys, rows.take(people).columns | {stated or name: keys["stage"]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the policy for each row of a CSV file.")
    parser.add_argument("table", type=Path, help="UTF-8, with a header and commas")
    try:
        with parser.parse_args().table.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = csv.reader(file)
        # Where there is one column, a blank line is a gap in it.
        lines = [line or [""] for line in lines if line or len(header) == 1]
        keys, columns = _each_decision(dict(zip(header, zip(*lines, strict=True), strict=True)))
        found = predict(columns)
    except (OSError, ValueError, csv.Error) as error:
        parser.error(str(error))
    names, writer = [*map(as_cell, found)], csv.writer(sys.stdout, lineterminator="\n")
    rows = zip(
        zip(*keys.values(), strict=True), np.column_stack([*found.values()]).tolist(), strict=True
    )
    if _own_policy().actions.texts:
        writer.writerow([*keys, "action", "probability"])
        writer.writerows((*n, *pair) for n, row in rows for pair in zip(names, row, strict=True))
    else:
        writer.writerow([*keys, *names])
        writer.writerows((*n, *row) for n, row in rows)


if __name__ == "__main__":
    main()
