"""What the loop asks of an algorithm."""

import dataclasses
import math
import typing
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.core import Tracer

from jaxoffpac import checks
from jaxoffpac.backend.fusion import stored
from jaxoffpac.backend.noise import Noise
from jaxoffpac.errors import InputError

SMALL_ARRAY = 2**15


class WeightedSum(NamedTuple):
    """An entry of a step's info whose curve is its summed `total` over its summed `weight`."""

    total: Array
    weight: Array


Info = dict[str, Any]
"""Named numbers, as arrays."""
T = TypeVar("T")
Source = TypeVar("Source")
State = TypeVar("State")


def number(default: T, low: float = 0, high: float = math.inf) -> T:
    """A setting from `low` to `high`. As a pytree leaf, a grid can vary it within one program."""
    return struct.field(default=default, metadata={"range": (low, high)})


def step_or_schedule(default: T) -> T:
    """A `number` that may also be a function of the number of steps so far."""
    return struct.field(default=default, metadata={"range": (0, math.inf), "schedule": True})


def count(default: T, high: int) -> T:
    """A setting that is a whole number from 1 to `high`, and fixes an array's shape."""
    return struct.field(pytree_node=False, default=default, metadata={"count": high})


def static(default: T) -> T:
    """A setting that changes the compiled program."""
    return struct.field(pytree_node=False, default=default)


# Generic comes first, since the `__init_subclass__` of older Flax does not call the next one.
class Algorithm(Generic[Source, State], struct.PyTreeNode):
    """An algorithm's settings as fields, and its behaviour as pure functions.

    A subclass writes `prepare`, `init`, `noise_size` and `step`. Its source needs a `policy`
    with `probs(params)`, and a `gamma` if it discounts; its state needs the policy's `params`.
    """

    average_reward: ClassVar[bool] = False
    """Whether the objective is the reward per step rather than the return."""
    default_steps: ClassVar[int] = 10_000

    def __post_init__(self) -> None:
        # A function cannot be a pytree's leaf, but it can be a node.
        for field in dataclasses.fields(self):
            value = getattr(self, field.name) if "schedule" in field.metadata else None
            if callable(value) and jax.tree_util.all_leaves([value]):
                object.__setattr__(self, field.name, jax.tree_util.Partial(value))

    def prepare(self, problem: Any) -> Source:
        """The source: a pytree of all the data that `step` reads. Runs once, on the host."""
        raise NotImplementedError

    def init(self, key: Array, source: Source) -> State:
        """The state before the first step."""
        raise NotImplementedError

    def noise_size(self, source: Source) -> int:
        """How many random words a step uses."""
        raise NotImplementedError

    def step(self, state: State, noise: Noise, source: Source) -> tuple[State, Info]:
        """The next state, and numbers whose means a sweep records."""
        raise NotImplementedError

    def transitions_per_step(self, source: Source) -> int:
        """How many of a sweep's `steps` one call of `step` counts for."""
        return 1

    def output(self, state: Any) -> optax.Params:
        """The parameters of the policy that the run returns if it stops now."""
        return state.params

    def diverged(self, state: State, source: Source) -> Array:
        """Whether the run has blown up."""
        leaves = map(jnp.asarray, jax.tree.leaves(state))
        floats = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
        # Each reduction is a kernel to compile, so the small arrays share one.
        small = [x.ravel() for x in floats if x.size <= SMALL_ARRAY]
        parts = [stored(jnp.concatenate([*small, jnp.zeros(1)]))]
        parts += [x for x in floats if x.size > SMALL_ARRAY]
        return ~jnp.array([jnp.isfinite(part).all() for part in parts]).all()

    def warnings(self, state: State, source: Source) -> Info:
        """Sentences, each with whether it is true of this run. A sweep raises those of its end."""
        return {}

    def state_bytes(self, source: Source) -> int:
        """The size of one run's state, found without compiling."""
        shapes = jax.eval_shape(lambda source: self.init(jax.random.key(0), source), source)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

    def scratch_bytes(self, source: Source) -> int:
        """Roughly the memory that one run's step needs beside its state."""
        return 2 * self.state_bytes(source)

    def memory_advice(self) -> str:
        """What to change if one run does not fit in memory."""
        return "Use fewer features or a smaller problem."

    def check(self) -> None:
        """Refuse a setting that is out of range."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "schedule" in field.metadata and callable(value):
                value = _first_value(field.name, value)
            if (value is None and _is_optional(field)) or is_traced(value):
                continue
            if expected := _expectation_missed(field, value):
                raise InputError(f"{field.name} is {value!r}; expected {expected}.")


def is_traced(value: object) -> bool:
    """Whether `value` is being differentiated or compiled, and so cannot be checked."""
    return isinstance(value, Tracer)


def _is_optional(field: dataclasses.Field) -> bool:
    return field.default is None or type(None) in typing.get_args(field.type)


def _first_value(name: str, schedule: Callable) -> Array:
    try:
        return jax.jit(schedule)(0)
    except TypeError as error:
        raise InputError(
            f"{name} must be a number, or a function of the step written with jax.numpy, such as "
            f"an optax schedule. This one failed with: {error!s:.200}"
        ) from error


def _expectation_missed(field: dataclasses.Field, value: Any) -> str | None:
    if "range" in field.metadata:
        low, high = field.metadata["range"]
        real = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"
        if not (real and low <= value <= min(high, float(np.finfo(np.float32).max))):
            return f"a number from {low:g}" + (f" to {high:g}" if high < math.inf else " upwards")
    elif "count" in field.metadata:
        if not checks.is_count(value, field.metadata["count"]):
            return f"a whole number from 1 to {field.metadata['count']:,}"
    elif typing.get_origin(field.type) is typing.Literal:
        if value not in (choices := typing.get_args(field.type)):
            return f"one of {', '.join(map(repr, choices))}"
    elif field.type is bool and not isinstance(value, bool):
        return "True or False"
    return None
