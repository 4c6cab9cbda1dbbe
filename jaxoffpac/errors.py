"""Errors that the user can mend."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, argument or setting is unusable; the message names it and says what to do."""


def missing_extra(extra: str) -> InputError:
    """The error for an optional dependency that is not installed."""
    return InputError(
        f"This needs the '{extra}' extra. In a clone of jaxoffpac, run: pip install '.[{extra}]'"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra) from error
