"""What tables, linear features and networks have in common."""

from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

Params = TypeVar("Params")
Inputs = TypeVar("Inputs", contravariant=True)


class Model(Protocol[Params, Inputs]):
    """A function with parameters. Its inputs are a batch's `rows`, or one encoded state."""

    def init(self, key: Array, /) -> Params:
        """Parameters under which every output is 0."""
        ...

    def apply(self, params: Params, inputs: Inputs, /) -> Array: ...

    def ascend(self, params: Params, inputs: Inputs, direction: Array, /) -> Params:
        """`params` plus the gradient of the inner product of `direction` and `apply`."""
        ...


class StateModel(Model[Params, Array], Protocol[Params]):
    """From one state to a short vector: a policy's logits, or the state's value."""

    def encode(self, state: Array, /) -> Array:
        """The inputs that stand for `state`, which a run can work out once and keep."""
        ...


class FiniteModel(StateModel[Params], Protocol[Params]):
    def tabulate(self, params: Params, /) -> Array:
        """(S, outputs), for all of a finite problem's states."""
        ...


def add_gradient(total: Any, model: Model, params: Any, inputs: Any, direction: Array) -> Any:
    """`total` plus the gradient of the inner product of `direction` and the model's outputs."""
    gradient = jax.grad(lambda params: jnp.sum(direction * model.apply(params, inputs)))(params)
    return optax.tree.add(total, gradient)
