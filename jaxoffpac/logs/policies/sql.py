"""A tree as one CASE expression that means the same in SQLite, DuckDB and PostgreSQL.

A column of numbers is compared as it stands. Any other may be held as text, numbers or booleans,
so a question about it first reads the cell as the package's readers do.
"""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import numpy as np

from jaxoffpac.logs.data.dates import iso_text
from jaxoffpac.logs.data.log import Storage
from jaxoffpac.logs.policies.wording import numeral
from jaxoffpac.logs.predict import (
    GAP_WORDS,
    MISSING_WORDS,
    MOMENT,
    TIME_OF_DAY,
    WHOLE,
    Labels,
    Leaf,
    Question,
    Schema,
    Tree,
    narrowed,
)
from jaxoffpac.spreadsheets import NUMBER

INDENT = "  "
BLANKS = " \t\xa0"
DAY = re.compile(r"\d{4}-\d\d-\d\d")
ABOVE_ANY_NUMBER = "1e39"
TRUTHS = ("false", "no", "0", "0.0"), ("true", "yes", "1", "1.0")
# What becomes of these labels in a column that is typed as boolean.
AS_BOOLEAN = {
    **dict.fromkeys(("true", "yes", "t"), ("true", "True", "TRUE", "1", "1.0")),
    **dict.fromkeys(("false", "no", "f"), ("false", "False", "FALSE", "0", "0.0")),
}


def case_expression(
    tree: Tree, schema: Schema, headers: Sequence[str], storage: Sequence[Storage]
) -> str:
    """It gives the action as `act` does: a whole number if all the labels are, and else text."""
    texts = [text for (text,) in schema.actions.texts]
    whole = all(map(WHOLE.fullmatch, texts))
    actions = [text.removesuffix(".0") if whole else _literal(text) for text in texts]

    def expression(tree: Tree, indent: str) -> str:
        if isinstance(tree, Leaf):
            return actions[tree.action]
        inner, question = indent + INDENT, tree.question
        name, header = schema.features[question.column], headers[question.column]
        if form := schema.date_form(name):
            condition = _about_dates(question, header, form)
        else:
            stored, labels = storage[question.column], schema.categories_of(name)
            condition = _condition(question, header, stored, labels, inner + INDENT)
        yes, no = (expression(each, inner) for each in (tree.yes, tree.no))
        lines = "CASE", f"WHEN {condition}", f"THEN {yes}", f"ELSE {no}"
        return f"\n{inner}".join(lines) + f"\n{indent}END"

    found = expression(tree, "")
    return found if any(tree.questions()) else f"CASE WHEN 1 = 1 THEN {found} END"


def next_decision(rules: Sequence[str], actions: Sequence[str]) -> str:
    """Of the stages' expressions, that after the last of the earlier `actions` that a row holds."""
    gaps, lines = _listed(["", *MISSING_WORDS]), []
    for action, rule in zip(actions[::-1], rules[:0:-1], strict=True):
        lines += [f"WHEN LOWER({_as_text(action)}) NOT IN {gaps}", f"THEN {rule}"]
    return "\n".join(["CASE", *lines, f"ELSE {rules[0]}", "END"]) if lines else rules[0]


def _condition(
    question: Question, header: str, storage: Storage, labels: Labels | None, indent: str
) -> str:
    """NULL makes it false or NULL, so a gap takes the ELSE branch."""
    column, text = _quoted(header), _as_text(header)
    if labels is not None:
        spellings = (each for code in question.values for each in _spellings(labels, int(code)))
        return f"COALESCE({text}, '') IN {_listed(spellings)}"
    if storage == "boolean":
        answers = question._replace(column=0).answers(np.array([[0.0], [1.0]]))
        words = [word for truth in np.flatnonzero(answers) for word in TRUTHS[truth]]
        return f"LOWER({text}) IN {_listed(words)}" if words else "1 = 0"
    number = f"\n{indent}".join(
        [
            f"CASE WHEN LOWER({text}) IN {_listed([*GAP_WORDS, '-nan'])} THEN NULL",
            f"WHEN LOWER({text}) IN ('true', 'yes') THEN 1",
            f"WHEN LOWER({text}) IN ('false', 'no') THEN 0",
            f"ELSE CAST({column} AS DOUBLE PRECISION) END",
        ]
    )
    # Without an exponent, DuckDB would take the digits for a decimal, and round twice.
    values = [
        each if "e" in each or "." not in each else f"{each}e0"
        for each in map(numeral, question.values)
    ]
    test = _test(question, values)
    if storage == "text":
        return f"{number} {test}"
    # DuckDB and PostgreSQL take NaN to be above every number.
    admits_nan = storage == "real" and question.kind in (">", ">=", "known")
    return f"{column} {test}" + f" AND {column} < {ABOVE_ANY_NUMBER}" * admits_nan


def _about_dates(question: Question, header: str, form: str) -> str:
    """ISO text sorts as its moments do, and every database writes its own types so."""
    text, size = f"REPLACE({_as_text(header)}, 'T', ' ')", len(iso_text(0, form))
    padding = ":00" if form == TIME_OF_DAY else " 00:00:00"
    moment = f"SUBSTR({text} || '{padding}', 1, {size})"
    test = _test(question, [_literal(iso_text(value, form)) for value in question.values])
    return f"SUBSTR({text}, 1, 1) BETWEEN '0' AND '9' AND {moment} {test}"


def _test(question: Question, values: Sequence[str]) -> str:
    forms = {"in": "IN ({})", "known": "IS NOT NULL"}
    return forms.get(question.kind, f"{question.kind} {{}}").format(", ".join(values))


def _quoted(header: str) -> str:
    return '"' + header.replace('"', '""') + '"'


def _as_text(header: str) -> str:
    return f"TRIM(CAST({_quoted(header)} AS TEXT), '{BLANKS}')"


def _spellings(labels: Labels, code: int) -> Iterator[str]:
    """A label, and what else a database may hold for it, unless that is another label."""
    (text,) = labels.texts[code]
    column = [each for (each,) in labels.texts if each.lower() not in GAP_WORDS]
    alike = [narrowed(text), unicodedata.normalize("NFD", text), *_as_moments(text)]
    alike += [
        *[f"{text}.0"] * text.isdigit(),
        text.removesuffix(".0"),
        *AS_BOOLEAN.get(text.lower(), ()),
    ]
    # Only a column in which all the labels are of one type can have been given that type.
    typed = _as_iso(text, column)
    if all(each.lower() in AS_BOOLEAN for each in column):
        typed += AS_BOOLEAN.get(text.lower(), ())
    if NUMBER.fullmatch(text) and all(map(NUMBER.fullmatch, column)):
        typed += [repr(float(text)), numeral(float(text))]
    yield text
    yield from (each for each in alike if labels.find([each])[0] == code)
    yield from (each for each in typed if labels.find([each])[0] in (code, -1))


def _as_moments(text: str) -> list[str]:
    """An ISO date or time, as programs and databases write it."""
    if not (moment := MOMENT.fullmatch(f"{text} 00:00" if DAY.fullmatch(text) else text)):
        return []
    day, clock, seconds, zone = moment.groups("")
    zones = ["+00", "+00:00", "Z"] if zone in ("Z", "+00") else [zone, zone and f"{zone}:00"]
    starts = [f"{day} ", f"{day}T"] if day else [""]
    return [day, *(f"{start}{clock}{seconds or ':00'}{end}" for start in starts for end in zones)]


def _as_iso(text: str, column: Sequence[str]) -> list[str]:
    """A date such as 02/15/2024 as a typed column has it, if `column` tells day from month."""
    from jaxoffpac.logs.reading.dates import DAYS  # It loads pandas.

    found = set()
    for form in DAYS:
        with contextlib.suppress(ValueError):
            days = [datetime.strptime(each, form).date() for each in (text, *column)]
            found.add(str(days[0]))
    return [*found] if len(found) == 1 else []


def _listed(texts: Iterable[str]) -> str:
    return f"({', '.join(map(_literal, dict.fromkeys(texts)))})"


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
