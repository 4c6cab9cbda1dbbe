import pytest


def tiers(cases, exhaustive):
    """`cases` for `parametrize`, of which some are marked as exhaustive."""
    assert set(exhaustive) <= set(cases)
    mark = pytest.mark.exhaustive
    return [pytest.param(case, marks=mark) if case in exhaustive else case for case in cases]
