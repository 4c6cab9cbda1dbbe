"""The statistics of the data that scale the steps, the first critics and the radii.

None depends on gamma, which a grid may change.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxoffpac.problems.experience import Experience
from jaxoffpac.problems.transitions import Transitions


class Returns(struct.PyTreeNode):
    """Each array is (2,): about the rewards of the steps that go on, and of those that end."""

    shares: np.ndarray
    means: np.ndarray
    deviations: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray

    @classmethod
    def build(cls, data: Transitions | Experience) -> Self:
        def describe(steps: np.ndarray) -> np.ndarray:
            rewards, share = data.rewards[steps], data.weights[steps].sum()
            weights = data.weights[steps] / (share or 1)
            mean = weights @ rewards
            deviation = np.sqrt(weights @ (rewards - mean) ** 2)
            lowest, highest = rewards.min(initial=np.inf), rewards.max(initial=-np.inf)
            return np.array([share, mean, deviation, lowest, highest])

        return cls(*np.transpose([describe(~data.terminated), describe(data.terminated)]))

    def moments(self, gamma: float) -> tuple[Array, Array]:
        """The best constant Q, and the spread of a return if that Q's errors were independent."""
        ending = jnp.array([1 - gamma, 1])
        total = jnp.sum(self.shares * ending)
        level = jnp.sum(self.shares / total * self.means)
        errors = jnp.sqrt(self.shares) * jnp.hypot(self.deviations, self.means - ending * level)
        spread = jnp.maximum(jnp.hypot(*errors) / jnp.sqrt(total), 1e-3 * jnp.abs(level))
        return level, jnp.where(spread > 0, spread, 1)

    def limits(self, gamma: float) -> tuple[Array, Array]:
        """The lowest and highest return that the rewards can add up to."""

        def highest(going: Array, last: Array) -> Array:
            endless = jnp.where(going > 0, jnp.inf, -jnp.inf)
            return jnp.maximum(jnp.where(gamma < 1, jnp.divide(going, 1 - gamma), endless), last)

        return -highest(*-self.lowest), highest(*self.highest)


class Summary(struct.PyTreeNode):
    mean_reward: float
    reward_range: float
    largest_reward: float
    continuing_share: float
    largest_ratio: float
    """The norm of the ratio if all visits went to the rarest pair."""
    state_shares: np.ndarray
    closed: bool
    """Whether every pair has data and nothing terminates."""
    returns: Returns
    penalty: float | None = None
    """The default `kl_penalty`, in spreads of the return."""

    @classmethod
    def build(cls, data: Transitions | Experience, shares: np.ndarray, weights: np.ndarray) -> Self:
        rewards, seen = data.rewards[data.weights > 0], shares > 0
        return cls(
            mean_reward=np.float64(data.weights @ data.rewards),
            reward_range=np.ptp(rewards) or np.abs(rewards).max() or 1.0,
            largest_reward=np.abs(rewards).max() or 1.0,
            continuing_share=np.float64(1 - data.weights @ data.terminated),
            largest_ratio=min(np.max(np.sqrt(weights[seen]) / shares[seen]), 1e12),
            state_shares=shares.sum(1),
            closed=bool(seen.all() and not data.terminated.any()),
            returns=Returns.build(data),
        )
