"""Models that read an observation in its own shapes, such as a convolution over an image."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from chex import ArrayTree
from flax import struct
from jax import Array

from jaxoffpac.models.layouts import Layout


@dataclass(frozen=True)
class Structured:
    """A Linen or NNX module that gets one standardised observation in the environment's shapes.

    In a critic of continuous actions, one more hidden layer joins its output with the action.
    """

    module: Any


class Linen(struct.PyTreeNode):
    """A Linen module as a pytree, as the `Split` of an NNX module is."""

    module: nn.Module = struct.field(pytree_node=False)

    def init(self, key: Array, inputs: ArrayTree) -> dict:
        return dict(self.module.init(key, inputs))

    def apply(self, variables: dict, inputs: ArrayTree) -> Any:
        return self.module.apply(variables, inputs)


class Reshaping(struct.PyTreeNode):
    """Gives `reader` the first numbers of a vector as an observation, and `mixer` the rest too."""

    reader: Any
    mixer: Linen
    layout: Layout = struct.field(pytree_node=False)

    def init(self, key: Array, inputs: Array) -> dict:
        reader_key, mixer_key = jax.random.split(key)
        variables = self.reader.init(reader_key, self._observation(inputs))
        own = variables.get("params", {})
        mixing = self.mixer.init(mixer_key, self._joined(variables, inputs)).get("params", {})
        return variables | {"params": {"reader": own, "mixer": mixing}}

    def apply(self, variables: dict, inputs: Array) -> Array:
        own, mixing = ({"params": variables["params"][name]} for name in ("reader", "mixer"))
        return self.mixer.apply(mixing, self._joined(own, inputs))

    def _observation(self, inputs: Array) -> ArrayTree:
        return self.layout.unflattened(inputs[: self.layout.size])

    def _joined(self, variables: dict, inputs: Array) -> Array:
        features = self.reader.apply(variables, self._observation(inputs))
        return jnp.concatenate([jnp.ravel(features), inputs[self.layout.size :]])
