"""How a sweep goes on from a checkpoint that was begun before some defaults and steps changed."""

import dataclasses

from jaxoffpac.algorithms.base import Algorithm

LAST_FORMER_FORMAT = 2


def as_begun(algorithm: Algorithm, begun_in: int) -> Algorithm:
    """`algorithm`, with the defaults that it had in that format."""
    former = {
        field.name: field.metadata["formerly"]
        for field in dataclasses.fields(algorithm)
        if "formerly" in field.metadata and getattr(algorithm, field.name) == field.default
    }
    return algorithm.replace(**former) if former and begun_in <= LAST_FORMER_FORMAT else algorithm


def notes(algorithm: Algorithm, begun_in: int) -> list[str]:
    """What a result has to say if its runs began under another method."""
    if begun_in > LAST_FORMER_FORMAT or not (amendment := algorithm.amendment()):
        return []
    return [
        "The checkpoint was begun by an earlier release. Its records from then are unchanged; "
        f"later steps follow the mended method, in which {amendment}."
    ]
