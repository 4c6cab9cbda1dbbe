"""Checks on users' arrays, with messages that name the array and the entry."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from jaxoffpac.errors import InputError

SUM_TOLERANCE = 1e-4


def is_count(value: object, most: float = math.inf) -> bool:
    """Whether `value` is a whole number from 1 to `most`."""
    return isinstance(value, Integral) and 1 <= int(value) <= most


def is_many(value: object) -> TypeGuard[Iterable]:
    """Whether `value` is a collection, where one value may stand for a list of one. Text is not."""
    return np.iterable(value) and not isinstance(value, str | bytes)


def first_index(found: np.ndarray | np.bool_) -> str:
    """The first true entry of `found`, written as an index: `[3, 1]`."""
    return str([int(index) for index in np.argwhere(found)[0]]) if found.ndim else ""


def numbers(name: str, values: object, *shapes: tuple[int | str, ...]) -> np.ndarray:
    """`values` as finite floats of one of `shapes`, in which a word stands for any length."""
    array = reals(name, values)
    if shapes:
        shaped(name, array.shape, *shapes)
    if array.size == 0:
        raise InputError(f"{name} is empty.")
    if not (finite := fits_float32(array)).all():
        raise InputError(f"{name}{first_index(~finite)} is not a finite number.")
    return array


def reals(name: str, values: object) -> np.ndarray:
    try:
        return np.asarray(values).astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers.") from error


def shaped(name: str, shape: tuple[int, ...], *shapes: tuple[int | str, ...]) -> None:
    if not any(_fits(shape, each) for each in shapes):
        expected = " or ".join(str(each).replace("'", "") for each in shapes)
        raise InputError(f"{name} has shape {shape}; expected {expected}.")


def fits_float32(array: np.ndarray) -> np.ndarray:
    return np.abs(array) <= np.finfo(np.float32).max


def indices(name: str, values: ArrayLike, length: int | str, limit: int | None) -> np.ndarray:
    """`values`, of shape (N,) or (N, 1), as whole numbers from 0 to `limit` - 1."""
    array = numbers(name, values, (length,), (length, 1)).ravel()
    limit = limit or np.iinfo(np.int32).max
    if (wrong := (array != np.floor(array)) | (array < 0) | (array >= limit)).any():
        raise InputError(
            f"{name}{first_index(wrong)} is {array[wrong][0]:g}; "
            f"expected a whole number from 0 to {limit - 1}."
        )
    return array.astype(np.int32)


def weights(name: str, values: ArrayLike, shape: tuple[int | str, ...]) -> np.ndarray:
    """Non-negative `values`, scaled to sum to 1."""
    array = non_negative(name, numbers(name, values, shape))
    if array.sum() == 0:
        raise InputError(f"{name} is zero everywhere.")
    return array / array.sum()


def distributions(name: str, array: np.ndarray, hint: str = "") -> np.ndarray:
    """`array`, whose last axis must hold probabilities, with its rounding errors removed."""
    totals = non_negative(name, array).sum(-1)
    if (wrong := np.abs(totals - 1) > SUM_TOLERANCE).any():
        row = first_index(wrong) if array.ndim > 1 else ""
        raise InputError(f"{name}{row} sums to {totals[wrong][0]:.6g}, not 1.{hint}")
    return array / totals[..., None]


def non_negative(name: str, array: np.ndarray) -> np.ndarray:
    if (array < 0).any():
        raise InputError(f"{name}{first_index(array < 0)} is negative.")
    return array


def some_action(allowed: np.ndarray) -> None:
    if (stuck := ~allowed.any(1)).any():
        raise InputError(f"allowed{first_index(stuck)} permits no action.")


def discount(gamma: float) -> float:
    value = float(numbers("gamma", [gamma], (1,))[0])
    if not 0 <= value <= 1:
        raise InputError(f"gamma is {value:g}; it must be from 0 to 1.")
    return value


def _fits(shape: tuple[int, ...], expected: tuple[int | str, ...]) -> bool:
    return len(shape) == len(expected) and all(
        isinstance(want, str) or have == want for have, want in zip(shape, expected, strict=True)
    )
