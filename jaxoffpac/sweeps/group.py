"""One group of runs, driven through the compiled loop a chunk at a time."""

import bisect
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxoffpac.backend.noise import Clock
from jaxoffpac.errors import InputError
from jaxoffpac.sweeps import devices, loop
from jaxoffpac.sweeps.plan import Plan
from jaxoffpac.sweeps.result import Outcome
from jaxoffpac.sweeps.snapshots import Snapshot

# Short enough for the progress bar and Ctrl-C, long enough to hide the dispatch.
CHUNK_SECONDS = 0.5
# Every chunk copies the states, which a CPU does slowly. Replay buffers need longer to hide that.
CPU_BYTES_PER_CHUNK_SECOND, MAX_CHUNK_SECONDS = 2e7, 8.0
MAX_CHUNK_STEPS = 2**30


class Group:
    def __init__(self, job: loop.Job, runs: loop.Run, plan: Plan, schedule: list[int]) -> None:
        self.job, self.plan, self.schedule, self.size = job, plan, schedule, len(runs.seed)
        self.runs = devices.shard(runs, plan.layout.mesh, plan.padded)
        self.carry = loop.start(plan.layout, job, self.runs)
        self.step, self._steps = 0, plan.layout.block
        with ThreadPoolExecutor(1) as pool:
            # An empty chunk compiles the loop, on another core, while the first record compiles.
            if jax.process_count() == 1:
                pool.submit(self._chunk, plan.layout, 0)
            self._latest, _ = self._record()
        self.initial, self.diverged = self._measured(self._latest)
        self.curves = {
            name: np.full((self.size, len(schedule), *total.shape[1:]), np.nan, total.dtype)
            for name, total in (self.carry.totals | self.initial).items()
        }

    @property
    def finished(self) -> bool:
        return self.step == self.schedule[-1]

    @property
    def recorded(self) -> int:
        return bisect.bisect_right(self.schedule, self.step)

    def advance(self) -> None:
        """Run one chunk, which ends at the next record if not before."""
        layout, index = self.plan.layout, self.recorded
        if (left := self.schedule[index] - self.step) < layout.block:
            layout = layout._replace(block=1)
        blocks = min(self._steps // layout.block or 1, left // layout.block)
        began = time.perf_counter()
        self.carry = jax.block_until_ready(self._chunk(layout, blocks))
        (seconds,) = devices.agree(time.perf_counter() - began)
        self.step, self._latest = self.step + blocks * layout.block, None
        if layout == self.plan.layout:
            fitting = blocks * layout.block * self._chunk_seconds() / max(seconds, 1e-6)
            self._steps = int(min(fitting, MAX_CHUNK_STEPS))
        if self.step == self.schedule[index]:
            steps = self.step - (self.schedule[index - 1] if index else 0)
            totals = devices.fetch(self.carry.totals, self.size)
            self._latest, self.carry = self._record()
            measures, diverged = self._measured(self._latest)
            self.diverged |= diverged
            for name, curve in self.curves.items():
                curve[:, index] = measures[name] if name in measures else totals[name] / steps

    def outcome(self, with_state: bool) -> Outcome:
        record = self._latest or self._record()[0]
        final = record.params, record.probs, self.carry.state if with_state else None
        recorded = np.full(self.size, self.recorded)
        found = self.curves, self.initial, self.diverged, recorded
        warned = jax.tree.map(np.asarray, devices.fetch(record.warnings, self.size))
        return Outcome(*found, *devices.fetch(final, self.size), warned)

    def snapshot(self) -> Snapshot:
        leaves = jax.tree.leaves(devices.fetch(self.carry, self.size))
        return {
            "step": np.array(self.step),
            "diverged": self.diverged,
            **{f"carry-{index}": leaf for index, leaf in enumerate(leaves) if leaf.size},
            **{f"curve-{name}": curve for name, curve in self.curves.items()},
        }

    def restore(self, snapshot: Snapshot) -> None:
        def restored(index: int, like: jax.Array) -> jax.Array | np.ndarray:
            # Format 1 has no `excess`, which is last and starts at zero.
            if like.size == 0 or (index >= essential and f"carry-{index}" not in snapshot):
                return like
            saved = snapshot.get(f"carry-{index}")
            if saved is None or saved.shape[1:] != devices.without_keys(like).shape[1:]:
                raise InputError("The checkpoint holds arrays of other shapes. Use another folder.")
            leaf = devices.shard(saved, self.plan.layout.mesh, self.plan.padded)
            if devices.is_key(like):
                return jax.random.wrap_key_data(jnp.asarray(leaf), impl=jax.random.key_impl(like))
            return leaf

        leaves, structure = jax.tree.flatten(self.carry)
        essential = len(leaves) - len(self.carry.excess)
        self.carry = structure.unflatten([restored(*entry) for entry in enumerate(leaves)])
        self.step, self.diverged = int(snapshot["step"]), snapshot["diverged"].copy()
        self._latest = None
        for name, curve in self.curves.items():
            if (saved := snapshot.get(f"curve-{name}")) is not None:
                curve[:, : saved.shape[1]] = saved

    def _chunk(self, layout: loop.Layout, blocks: int) -> loop.Carry:
        arguments = self.carry, Clock.at(self.step), np.int32(blocks)
        return loop.advance(layout, self.job, self.runs, *arguments)

    def _chunk_seconds(self) -> float:
        mesh = self.plan.layout.mesh
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.carry)) / mesh.size
        hiding = size / CPU_BYTES_PER_CHUNK_SECOND if mesh.devices.flat[0].platform == "cpu" else 0
        return max(CHUNK_SECONDS, min(hiding, MAX_CHUNK_SECONDS))

    def _measured(self, record: loop.Record) -> tuple[dict[str, np.ndarray], np.ndarray]:
        measures, diverged = devices.fetch(record[:2], self.size)
        return jax.tree.map(np.asarray, measures), np.asarray(diverged)

    def _record(self) -> tuple[loop.Record, loop.Carry]:
        return loop.record(self.plan.layout, self.job, self.runs, self.carry)
