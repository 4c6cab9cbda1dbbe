"""From settings and an environment to the parts that a step uses."""

import functools

import numpy as np
import optax
from jax import Array

from jaxoffpac.algorithms.dr_offpac import assembly
from jaxoffpac.algorithms.dr_offpac.online.critics import NETWORK, online_critics
from jaxoffpac.algorithms.dr_offpac.online.replay import Replay
from jaxoffpac.algorithms.dr_offpac.parts import Source
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.dr_offpac.streams import ContinuousStream, ObservedStream
from jaxoffpac.algorithms.dr_offpac.summary import Summary
from jaxoffpac.models.heads import Gaussian
from jaxoffpac.models.networks import MLP, Scaling
from jaxoffpac.models.observed_policy import ObservedPolicy
from jaxoffpac.problems.environments import Environment, World, explore
from jaxoffpac.problems.experience import Experience

BATCH_SIZE, BUFFER_SIZE = 32, 50_000


class FreshPolicy(ObservedPolicy):
    """Each seed draws its own hidden layers. The first policy is the same for all."""

    def init(self, key: Array) -> optax.Params:
        return self.model.init(key)


def replay_source(settings: Settings, environment: Environment) -> Source:
    environment = environment.identified()
    environment.check_discount(environment.gamma)
    walk, optimiser = _random_walk(environment), assembly.NETWORK_OPTIMISER
    seen, head = walk.observations[walk.states], assembly.policy_head(settings, walk)
    # Forward mode keeps two critics for each of the policy's parameters.
    default = MLP(()) if settings.mode == "forward" else NETWORK
    architecture = default if settings.policy is None else settings.policy
    policy = FreshPolicy.build(architecture, head, Scaling.of(seen))
    optimiser.rehearse(policy.init, settings)

    inputs, actions = policy.scaling(seen), head.standardised(walk.actions)
    match head:
        case Gaussian():
            kind, critics = ContinuousStream, online_critics(settings, np.c_[inputs, actions], None)
        case _:
            kind, critics = ObservedStream, online_critics(settings, inputs, head.outputs)

    batch_size, buffer_size = settings.batch_size or BATCH_SIZE, settings.buffer_size or BUFFER_SIZE
    rarest = np.full((1, 1), 1 / buffer_size)
    summary = Summary.build(walk, rarest, rarest)
    table_size = assembly.HIDDEN_COLUMNS * 3 * batch_size
    world = World(environment, policy.scaling)
    stream = Replay(world, head, summary.returns, kind, batch_size, table_size, buffer_size)
    parts = assembly.chosen_parts(settings, optimiser)
    return Source(stream, summary, environment.gamma, policy, critics, **parts)


def _random_walk(environment: Environment) -> Experience:
    """It sets the scales of observations and rewards, and is not learned from."""
    seen, actions, moves = explore(environment)
    walk = functools.partial(Experience.from_arrays, starts=seen[:1], gamma=environment.gamma)
    rest = moves.reward, seen, moves.terminated
    match environment.actions:
        case tuple() as bounds:
            return walk(seen, actions.clip(*bounds), *rest, bounds=bounds)
        case count:
            return walk(seen, actions, *rest, num_actions=count)
