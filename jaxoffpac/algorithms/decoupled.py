"""The decoupled, or nested-loop, actor-critic that Wu et al. compare with (their remark 4.11)."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxoffpac.algorithms.base import Algorithm, Info, number, static
from jaxoffpac.algorithms.two_timescale import TwoTimescale
from jaxoffpac.algorithms.two_timescale.algorithm import State as Inner
from jaxoffpac.algorithms.two_timescale.source import Source
from jaxoffpac.backend.noise import Noise


class State(NamedTuple):
    inner: Inner
    rounds: Array
    """The actor's steps so far."""
    samples: Array
    """The samples that the critic has seen since it last started afresh."""


class Decoupled(TwoTimescale):
    """Before actor step t, fit the critic and the average reward from scratch on t samples.

    A step is one sample, so its curves compare with those of `TwoTimescale` at equal cost.
    """

    sigma: float = number(0.5)
    """Actor step t has the size c_alpha / (1 + t)^sigma."""
    nu: float = number(0.5)
    """The critics' exponent, over the samples of one fit."""
    step_rule: Literal["paper"] = static("paper")  # pyright: ignore[reportIncompatibleVariableOverride]

    def check(self) -> None:
        # The critic does not chase a moving policy, so nu need not be less than sigma.
        Algorithm.check(self)

    def init(self, key: Array, source: Source) -> Any:
        return State(super().init(key, source), jnp.zeros(()), jnp.zeros(()))

    def step(self, state: Any, noise: Noise, source: Source) -> tuple[Any, Info]:
        # When the actor moves, `samples` is t, so one clock gives every step size.
        stepped, info = super().step(state.inner, noise._replace(step=state.samples), source)
        fresh = super().init(jax.random.key(0), source)
        fitted = state.samples == state.rounds
        inner = optax.tree.where(
            fitted,
            stepped._replace(critic=fresh.critic, reward_rate=fresh.reward_rate),
            stepped._replace(params=state.inner.params),
        )
        return State(inner, state.rounds + fitted, jnp.where(fitted, 0, state.samples + 1)), info

    def output(self, state: Any) -> optax.Params:
        return super().output(state.inner)
