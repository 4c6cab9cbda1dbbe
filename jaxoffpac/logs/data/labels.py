"""The words and numbers by which a log names its states and actions."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from jaxoffpac.checks import is_many
from jaxoffpac.spreadsheets import NUMBER, as_cell

Label = tuple[str, ...]

WHOLE = re.compile(r"-?(0|[1-9]\d*)(\.0)?")
COMBINATION = re.compile(r"\(-?\d+(, -?\d+)+\)")
SCIENTIFIC = re.compile(r"-?\d\.\d{6,}e[+-]\d\d")
MOMENT = re.compile(
    r"(?:(\d{4}-\d\d-\d\d)[ T])?(\d\d:\d\d)(:\d\d)?(?:\.0+)?(?:(Z|[+-]\d\d)(?::?00)?)?"
)
MISSING_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null")
GAP_WORDS = ("", *MISSING_WORDS, "n.a.", "nat", "none", "missing", "\\n", "-", "--", ".", "?")
"""What may stand for a missing number. Some of them are ordinary labels."""
NARROW = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},
    **dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000], ord(" ")),
}


@dataclasses.dataclass(frozen=True)
class Labels:
    """Distinct labels, each with one text per column. A label's place is its code."""

    columns: tuple[str, ...]
    texts: tuple[Label, ...]

    @classmethod
    def of(cls, columns: Sequence[str], texts: Iterable[Label]) -> Self:
        """The distinct ones among `texts` in their plainest spelling, numbers sorted by value."""
        spellings: dict[Label, Label] = {}
        for label in texts:
            label = tuple(map(_shortened, label))
            if (key := _key(label)) not in spellings or key == label:
                spellings[key] = label
        return cls(tuple(columns), tuple(sorted(spellings.values(), key=_rank)))

    @classmethod
    def from_json(cls, saved: Mapping[str, Sequence]) -> Self:
        return cls(tuple(saved["columns"]), tuple(map(tuple, saved["texts"])))

    def __len__(self) -> int:
        return len(self.texts)

    def find(self, labels: Iterable[Hashable | Sequence | np.ndarray]) -> np.ndarray:
        """The code of each label, or -1. A label is one value, or a sequence of one per column."""
        rows = (row if is_many(row) else (row,) for row in labels)
        return np.array([self._code(tuple(map(str, row))) for row in rows], np.int32)

    def similar(self, label: Label) -> Label | None:
        """One that differs from `label` at most in case, spacing or a final full stop."""
        return next(iter(self._by_likeness.get(_likeness(label), ())), None)

    def lookalikes(self) -> list[list[Label]]:
        """The groups of labels that are `similar` to one another."""
        return [group for group in self._by_likeness.values() if len(group) > 1]

    def name(self, code: int) -> str:
        """A label for people to read."""
        if len(self.columns) == 1:
            return self.texts[code][0]
        return ", ".join(map("=".join, zip(self.columns, self.texts[code], strict=True)))

    def combinations(self) -> np.ndarray | None:
        """(labels, k), if each is several whole numbers that were `combined`."""
        if not all(COMBINATION.fullmatch(label[0]) for label in self.texts):
            return None
        parts = [[*map(int, label[0][1:-1].split(","))] for label in self.texts]
        return np.array(parts) if len({*map(len, parts)}) == 1 else None

    def as_actions(self) -> np.ndarray:
        """As an environment takes them: whole numbers, or rows of those, if all are; else text."""
        texts = [text for (text,) in self.texts]
        if all(map(WHOLE.fullmatch, texts)):
            return np.array([int(text.removesuffix(".0")) for text in texts])
        return np.array(texts) if (rows := self.combinations()) is None else rows

    def _code(self, label: Label) -> int:
        label = (combined(label),) if len(self.columns) == 1 < len(label) else label
        return self._codes[label] if label in self._codes else self._codes.get(_key(label), -1)

    @functools.cached_property
    def _codes(self) -> dict[Label, int]:
        exact = {label: code for code, label in enumerate(self.texts)}
        return {_key(label): code for label, code in exact.items()} | exact

    @functools.cached_property
    def _by_likeness(self) -> dict[Label, list[Label]]:
        groups = collections.defaultdict(list)
        for label in self.texts:
            groups[_likeness(label)].append(label)
        return dict(groups)


def from_cell(text: str) -> str:
    """The inverse of `as_cell`."""
    return text[1:] if text and as_cell(text[1:]) == text else text


def combined(choices: Iterable[str]) -> str:
    """The label of several choices that are made at once: (2, 0)."""
    return f"({', '.join(map(_plain, choices))})"


def narrowed(text: str) -> str:
    """`text` with composed accents, ordinary spaces and no full-width letters."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(NARROW)


def folded(name: str) -> str:
    """A column's name without what varies between those who write it."""
    return re.sub(r"[\s_./\[\]-]", "", narrowed(str(name))).casefold()


def _plain(text: str) -> str:
    """One spelling for what programs write in several: 3 and 3.0, True and true, ISO dates."""
    text = _shortened(narrowed(text).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    if moment := MOMENT.fullmatch(text):
        day, clock, seconds, zone = moment.groups("")
        clock += (seconds or ":00") + zone.replace("Z", "+00")
        return day if day and clock == "00:00:00" else f"{day} {clock}".lstrip()
    return from_cell(re.sub(r"^(-?\d+)\.0+$", r"\1", text))


def _key(label: Label) -> Label:
    return tuple(map(_plain, label))


def _shortened(text: str) -> str:
    """NumPy's text files have 3.000000000000000000e+00 for 3."""
    return repr(float(text)).removesuffix(".0") if SCIENTIFIC.fullmatch(text) else text


def _likeness(label: Label) -> Label:
    return tuple(
        " ".join(text.casefold().split()).removesuffix(".") or text for text in _key(label)
    )


def _rank(label: Label) -> list[tuple[float, str]]:
    return [(float(text) if NUMBER.fullmatch(text) else np.inf, text) for text in label]
