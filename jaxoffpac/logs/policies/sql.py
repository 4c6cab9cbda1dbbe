"""A tree as one CASE expression that means the same in DuckDB and SQLite.

A database may hold a column as text, numbers or booleans, whatever the log did. So each question
first reads the cell as the package's readers do.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from jaxoffpac.logs.labels import GAP_WORDS, WHOLE, Labels, narrowed
from jaxoffpac.logs.log import Schema
from jaxoffpac.logs.policies.portable.trees import Leaf, Question, Split, Tree
from jaxoffpac.logs.policies.wording import numeral
from jaxoffpac.spreadsheets import NUMBER

INDENT = "  "
# What becomes of these labels in a column that is typed as boolean.
AS_BOOLEAN = {
    **dict.fromkeys(("true", "yes", "t"), ("true", "True", "TRUE", "1", "1.0")),
    **dict.fromkeys(("false", "no", "f"), ("false", "False", "FALSE", "0", "0.0")),
}


def case_expression(tree: Tree, schema: Schema, headers: Sequence[str]) -> str:
    """It gives the action as `act` does: a whole number if all the labels are, and else text."""
    texts = [text for (text,) in schema.actions.texts]
    whole = all(map(WHOLE.fullmatch, texts))
    actions = [text.removesuffix(".0") if whole else _literal(text) for text in texts]

    def expression(tree: Tree, indent: str) -> str:
        match tree:
            case Leaf():
                return actions[tree.action]
            case Split():
                inner, question = indent + INDENT, tree.question
                labels = schema.categories_of(schema.features[question.column])
                condition = _condition(question, headers[question.column], labels, inner + INDENT)
                yes, no = (expression(each, inner) for each in (tree.yes, tree.no))
                lines = "CASE", f"WHEN {condition}", f"THEN {yes}", f"ELSE {no}"
                return f"\n{inner}".join(lines) + f"\n{indent}END"

    found = expression(tree, "")
    return found if any(tree.questions()) else f"CASE WHEN 1 = 1 THEN {found} END"


def _condition(question: Question, header: str, labels: Labels | None, indent: str) -> str:
    column = '"' + header.replace('"', '""') + '"'
    text = f"TRIM(CAST({column} AS TEXT))"
    if labels is not None:
        spellings = (each for code in question.values for each in _spellings(labels, int(code)))
        return f"COALESCE({text}, '') IN {_listed(spellings)}"
    number = f"\n{indent}".join(
        [
            f"CASE WHEN LOWER({text}) IN {_listed([*GAP_WORDS, '-nan'])} THEN NULL",
            f"WHEN LOWER({text}) IN ('true', 'yes') THEN 1",
            f"WHEN LOWER({text}) IN ('false', 'no') THEN 0",
            f"ELSE CAST({column} AS DOUBLE) END",
        ]
    )
    # Without an exponent, DuckDB would take the digits for a decimal, and round twice.
    values = [
        each if "e" in each or "." not in each else f"{each}e0"
        for each in map(numeral, question.values)
    ]
    forms = {"<=": "<= {}", ">": "> {}", "in": "IN ({})", "known": "IS NOT NULL"}
    return f"{number} {forms[question.kind].format(', '.join(values))}"


def _spellings(labels: Labels, code: int) -> Iterator[str]:
    """A label, and what else a database may hold for it, unless that is another label."""
    (text,) = labels.texts[code]
    others = [narrowed(text), unicodedata.normalize("NFD", text), *AS_BOOLEAN.get(text.lower(), ())]
    if NUMBER.fullmatch(text):
        others += [f"{text}.0"] * text.isdigit() + [repr(float(text)), numeral(float(text))]
    yield text
    yield from (
        each for each, found in zip(others, labels.find(others), strict=True) if found in (code, -1)
    )


def _listed(texts: Iterable[str]) -> str:
    return f"({', '.join(map(_literal, dict.fromkeys(texts)))})"


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
