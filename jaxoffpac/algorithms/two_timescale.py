"""Two time-scale actor-critic for average reward (Wu, Zhang, Xu and Gu, NeurIPS 2020)."""

import warnings
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxoffpac.algorithms.base import Algorithm, Info, number
from jaxoffpac.errors import InputError
from jaxoffpac.maths.solvers import project
from jaxoffpac.parts.mdp import FiniteMDP
from jaxoffpac.parts.noise import Noise
from jaxoffpac.parts.policies import Softmax
from jaxoffpac.parts.sampling import choose, take
from jaxoffpac.parts.simulator import Simulator
from jaxoffpac.parts.state_models import StateModel, state_model

ACTOR_STEP_PER_REWARD_RANGE = 16.0
# Differential values are at most the reward range times the steps needed to mix.
LONGEST_MIXING = 1e4


class Source(struct.PyTreeNode):
    simulator: Simulator
    policy: Softmax
    critic: StateModel
    mean_reward: float
    reward_range: float
    radius: float


class State(NamedTuple):
    params: Any
    """The policy's parameters, theta."""
    critic: Any
    """omega."""
    reward_rate: Array
    """eta."""
    position: Array
    """Where the trajectory stands."""


class TwoTimescale(Algorithm):
    """Online actor-critic along one unbroken trajectory of a `FiniteMDP`.

    It maximises the reward per step: an episodic problem restarts when it terminates.
    """

    average_reward: ClassVar[bool] = True
    default_steps: ClassVar[int] = 1_000_000

    actor_step: float | None = number(None)
    """c_alpha in alpha_t = c_alpha / (1 + t)^sigma. Default: 16 over the range of the rewards."""
    critic_step: float = number(1.0)
    """c_beta in beta_t = c_beta / (1 + t)^nu."""
    rate_step: float = number(1.0)
    """The constant in the average reward's step, gamma_t = rate_step / (1 + t)^nu."""
    sigma: float = number(0.6)
    """The actor's exponent."""
    nu: float = number(0.4)
    """The critics' exponent. The theory needs 0 < nu < sigma < 1."""
    radius: float | None = number(None)
    """R, the critic's projection radius. By default it holds the critic's fixed point."""

    def check(self) -> None:
        super().check()
        if not 0 < self.nu < self.sigma < 1:
            warnings.warn("Some runs lie outside the theory's 0 < nu < sigma < 1.", stacklevel=1)

    def prepare(self, problem: FiniteMDP) -> Source:
        self.check()
        if not isinstance(problem, FiniteMDP):
            raise InputError(
                f"{type(self).__name__} learns online and needs a FiniteMDP, "
                f"not {type(problem).__name__}."
            )
        problem.check_recurrent()
        states, actions = problem.shape
        features = problem.features
        seen_by_policy = features.state if features.policy is None else features.policy
        policy = Softmax.build(
            state_model(seen_by_policy, states, actions),
            np.ones(problem.shape, bool),
            problem.initial_policy,
        )
        reward_range = np.ptp(problem.rewards) or 1.0
        return Source(
            Simulator.build(problem),
            policy,
            state_model(features.state, states, 1),
            mean_reward=problem.probabilities @ problem.rewards / (states * actions),
            reward_range=reward_range,
            radius=LONGEST_MIXING * reward_range * np.sqrt(states),
        )

    def init(self, key: Array, source: Source) -> State:
        policy_key, critic_key, start_key = jax.random.split(key, 3)
        return State(
            source.policy.init(policy_key),
            source.critic.init(critic_key),
            jnp.asarray(source.mean_reward, float),
            source.simulator.start(jax.random.bits(start_key, dtype=jnp.uint32)),
        )

    def noise_size(self, source: Source) -> int:
        return 1 + source.simulator.noise_size

    def step(self, state: State, noise: Noise, source: Source) -> tuple[State, Info]:
        actor, critic = source.policy.model, source.critic
        theta, omega, eta, position = state

        view = actor.encode(position)
        probs = jax.nn.softmax(actor.apply(theta, view) + take(source.policy.offsets, position))
        action = choose(probs, noise.words[0])
        reward, next_position, _ = source.simulator.step(position, action, noise.words[1:])

        here, there = critic.encode(position), critic.encode(next_position)
        delta = reward - eta + critic.apply(omega, there) - critic.apply(omega, here)

        slow, fast = (1 + noise.step) ** -self.sigma, (1 + noise.step) ** -self.nu
        actor_step, radius = self.actor_step, self.radius
        if actor_step is None:
            actor_step = ACTOR_STEP_PER_REWARD_RANGE / source.reward_range
        score = (jnp.arange(len(probs)) == action) - probs
        omega = critic.ascend(omega, here, self.critic_step * fast * delta)
        state = State(
            actor.ascend(theta, view, actor_step * slow * delta * score),
            project(omega, source.radius if radius is None else radius),
            eta + self.rate_step * fast * (reward - eta),
            next_position,
        )
        return state, {"estimate": eta}
