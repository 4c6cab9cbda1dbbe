"""What the baselines' `prepare` makes of an environment."""

from typing import Any, Self

from flax import struct

from jaxoffpac.algorithms.online.acting import scaled_world
from jaxoffpac.algorithms.online.returns import Returns
from jaxoffpac.errors import InputError
from jaxoffpac.models.layouts import Layout
from jaxoffpac.models.networks import MLP, Architecture
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.environments.world import World

NETWORK = MLP((64, 64))


class Source(struct.PyTreeNode):
    world: World
    policy: ObservedPolicy
    gamma: float
    returns: Returns
    """What random actions earn."""
    layout: Layout = struct.field(pytree_node=False)
    critic: Any = None

    @classmethod
    def build(cls, algorithm: object, problem: object, policy: Architecture | None) -> Self:
        if not isinstance(problem, Environment):
            name = type(algorithm).__name__
            raise InputError(f"{name} needs an Environment, not {type(problem).__name__}.")
        problem.check_discount(problem.gamma)
        world, scaling, walk = scaled_world(problem, "arrays")
        built = ObservedPolicy.build(or_default(policy), problem.head, scaling, walk.layout)
        return cls(world, built, problem.gamma, Returns.build(walk), walk.layout)


def or_default(architecture: Architecture | None) -> Architecture:
    return NETWORK if architecture is None else architecture
