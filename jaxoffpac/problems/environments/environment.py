"""An environment as two pure functions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from jaxoffpac import checks
from jaxoffpac.errors import InputError
from jaxoffpac.models.heads import Head
from jaxoffpac.problems.environments import from_brax, from_gymnax, from_jumanji
from jaxoffpac.problems.environments.actions import (
    Choices,
    checked,
    head_for,
    joint_mask,
    random_action,
)
from jaxoffpac.problems.environments.programs import Identified, program_of


class Environment(struct.PyTreeNode):
    """An environment as two pure functions. Its state and observation are pytrees of arrays."""

    reset: Callable[[Array], tuple[Any, Any]] = struct.field(pytree_node=False)
    """key -> (state, observation)."""
    step: Callable[..., tuple] = struct.field(pytree_node=False)
    """(key, state, action) -> (state, observation, reward, terminated, truncated). The observation
    is the one before any reset; restarting is the library's job."""
    actions: int | Choices | tuple[ArrayLike, ArrayLike] = struct.field(pytree_node=False)
    """How many there are, `Choices`, or the (low, high) bounds of a vector of continuous ones."""
    termination_penalty: float = 0.0
    gamma: float = struct.field(pytree_node=False, default=0.99)
    """The discount, for algorithms that maximise a return."""
    allowed: Callable[[Any], ArrayTree] | None = struct.field(pytree_node=False, default=None)
    """state -> a mask of the discrete actions. For `Choices` it has their shape, or is a tuple
    with a mask for each."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "gamma", checks.discount(self.gamma))
        object.__setattr__(self, "actions", checked(self.actions))
        if not (self.allowed is None or callable(self.allowed)):
            raise InputError("allowed must be a function from the state to a mask of the actions.")

    @classmethod
    def from_gymnax(cls, environment: Any, params: Any = None, *, gamma: float = 0.99) -> Self:
        """Adapt a gymnax environment, wrapped or not, or its id. Its time limit truncates."""
        return cls(*from_gymnax.adapt(environment, params), gamma=gamma)

    @classmethod
    def from_brax(
        cls,
        environment: Any,
        *,
        episode_length: int | None = None,
        gamma: float = 0.99,
        **options: Any,
    ) -> Self:
        """Adapt a brax environment, or its name with `options` such as `backend`.

        Episodes are truncated after `episode_length` steps: by default its own limit, or 1,000.
        """
        return cls(*from_brax.adapt(environment, episode_length, options), gamma=gamma)

    @classmethod
    def from_jumanji(cls, environment: Any, *, gamma: float = 0.99, **options: Any) -> Self:
        """Adapt a Jumanji environment, or its id with `options`. Its `action_mask` is obeyed."""
        reset, step, actions, allowed = from_jumanji.adapt(environment, options)
        return cls(reset, step, actions, gamma=gamma, allowed=allowed)

    def with_termination_penalty(self, penalty: float) -> Self:
        """A copy that subtracts `penalty` from the reward of every terminating step."""
        return self.replace(termination_penalty=checks.numbers("termination_penalty", penalty))

    @property
    def head(self) -> Head:
        return head_for(checked(self.actions))

    def mask(self, state: ArrayTree) -> Array | None:
        """Which of the head's outputs are allowed, unless all always are."""
        return self.allowed and joint_mask(self.head, self.allowed(state))

    def random_action(self, key: Array, state: ArrayTree) -> Array:
        """An allowed action, as the head numbers it."""
        return random_action(self.head, key, self.mask(state))

    def identified(self) -> Self:
        """A copy that equals any other that computes the same, so that `jit` compiles one."""
        functions = {"reset": self.reset, "step": self.step, "allowed": self.allowed}
        functions = {name: each for name, each in functions.items() if each}
        programs = {getattr(each, "program", None) for each in functions.values()}
        if len(programs) == 1 and isinstance(self.step, Identified):
            return self

        def transition(key: Array) -> object:
            state, observation = _returned("reset", self.reset(key), "state, observation")
            action = self.head.decoded(self.random_action(key, state))
            stepped = self.step(jax.random.fold_in(key, 1), state, action)
            expected = "state, observation, reward, terminated, truncated"
            return state, observation, _returned("step", stepped, expected)

        program, (*first, later) = program_of(transition, jax.random.key(0))
        _check_alike(first, later[:2])
        types = jax.tree.map(_common_type, first, list(later[:2]))

        def reset(key: Array) -> tuple:
            """A 0 that `step` turns into a float is a float from the start."""
            return tuple(jax.tree.map(jnp.asarray, list(self.reset(key)), types))

        functions["reset"] = reset
        return self.replace(**{name: Identified(program, each) for name, each in functions.items()})

    def check_discount(self, gamma: float) -> None:
        """Refuse a discount under which the return has no end in sight."""
        from jaxoffpac.problems.environments.walk import random_walk  # It imports this module.

        if checks.discount(gamma) == 1 and not (ends := random_walk(self).terminated).any():
            raise InputError(
                f"gamma is 1, but no episode terminated in {len(ends):,} random steps, and a "
                "time limit does not end the return. Use a gamma below 1."
            )


def _common_type(first: Any, later: Any) -> Any:
    return first.dtype if first.dtype == later.dtype else jnp.result_type(first.dtype, later.dtype)


def _check_alike(first: Sequence, later: Sequence) -> None:
    for name, *pair in zip(("state", "observation"), first, later, strict=True):
        # An observation is flattened, so only its sizes have to agree.
        size = operator.attrgetter("shape" if name == "state" else "size")
        if len({(jax.tree.structure(x), *map(size, jax.tree.leaves(x))) for x in pair}) > 1:
            before, after = (jax.tree.map(operator.attrgetter("shape"), x) for x in pair)
            raise InputError(
                f"The environment's {name} has the shapes {before!s:.200} after reset, and "
                f"{after!s:.200} after step. They must be the same."
            )


def _returned(function: str, values: object, expected: str) -> tuple:
    count = len(values) if isinstance(values, tuple | list) else 1
    if not isinstance(values, tuple | list) or count != len(expected.split(",")):
        raise InputError(
            f"An environment's {function} must return ({expected}), and this one returns "
            f"{count} values."
        )
    return tuple(values)
