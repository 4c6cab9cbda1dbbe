"""The `Collector` that acts in an environment, and the `Stream` that replays what it stored."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from jaxoffpac.algorithms.base import Info
from jaxoffpac.algorithms.dr_offpac.batch import Batch
from jaxoffpac.algorithms.dr_offpac.columns import Columns, Sample, starts_for, with_features
from jaxoffpac.algorithms.dr_offpac.online.basis import on_rows
from jaxoffpac.algorithms.dr_offpac.online.lookahead import Backup, Steps
from jaxoffpac.algorithms.dr_offpac.parts import Source
from jaxoffpac.algorithms.dr_offpac.settings import Settings
from jaxoffpac.algorithms.dr_offpac.summary import Summary
from jaxoffpac.algorithms.online.acting import Actors, EnvStates, episode_curves
from jaxoffpac.algorithms.online.buffer import Buffer
from jaxoffpac.algorithms.online.novelty import Grid, Visits
from jaxoffpac.algorithms.online.returns import Returns
from jaxoffpac.backend.noise import Noise
from jaxoffpac.backend.sampling import take
from jaxoffpac.models.batch_policies import DiscretePolicy

# The default `kl_penalty` of a run with no entropy term. It is in spreads of the return, which
# grow with the horizon while one action's advantage does not; so it has a cap, in reward ranges.
PENALTY, MOST_PENALTY = 0.001, 0.005
# Q may exceed the highest return by this many first visits. More would let its errors add up.
BONUSES_IN_A_RETURN = 10


class Memory(NamedTuple):
    envs: EnvStates
    buffer: Buffer
    returns: Returns
    """About as many of the latest rewards as the buffer holds."""
    visits: Visits | None


class Drawn(NamedTuple):
    """One draw from the buffer, as a `Backup` sees it."""

    replay: "Replay"
    buffer: Buffer
    sample: Sample
    words: Array
    params: optax.Params
    source: Source
    settings: Settings

    def policy_after(self, slots: Array) -> tuple[Array, Array]:
        views = self.buffer.after(slots)
        successors = self.replay.actors.world.encode(views)
        policy = DiscretePolicy(self.source.policy, successors, 0, views.allowed)
        return successors, policy.probs(self.params)

    def batch_to(self, slots: Array, rewards: Array, discounts: Array) -> Batch:
        entered = self.replay.actors.world.encode(self.buffer.after(slots))
        sample = self.sample._replace(rewards=rewards, discounts=discounts, entered=entered)
        return self.source.objective.posed(self.batch_of(sample)[0])

    def batch_of(self, sample: Sample) -> tuple[Batch, Source]:
        columns = self.replay.columns
        return columns.batch(sample, self.words, self.params, self.source, self.settings)


class Replay(struct.PyTreeNode):
    actors: Actors
    columns: Columns
    backup: Backup
    grid: Grid
    returns: Returns
    """The statistics of a random walk's rewards, from which a run's own begin."""
    batch_size: int = struct.field(pytree_node=False)
    table_size: int = struct.field(pytree_node=False)
    buffer_size: int = struct.field(pytree_node=False)
    updates: int = struct.field(pytree_node=False)

    @property
    def transitions(self) -> int:
        return self.actors.count

    def collecting_size(self, settings: Settings) -> int:
        return self.actors.noise_size(settings.warm_up)

    def noise_size(self, settings: Settings) -> int:
        return (2 + self.columns.words_per_transition(settings)) * self.batch_size

    def init(self, key: Array) -> Memory:
        """The environments in their first states, and an empty buffer."""
        envs, head = self.actors.init(key, None), self.actors.world.environment.head
        action = head.mode(jnp.zeros(head.outputs))
        buffer = Buffer.begin(self.buffer_size, envs.positions.view, action)
        return Memory(envs, buffer, self.returns.finite(), None)

    def begin(self, memory: Memory, key: Array, settings: Settings) -> Memory:
        """`memory`, with what the warm-up and the novelty bonus remember."""
        visits = None if settings.novelty is None else Visits.none(self.grid, self.buffer_size)
        return memory._replace(envs=self.actors.init(key, settings.warm_up), visits=visits)

    def collect(
        self, memory: Memory, noise: Noise, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[Memory, Info]:
        before, buffer, returns, visits = memory
        envs, actions, moves = self.actors.act(
            before, source.policy, params, noise.words, settings.warm_up, noise.step
        )
        # A step that terminates has a start state as its successor, from which a sum may go on.
        moves = moves._replace(terminated=source.objective.terminal(moves.terminated))
        if visits is not None:
            cells = self.grid.cells(self.actors.world.observe(moves.successor))
            visits = visits.added(buffer.next_slots, cells)
        buffer = buffer.add(before.positions.view, source.policy.head.standardised(actions), moves)
        returns = returns.updated(moves.reward, moves.terminated, buffer.transitions.filled)
        return Memory(envs, buffer, returns, visits), episode_curves(moves)

    def draw(
        self, memory: Memory, words: Array, params: optax.Params, source: Source, settings: Settings
    ) -> tuple[Memory, Batch, Source]:
        words = words[: self.noise_size(settings)].reshape(-1, self.batch_size)
        source = source.replace(summary=_current_summary(source, memory.returns, settings))
        slots = memory.buffer.transitions.draw(words[0])

        steps = self._steps(memory, slots, source, settings)
        starts = memory.buffer.draw_starts(words[1, : starts_for(self.batch_size)])
        entered = jax.tree.map(lambda *x: jnp.concatenate(x), memory.buffer.after(slots), starts)
        encode = self.actors.world.encode
        first = steps.actions[:, 0], steps.rewards[:, 0], steps.discounts[:, 0]
        sample = Sample(
            encode(memory.buffer.before(slots)), *first, encode(entered), entered.allowed
        )
        drawn = Drawn(self, memory.buffer, sample, words[2:], params, source, settings)
        batch, placed = drawn.batch_of(sample)
        batch = batch.replace(lookahead=self.backup.lookahead(steps, drawn))
        batch = with_features(batch, params, source.policy.model, sample.entered)
        return memory, batch, placed.replace(critics=on_rows(source.critics, batch))

    def _steps(self, memory: Memory, slots: Array, source: Source, settings: Settings) -> Steps:
        buffer = memory.buffer
        window = buffer.window(slots, self.backup.length)
        actions, rewards, continues = (
            take(x, window.slots) for x in (buffer.actions, buffer.rewards, buffer.continues)
        )
        if memory.visits is not None:
            bonus = _largest_bonus(source, memory.returns, settings)
            rewards += bonus * memory.visits.novelty(window.slots)
        return Steps(window, actions, rewards, source.gamma * continues)


def _largest_bonus(source: Source, returns: Returns, settings: Settings) -> Array | float:
    spread = source.objective.q_moments(returns, source.gamma)[1]
    return 0.0 if settings.novelty is None else settings.novelty * spread


def _current_summary(source: Source, returns: Returns, settings: Settings) -> Summary:
    summary, lowest, highest = source.summary, jnp.min(returns.lowest), jnp.max(returns.highest)
    reward_range = jnp.maximum(summary.reward_range, highest - lowest)
    spread = source.objective.q_moments(returns, source.gamma)[1]
    penalty = jnp.minimum(PENALTY, MOST_PENALTY * reward_range / spread)
    bonuses = BONUSES_IN_A_RETURN * _largest_bonus(source, returns, settings)
    return summary.replace(
        reward_range=reward_range,
        penalty=penalty if settings.entropy is None else None,
        largest_reward=jnp.maximum(summary.largest_reward, jnp.maximum(highest, -lowest)),
        continuing_share=1 - returns.shares[1],
        returns=returns.replace(highest=returns.highest + (1 - source.gamma) * bonuses),
    )
