"""The `Lookahead`s: targets for Q that span several steps of an episode."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.models.pair_models import Rows


class Uncorrected(struct.PyTreeNode):
    """The plain n-step return, which is biased towards the older policies that took its steps."""

    spanning: Batch
    """The same pairs, with the rewards of all their steps and the state after the last."""

    def targets(self, batch: Batch, q: Callable[[Batch], Array]) -> Batch:
        return self.spanning


class TreeBackup(struct.PyTreeNode):
    """The return of Precup, Sutton and Singh (2000), which needs no behaviour probabilities.

    Each later TD error counts by the policy's probability of the actions that led to it. So the
    fixed point is the policy's own Q, whoever acted. Arrays are (N, n), by transition and step.
    """

    successors: Array
    """(N n, k)."""
    probs: Array
    """(N n, A): the policy in those."""
    actions: Array
    rewards: Array
    discounts: Array
    inside: Array
    """Whether the step belongs to the first one's episode."""

    def targets(self, batch: Batch, q: Callable[[Batch], Array]) -> Batch:
        table = q(batch.replace(probs=self.probs, rows=Rows(self.successors), lookahead=None))
        table, probs = (x.reshape(*self.actions.shape, -1) for x in (table, self.probs))
        taken = self.actions[:, 1:, None] == jnp.arange(probs.shape[-1])
        values, chosen = jnp.sum(probs * table, -1), jnp.sum(taken * table[:, :-1], -1)
        errors = self.rewards[:, 1:] + self.discounts[:, 1:] * values[:, 1:] - chosen
        kept = self.inside[:, 1:] * self.discounts[:, :-1] * jnp.sum(taken * probs[:, :-1], -1)
        return batch.replace(rewards=batch.rewards + jnp.sum(jnp.cumprod(kept, 1) * errors, 1))
