"""The `Stream`s that draw from a fixed set of transitions.

With real-valued states each batch becomes a small finite problem, so that the equations and the
estimators apply unchanged.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.parts import Source, T
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.backend.fusion import stored
from jaxoffpac.backend.sampling import AliasTable, take
from jaxoffpac.models.batch_policies import DrawnPolicy, MixedPolicy
from jaxoffpac.models.heads import normal
from jaxoffpac.models.networks import apply_rows
from jaxoffpac.models.pair_models import Rows
from jaxoffpac.problems.experience import Experience
from jaxoffpac.problems.transitions import Transitions

# Each is drawn with its mirror image, and takes the other draws as its baseline.
ACTION_DRAWS = 2
TRANSITIONS_PER_START = 4
# It keeps the ratio of a pair with next to no data within float32's range.
MOST_BOOST = 1e9


def balanced(shares: np.ndarray) -> np.ndarray:
    """(S, A): each pair's share of the data over its share of the draws, half of which are even.

    A table learns a pair only when it is drawn, and the rare pairs may be the best ones.
    """
    seen = shares > 0
    drawn = shares + np.minimum(seen / seen.sum(), MOST_BOOST * shares)
    return np.divide(shares * drawn.sum(), drawn, out=np.ones(shares.shape), where=seen)


class Sampler(struct.PyTreeNode):
    """Draws from weighted transitions in constant time per transition."""

    transitions: AliasTable
    pairs: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    continues: np.ndarray
    starts: AliasTable
    importance: np.ndarray | None
    """Each transition's weight over its chance of being drawn, unless the two are equal."""

    @classmethod
    def build(
        cls, data: Transitions | Experience, pairs: np.ndarray, importance: np.ndarray | None = None
    ) -> Self:
        columns = pairs, data.next_states, data.rewards, 1.0 - data.terminated
        chances = AliasTable.build(
            data.weights if importance is None else data.weights / importance
        )
        return cls(chances, *columns, AliasTable.build(data.initial), importance)

    def draw(self, words: Array, start_words: Array, probs: Array, source: Source) -> Batch:
        drawn = self.transitions.draw(stored(words))
        importance = 1 if self.importance is None else take(self.importance, drawn)
        return Batch(
            probs,
            pairs=take(self.pairs, drawn),
            rewards=take(self.rewards, drawn),
            discounts=source.gamma * take(self.continues, drawn),
            weights=jnp.asarray(importance / len(words)),
            successors=take(self.successors, drawn),
            starts=self.starts.draw(stored(start_words)),
            start_weights=jnp.asarray(source.scale / len(start_words)),
        )


class FiniteStream(struct.PyTreeNode):
    """Its batches' rows are all the states."""

    sampler: Sampler
    batch_size: int = struct.field(pytree_node=False)
    table_size: int = struct.field(pytree_node=False)

    def noise_size(self, settings: Settings) -> int:
        return (4 if settings.actions == "sampled" else 2) * self.batch_size

    def init(self, key: Array) -> None:
        return None

    def draw(
        self, memory: T, words: Array, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[T, Batch, Source]:
        words = words[: self.noise_size(settings)].reshape(-1, self.batch_size)
        batch, source = self._fill(words, params, source, settings.behaviour_share)
        if settings.actions == "sampled":
            batch = batch.sample_actions(words[2], words[3, : len(batch.starts)])
        return memory, batch, source

    def _fill(
        self, words: Array, params: optax.Params, source: Source, mixing: float
    ) -> tuple[Batch, Source]:
        return self.sampler.draw(words[0], words[1], source.policy.probs(params), source), source


class TabulatedStream(FiniteStream):
    """Its rows are all of a few observations. Its sampler's `pairs` number the transitions."""

    observations: np.ndarray
    """(S, k), standardised."""
    states: np.ndarray
    actions: np.ndarray
    """Standardised, if they are continuous."""

    def _fill(
        self, words: Array, params: optax.Params, source: Source, mixing: float
    ) -> tuple[Batch, Source]:
        policy = MixedPolicy(source.policy, jnp.asarray(self.observations), 0, mixing)
        batch = self.sampler.draw(words[0], words[1], policy.probs(params), source)
        states, actions = take(self.states, batch.pairs), take(self.actions, batch.pairs)
        pairs, rows = states * batch.probs.shape[1] + actions, Rows(policy.observations)
        return batch.replace(pairs=pairs, rows=rows), source.replace(policy=policy)


class ObservedStream(TabulatedStream):
    """Its rows are each s, then each s', then each s0 of the batch."""

    def _fill(
        self, words: Array, params: optax.Params, source: Source, mixing: float
    ) -> tuple[Batch, Source]:
        batch, source, entered, logged, actions = self._rows(words, source)
        policy = MixedPolicy(source.policy, entered, self.batch_size, mixing)
        probs = policy.probs(params)
        pairs, rows = batch.pairs * probs.shape[1] + actions, Rows(entered, logged)
        return batch.replace(probs=probs, pairs=pairs, rows=rows), source.replace(policy=policy)

    def _rows(self, words: Array, source: Source) -> tuple[Batch, Source, Array, Array, Array]:
        """A batch whose `pairs` are still rows, its source, each s' and s0, each s, and each a."""
        size, starts = self.batch_size, -(-self.batch_size // TRANSITIONS_PER_START)
        batch = self.sampler.draw(words[0], words[1, :starts], jnp.zeros(()), source)
        entered = take(self.observations, jnp.concatenate([batch.successors, batch.starts]))
        logged = take(self.observations, take(self.states, batch.pairs))
        actions = take(self.actions, batch.pairs)
        # The penalty falls where the policy acts: after a step that goes on, or at a start.
        shares = jnp.zeros(size), batch.discounts / size, jnp.full(starts, batch.start_weights)
        summary = source.summary.replace(state_shares=jnp.concatenate(shares))
        pairs, successors, firsts = jnp.split(jnp.arange(2 * size + starts), [size, 2 * size])
        renumbered = batch.replace(pairs=pairs, successors=successors, starts=firsts)
        return renumbered, source.replace(summary=summary), entered, logged, actions


class ContinuousStream(ObservedStream):
    """Its columns are a few actions that the policy draws for each row."""

    def noise_size(self, settings: Settings) -> int:
        return (2 + 2 * ACTION_DRAWS * self.actions.shape[1]) * self.batch_size

    def draw(
        self, memory: T, words: Array, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[T, Batch, Source]:
        words = words[: self.noise_size(settings)].reshape(-1, self.batch_size)
        batch, source, entered, logged, actions = self._rows(words, source)
        head, outputs = source.policy.head, apply_rows(source.policy.model, params, entered)
        normals = normal(words[2:].reshape(-1, ACTION_DRAWS, head.noise_size)[: len(entered)])
        latents = head.latent(outputs[:, None], jnp.concatenate([normals, -normals], 1))
        policy = DrawnPolicy(source.policy, entered, self.batch_size, head, latents, outputs)
        repeated = jnp.repeat(entered[:, None], 2 * ACTION_DRAWS, 1)
        rows = Rows(jnp.dstack([repeated, head.squashed(latents)]), jnp.c_[logged, actions])
        pairs = batch.pairs * 2 * ACTION_DRAWS
        batch = batch.replace(probs=policy.probs(params), pairs=pairs, rows=rows)
        return memory, batch, source.replace(policy=policy)
