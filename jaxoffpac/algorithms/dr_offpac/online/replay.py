"""The `Collector` that acts in an environment, and the `Stream` that replays what it stored."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.base import Info
from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.columns import Columns, Sample, starts_for
from jaxoffpac.algorithms.dr_offpac.online.basis import on_rows
from jaxoffpac.algorithms.dr_offpac.parts import Source
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.dr_offpac.summary import Summary
from jaxoffpac.algorithms.online.acting import Actors, Crowd, episode_curves
from jaxoffpac.algorithms.online.buffer import Buffer
from jaxoffpac.algorithms.online.novelty import Grid, Visits
from jaxoffpac.algorithms.online.returns import Returns
from jaxoffpac.backend.noise import Noise
from jaxoffpac.backend.sampling import take
from jaxoffpac.models.networks import StateNetwork

# The default `kl_penalty` of a run with no entropy term. It is in spreads of the return, which
# grow with the horizon while one action's advantage does not; so it has a cap, in reward ranges.
PENALTY, MOST_PENALTY = 0.001, 0.005


class Memory(NamedTuple):
    crowd: Crowd
    buffer: Buffer
    returns: Returns
    """About as many of the latest rewards as the buffer holds."""
    visits: Visits | None


class Replay(struct.PyTreeNode):
    actors: Actors
    columns: Columns
    grid: Grid
    returns: Returns
    """What random actions earn."""
    batch_size: int = struct.field(pytree_node=False)
    table_size: int = struct.field(pytree_node=False)
    buffer_size: int = struct.field(pytree_node=False)
    updates: int = struct.field(pytree_node=False)
    n_step: int = struct.field(pytree_node=False)

    @property
    def transitions(self) -> int:
        return self.actors.count

    def collecting_size(self, settings: Settings) -> int:
        return self.actors.noise_size(settings.warm_up)

    def noise_size(self, settings: Settings) -> int:
        return (2 + self.columns.words_per_transition(settings)) * self.batch_size

    def init(self, key: Array) -> None:
        """Its memory depends on the settings, so `begin` makes it."""

    def begin(self, memory: None, key: Array, settings: Settings) -> Memory:
        crowd, head = (
            self.actors.init(key, settings.warm_up),
            self.actors.world.environment.head,
        )
        buffer = Buffer.begin(
            self.buffer_size, crowd.positions.view, head.mode(jnp.zeros(head.outputs))
        )
        visits = None if settings.novelty is None else Visits.none(self.grid, self.buffer_size)
        return Memory(crowd, buffer, self.returns.finite(), visits)

    def collect(
        self, memory: Memory, noise: Noise, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[Memory, Info]:
        before, buffer, returns, visits = memory
        crowd, actions, moves = self.actors.act(
            before, source.policy, params, noise.words, settings.warm_up, noise.step
        )
        if visits is not None:
            cells = self.grid.cells(self.actors.world.observe(moves.successor))
            visits = visits.added(buffer.next_slots, cells)
        buffer = buffer.add(before.positions.view, source.policy.head.standardised(actions), moves)
        returns = returns.updated(moves.reward, moves.terminated, buffer.transitions.filled)
        return Memory(crowd, buffer, returns, visits), episode_curves(moves)

    def draw(
        self, memory: Memory, words: Array, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[Memory, Batch, Source]:
        words = words[: self.noise_size(settings)].reshape(-1, self.batch_size)
        source = source.replace(summary=_brought_up_to(source, memory.returns, settings))
        slots = memory.buffer.transitions.draw(words[0])

        def batch_of(steps: int, starts: int) -> tuple[Batch, Source]:
            sample = self._sample(memory, slots, steps, words[1, :starts], source, settings)
            return self.columns.batch(sample, words[2:], params, source, settings)

        batch, placed = batch_of(1, starts_for(self.batch_size))
        if self.n_step > 1:
            batch = batch.replace(multi_step=batch_of(self.n_step, 0)[0])
        batch = _with_features(batch, params, source.policy.model, placed.policy.observations)
        return memory, batch, placed.replace(critics=on_rows(source.critics, batch))

    def _sample(
        self,
        memory: Memory,
        slots: Array,
        steps: int,
        start_words: Array,
        source: Source,
        settings: Settings,
    ) -> Sample:
        """Transitions that each span up to `steps` steps from one of the `slots`."""
        buffer, encode = memory.buffer, self.actors.world.encode
        window = buffer.window(slots, steps)
        rewards = take(buffer.rewards, window.slots)
        if memory.visits is not None:
            rewards += _largest_bonus(source, memory.returns, settings) * memory.visits.novelty(
                window.slots
            )
        powers = source.gamma ** jnp.arange(steps)
        discounts = source.gamma ** window.inside.sum(1) * take(buffer.continues, window.last)
        views = buffer.after(window.last), buffer.draw_starts(start_words)
        entered = jax.tree.map(lambda *parts: jnp.concatenate(parts), *views)
        return Sample(
            encode(buffer.before(slots)),
            take(buffer.actions, slots),
            jnp.sum(window.inside * powers * rewards, 1),
            discounts,
            encode(entered),
            entered.allowed,
        )


def _with_features(batch: Batch, params: optax.Params, model: object, entered: Array) -> Batch:
    """The batch with the policy's hidden layer in its rows. XLA drops it if no critic reads it."""
    if not isinstance(model, StateNetwork):
        return batch
    assert batch.rows is not None
    assert batch.rows.logged is not None
    hidden = jax.vmap(lambda row: model.features(params, model.encode(row)))
    features = hidden(batch.rows.logged[:, : entered.shape[1]]), hidden(entered)
    return batch.replace(rows=batch.rows._replace(features=features))


def _largest_bonus(source: Source, returns: Returns, settings: Settings) -> Array | float:
    return 0.0 if settings.novelty is None else settings.novelty * returns.moments(source.gamma)[1]


def _brought_up_to(source: Source, returns: Returns, settings: Settings) -> Summary:
    summary, lowest, highest = source.summary, jnp.min(returns.lowest), jnp.max(returns.highest)
    reward_range = jnp.maximum(summary.reward_range, highest - lowest)
    penalty = jnp.minimum(PENALTY, MOST_PENALTY * reward_range / returns.moments(source.gamma)[1])
    return summary.replace(
        reward_range=reward_range,
        penalty=penalty if settings.entropy is None else None,
        largest_reward=jnp.maximum(summary.largest_reward, jnp.maximum(highest, -lowest)),
        continuing_share=1 - returns.shares[1],
        returns=returns.replace(
            highest=returns.highest + _largest_bonus(source, returns, settings)
        ),
    )
