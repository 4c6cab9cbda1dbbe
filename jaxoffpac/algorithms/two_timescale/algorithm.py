"""The two time-scale settings, state and step."""

import warnings
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxoffpac.algorithms.base import Algorithm, Info, is_traced, number, static, step_or_schedule
from jaxoffpac.algorithms.two_timescale.objectives import OBJECTIVES, Values
from jaxoffpac.algorithms.two_timescale.source import Source
from jaxoffpac.backend.fusion import stored, stored_on_accelerators
from jaxoffpac.backend.linalg import project
from jaxoffpac.backend.noise import Noise
from jaxoffpac.backend.sampling import take
from jaxoffpac.errors import InputError
from jaxoffpac.models.networks import Architecture
from jaxoffpac.problems.environments import Environment
from jaxoffpac.problems.mdp import FiniteMDP


class State(NamedTuple):
    params: optax.Params
    """The policy's parameters, theta."""
    critic: optax.Params
    """omega."""
    reward_rate: Array
    """eta."""
    position: Any
    """Where the trajectory stands."""
    features: Array
    """The critic's encoding of that, phi(s)."""
    weight: Array | None = None
    """What the actor's next step counts for, in the start-state form."""


class Transition(NamedTuple):
    """One step along the trajectory. Its states are encoded, ready for a model's `apply`."""

    here: Array
    action: Array
    reward: Array
    there: Array
    ended: Array
    delta: Array
    """The TD error."""
    excess: Array
    """The average reward's error."""
    view: Array
    """s, as the policy encodes it."""
    score: Array
    """The gradient of log pi(a | s) in the policy's outputs, times the state's `weight`."""
    position: Any
    following: Array
    """Where the next step starts: `there`, unless a time limit has cut the episode off."""
    weight: Array | None = None
    """That of the next step."""


class TwoTimescale(Algorithm):
    """Online actor-critic along one unbroken trajectory of a `FiniteMDP` or an `Environment`.

    An episodic problem restarts when it ends.
    """

    default_steps: ClassVar[int] = 1_000_000

    actor_step: float | None = step_or_schedule(None)
    """c_alpha in alpha_t = c_alpha / (1 + t)^sigma. Default, over the range of the rewards:
    16 on a finite problem; 128 for an `Environment`'s discrete actions and 4 for continuous ones;
    8 for a network. From Python, also an optax schedule, which makes c_alpha a function of t."""
    critic_step: float | None = number(None)
    """c_beta in beta_t = c_beta / (1 + t)^nu. Default: 1, or 0.01 for a network."""
    rate_step: float = number(1.0)
    """The constant in the average reward's step, gamma_t = rate_step / (1 + t)^nu."""
    sigma: float = number(0.6)
    """The actor's exponent."""
    nu: float = number(0.4)
    """The critics' exponent. The theory needs 0 < nu < sigma < 1."""
    actor_delay: float | None = number(None)
    """Added to t in alpha_t, to skip its largest values. Default: 0 as in the paper, but 10,000 on
    an `Environment`, where the first steps would saturate the policy."""
    radius: float | None = number(None)
    """R, the critic's projection radius. The default holds the critic's fixed point."""
    policy: Architecture | None = static(None)
    """A Flax module, `RandomFourier` or `TileCoding`. Default on an `Environment`: tiles for up
    to four inputs, else Fourier features."""
    critic: Architecture | None = static(None)
    """The same for the critic."""
    objective: Literal["average-reward", "start-state"] = static("average-reward")
    """What is maximised: the reward per step, or an episode's return under the problem's gamma."""

    @property
    def average_reward(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.objective == "average-reward"

    def check(self) -> None:
        super().check()
        if not (is_traced(self.nu) or is_traced(self.sigma) or 0 < self.nu < self.sigma < 1):
            warnings.warn("Some runs lie outside the theory's 0 < nu < sigma < 1.", stacklevel=1)

    def prepare(self, problem: FiniteMDP | Environment) -> Source:
        self.check()
        fitted = OBJECTIVES[self.objective].fitted
        match problem:
            case FiniteMDP():
                return fitted(Source.of_mdp(problem, self.policy, self.critic), problem)
            case Environment():
                return fitted(Source.of_environment(problem, self.policy, self.critic), problem)
        raise InputError(
            f"{type(self).__name__} learns online and needs a FiniteMDP or an Environment, "
            f"not {type(problem).__name__}."
        )

    def init(self, key: Array, source: Source) -> State:
        policy_key, critic_key, start_key = jax.random.split(key, 3)
        position: Any = source.world.begin(start_key)
        return State(
            source.actor.init(policy_key),
            source.critic.init(critic_key),
            jnp.asarray(source.mean_reward, float),
            position,
            source.critic.encode(source.world.observe(position)),
            source.objective.first_weight(),
        )

    def noise_size(self, source: Source) -> int:
        return source.head.noise_size + source.world.noise_size + source.objective.noise_size

    def step(self, state: State, noise: Noise, source: Source) -> tuple[State, Info]:
        return self.update(state, self.transition(state, noise, source), noise, source)

    def transition(self, state: State, noise: Noise, source: Source) -> Transition:
        """Take one action, and find its TD error."""
        world, actor, critic = source.world, source.actor, source.critic
        theta, omega, eta, position, here, weight = state
        action_words, world_words = jnp.split(noise.words, [source.head.noise_size])

        view = here if source.shared_features else actor.encode(world.observe(position))
        outputs = actor.apply(theta, view)
        if source.offsets is not None:
            outputs += take(source.offsets, position)
        action, score = source.head.explore(outputs, action_words)
        score = score if weight is None else weight[None] * score
        move, weight = source.objective.move(state, action, world_words, source)
        there, following = map(critic.encode, (move.successor, world.observe(move.position)))
        values = Values(*(critic.apply(omega, each)[0] for each in (here, there, following)))
        delta, excess = source.objective.errors(move, eta, values, source)
        # Otherwise one update would read the other's table late, and force a copy of it.
        delta, score, excess = stored((stored_on_accelerators(delta), score, excess))
        seen = here, action, move.reward, there, move.ended, delta, excess, view, score
        return Transition(*seen, move.position, following, weight)

    def update(
        self,
        state: State,
        seen: Transition,
        noise: Noise,
        source: Source,
        trace: optax.Params | None = None,
    ) -> tuple[State, Info]:
        """Learn from a transition. The critic moves along `trace`, or else along its gradient."""
        beta, radius = self._chosen(source, "critic_step", "radius")
        fast = _decay(1 + noise.step, self.nu)
        actor_move, critic_move = self._alpha(noise, source) * seen.delta, beta * fast * seen.delta
        if trace is None:
            omega = source.critic.ascend(state.critic, seen.here, critic_move[None])
        else:
            omega = optax.apply_updates(state.critic, optax.tree.scale(critic_move, trace))
        moved = State(
            source.actor.ascend(state.params, seen.view, actor_move[None] * seen.score),
            omega if radius is None else project(omega, radius),
            state.reward_rate + self.rate_step * fast * seen.excess,
            seen.position,
            seen.following,
            seen.weight,
        )
        observed = {} if source.finite else {"reward": seen.reward, "episode_ends": seen.ended}
        return moved, {"estimate": state.reward_rate} | observed

    def _alpha(self, noise: Noise, source: Source) -> Array:
        constant, delay = self._chosen(source, "actor_step", "actor_delay")
        constant = jnp.asarray(constant(noise.step)) if callable(constant) else constant
        return constant * _decay(1 + delay + noise.step, self.sigma)

    def _chosen(self, source: Source, *names: str) -> list:
        """Those settings, or the source's defaults for them."""
        return [getattr(source if getattr(self, name) is None else self, name) for name in names]


def _decay(time: Array, exponent: float) -> Array:
    """time^-exponent. A CPU takes powers one at a time, but these two a vector at a time."""
    return jnp.exp(-exponent * jnp.log(time))
