"""How a TD error moves the two models: by the paper's step sizes, or by those within a bound."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.online.returns import Returns
from jaxoffpac.models.base import StateModel

if TYPE_CHECKING:
    from jaxoffpac.algorithms.two_timescale.algorithm import State, Transition
    from jaxoffpac.algorithms.two_timescale.source import Source

# The running statistics of the rewards forget over this many steps.
MEMORY = 100_000
# A differential value is scaled as a return under this discount would be.
NOMINAL_GAMMA = 0.99
# The weight of the entropy in the actor's objective, in units of the TD error's size.
ENTROPY = 0.01


class Rule(Protocol):
    def init(self) -> Returns | None:
        """The state's `returns`."""
        ...

    def units(self, state: "State", source: "Source") -> tuple[Array, Array] | None:
        """The level and the spread that turn the critic's output into a value, unless it is one."""
        ...

    def score(self, score: Array, outputs: Array, delta: Array, source: "Source") -> Array:
        """The direction in which a positive TD error moves the policy's outputs."""
        ...

    def size(self, step: Array, delta: Array, direction: optax.Params, bound: float) -> Array:
        """The step size along `direction`, for a scheduled `step` and a TD error in `units`."""
        ...

    def observe(self, state: "State", seen: "Transition", time: Array) -> Returns | None: ...


class Paper(struct.PyTreeNode):
    def init(self) -> None:
        return None

    def units(self, state: "State", source: "Source") -> None:
        return None

    def score(self, score: Array, outputs: Array, delta: Array, source: "Source") -> Array:
        return score

    def size(self, step: Array, delta: Array, direction: optax.Params, bound: float) -> Array:
        return step

    def observe(self, state: "State", seen: "Transition", time: Array) -> None:
        return None


class Bounded(struct.PyTreeNode):
    """The changes of Elsayed, Vasan and Mahmood (2024), which let networks learn from one sample.

    The step is min(alpha, 1 / (kappa max(|delta|, 1) |z|_1)) for the trace z, TD errors are in
    spreads of the return, and a small entropy term keeps the policy from saturating.
    """

    returns: Returns
    """What random actions earn."""

    def init(self) -> Returns:
        return self.returns.finite()

    def units(self, state: "State", source: "Source") -> tuple[Array, Array]:
        assert state.returns is not None
        if source.objective.discounted:
            return state.returns.moments(source.gamma)
        return jnp.zeros(()), state.returns.merged().moments(NOMINAL_GAMMA)[1]

    def score(self, score: Array, outputs: Array, delta: Array, source: "Source") -> Array:
        return score + ENTROPY * jnp.sign(delta) * jax.grad(source.head.entropy)(outputs)

    def size(self, step: Array, delta: Array, direction: optax.Params, bound: float) -> Array:
        length = sum(jnp.abs(leaf).sum() for leaf in jax.tree.leaves(direction))
        return step / jnp.maximum(1, step * bound * jnp.maximum(jnp.abs(delta), 1) * length)

    def observe(self, state: "State", seen: "Transition", time: Array) -> Returns:
        assert state.returns is not None
        steps = jnp.minimum(time, MEMORY)
        return state.returns.updated(seen.reward[None], seen.move.terminated[None], steps)


class Traces(NamedTuple):
    """Eligibility traces, already decayed for the next step."""

    actor: optax.Params
    critic: optax.Params


def traced(model: StateModel, params: Any, trace: Any, inputs: Array, direction: Array) -> Any:
    """`trace` plus the gradient of the inner product of `direction` and the model's outputs."""
    (gradient,) = jax.vjp(lambda params: model.apply(params, inputs), params)[1](direction)
    return optax.tree.add(trace, gradient)
