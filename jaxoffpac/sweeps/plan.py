"""Fitting a sweep to the hardware: groups for the memory, tiles and blocks for the cache."""

import math
import warnings
from typing import NamedTuple

import jax
import numpy as np

from jaxoffpac.backend.native.loop import FEWEST_IN_LANES
from jaxoffpac.backend.native.tensors import VECTOR
from jaxoffpac.errors import InputError
from jaxoffpac.sweeps import devices
from jaxoffpac.sweeps.loop import Job, Layout

# Twice a core's cache, since a step never has all its scratch in use at once.
CPU_CACHE_BYTES = 2**21
CPU_MAX_TILE = 512
MOST_PADDING = 0.25
MAX_BLOCK = 256
# A CPU's blocks may be longer, while the memory that they walk over keeps Ctrl-C prompt.
CPU_MAX_BLOCK, CPU_BLOCK_BYTES = 2_048, 2**29
# Single steps need a second program, which takes as long to compile as this many blocks to start.
BLOCKS_PER_COMPILATION = 200_000
MEASURE_BYTES = 2**27
# A step's input and output, the policy in a record, and the copy that the host takes.
STATE_COPIES = 4


class Plan(NamedTuple):
    layout: Layout
    group: int
    """Runs that are in memory at once."""
    padded: int
    """`group`, rounded up to whole tiles on every device."""


def make_plan(
    job: Job,
    runs: int,
    schedule: list[int],
    measure_bytes: int,
    memory: float | None = None,
    group: int | None = None,
) -> Plan:
    """Lay out `runs` runs within `memory` bytes per device. A checkpoint fixes the `group`."""
    mesh = devices.mesh_for(runs)
    cpu = jax.default_backend() == "cpu"
    memory = devices.usable_memory(mesh) if memory is None else memory
    state = max(job.algorithm.state_bytes(job.source), 1)
    scratch = max(job.algorithm.scratch_bytes(job.source), 1)
    shared = sum(np.size(leaf) * 4 for leaf in jax.tree.leaves(job.traceable()))
    per_run = STATE_COPIES * state + scratch
    if (needed := shared + per_run + measure_bytes) > memory:
        raise InputError(
            f"One run needs about {needed / 1e9:.3g} GB, and {memory / 1e9:.3g} GB is free for it. "
            + job.algorithm.memory_advice()
        )
    spare = memory - shared - measure_bytes
    fitting = int(spare // per_run) * mesh.size
    if group and group > fitting:
        message = f"The checkpoint keeps {group:,} runs in memory at once, and {fitting:,} fit."
        warnings.warn(message, stacklevel=1)
    group = group or _even_share(runs, fitting)
    per_device = math.ceil(group / mesh.size)
    tile = _cpu_tile(per_device, state + scratch) if cpu else per_device

    noise = 4 * tile * max(job.algorithm.noise_size(job.source), 1)
    prompt = min(CPU_BLOCK_BYTES // (tile * (state + scratch)), CPU_MAX_BLOCK)
    longest = min(prompt if cpu else MAX_BLOCK, spare // 16 // noise)
    block = _block(schedule, max(int(longest), 1))

    together = tile * measure_bytes <= min(spare / 2, MEASURE_BYTES if cpu else math.inf)
    padded = math.ceil(per_device / tile) * tile * mesh.size
    return Plan(Layout(mesh, tile, block, together), group, padded)


def _block(schedule: list[int], longest: int) -> int:
    """The size that needs the fewest blocks. What is left before a record takes single steps."""
    gaps, counts = np.unique(np.diff(schedule, prepend=0), return_counts=True)

    def cost(size: int) -> int:
        blocks, single = np.divmod(gaps, size)
        return int((blocks + single) @ counts) + bool(single.any()) * BLOCKS_PER_COMPILATION

    return min(range(1, longest + 1), key=cost)


def _cpu_tile(runs: int, bytes_per_run: int) -> int:
    """As many runs as stay in cache, in whole vectors where that wastes little."""
    tile = _even_share(runs, int(np.clip(CPU_CACHE_BYTES // bytes_per_run, 1, CPU_MAX_TILE)))
    whole = math.ceil(tile / VECTOR) * VECTOR
    return whole if tile >= FEWEST_IN_LANES and -runs % whole <= MOST_PADDING * runs else tile


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most` each, that cover `total`."""
    return math.ceil(total / math.ceil(total / most))
