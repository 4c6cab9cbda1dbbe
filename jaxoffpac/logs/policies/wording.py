"""A tree as rules for people."""

from collections.abc import Iterator, Sequence

from jaxoffpac.logs.data.dates import readable
from jaxoffpac.logs.predict import Leaf, Question, Schema, Split, Tree

INDENT = "    "
VERBS = {"<=": "is at most", ">": "is above", "<": "is below", ">=": "is at least"}
VERBS |= {"in": "is", "known": "has a value"}
DATE_VERBS = {"<=": "is no later than", ">": "is after"}


def in_words(tree: Tree, schema: Schema) -> str:
    if isinstance(tree, Leaf):
        return f"Always {_choice(tree, schema)}."
    return "\n".join(_lines(tree, schema, "If"))


def _lines(split: Split, schema: Schema, opening: str) -> Iterator[str]:
    yield from _branch(f"{opening} {_condition(split.question, schema)}:", split.yes, schema)
    if isinstance(split.no, Leaf):
        yield from _branch("Otherwise:", split.no, schema)
    else:
        yield from _lines(split.no, schema, "Otherwise, if")


def _branch(heading: str, tree: Tree, schema: Schema) -> list[str]:
    if isinstance(tree, Leaf):
        return [f"{heading} {_choice(tree, schema)}"]
    return [heading, *(INDENT + line for line in _lines(tree, schema, "If"))]


def _choice(leaf: Leaf, schema: Schema) -> str:
    return f"choose {_quoted(schema.actions.name(leaf.action))}"


def _condition(question: Question, schema: Schema) -> str:
    name = schema.features[question.column]
    shown = name if name.isprintable() else repr(name)
    if labels := schema.categories_of(name):
        values = [_quoted(labels.name(int(code))) for code in question.values]
    elif form := schema.date_form(name):
        values = [readable(value, form) for value in question.values]
    else:
        values = [numeral(value) for value in question.values]
    verbs = VERBS | (DATE_VERBS if schema.date_form(name) else {})
    return f"{shown} {verbs[question.kind]} {listing(values, 'or')}".rstrip()


def numeral(value: float) -> str:
    """With just the digits that give the same number back."""
    return repr(float(value)).removesuffix(".0")


def _quoted(label: str) -> str:
    """On one line, and never to be taken for the words around it."""
    return repr(label) if label else "empty"


def stage_title(schema: Schema, number: int) -> str:
    return f"Stage {number + 1}, {schema.stages[number].action}"


def listing(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
