"""A scan for accelerators, in which every array has the runs on its last axis.

`vmap` puts them first. There a GPU's threads do not read neighbouring words, and a TPU pads the
short axes that come last to 128.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxoffpac.backend.lookups import MAX_INDEX
from jaxoffpac.backend.programs import Operation, Program, Unsupported, Value
from jaxoffpac.backend.sampling import add_at, take
from jaxoffpac.backend.stages import Arrays, Blocks, Stages

# A larger product of a run's own matrices goes to a library, which wants the runs first.
LARGEST_PRODUCT = 2**12


def scan(traced: ClosedJaxpr, settings: Arrays, carry: Arrays, blocks: Blocks) -> list[Array]:
    """The last carry. `traced` takes one run's settings and carry, and one step's ticks."""
    ticks = blocks.ticks(0)
    stages = Stages.of(Program.of(traced), settings, carry, ticks)
    apart, timed, runs = stages.apart, stages.timed, len(carry[0])
    for operation in stages.whole.operations:
        large = operation.name == "dot_general" and operation.work > LARGEST_PRODUCT
        if large and apart.issuperset(operation.inputs):
            raise Unsupported("a large matrix product")

    # What the state has no bearing on, such as a batch, takes a few kernels for all the steps.
    # The plan has left room for it, if it is not much larger than the noise.
    words = max((x.size for x in timed if x.dtype == jnp.uint32), default=1)
    body, handed = stages.split(lambda value: value.size <= 2 * words)
    lasting = stages.beforehand([value for value in handed if value not in timed], settings, ticks)
    stacks = [value for value in handed if value in timed]

    def apply(operation: Operation, arrays: list[Array]) -> list[Array]:
        axes = [-1 if value in apart else None for value in operation.inputs]
        own = axes[:2] == [-1, -1] or (operation.name == "scatter-add" and any(axes))
        if own and _picks_elements(operation, runs):
            return [_end_to_end(*map(spread, operation.inputs, arrays))]
        return (jax.vmap(operation.bind, axes, -1) if any(axes) else operation.bind)(*arrays)

    def spread(value: Value, array: Array) -> Array:
        return array if value in apart else jnp.repeat(jnp.asarray(array)[..., None], runs, -1)

    def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], None]:
        given = lasting | dict(zip([*stages.carry, *stacks], [*carry, *rows], strict=True))
        return list(map(spread, body.outputs, body.run(given, apply))), None

    def take_block(number: Array, carry: list[Array]) -> list[Array]:
        found = stages.beforehand(stacks, settings, blocks.ticks(number))
        return jax.lax.scan(step, carry, [found[value] for value in stacks], blocks.length)[0]

    first = [jnp.moveaxis(leaf, 0, -1) for leaf in carry]
    last = jax.lax.fori_loop(0, blocks.total, take_block, first)
    return [jnp.moveaxis(leaf, -1, 0) for leaf in last]


def _picks_elements(operation: Operation, runs: int) -> bool:
    """Whether it is `take` or `add_at` on a vector, and the runs' vectors together fit an index."""
    if operation.name not in ("gather", "scatter-add"):
        return False
    vector, (sliced, collapsed, *_) = operation.inputs[0], operation.params["dimension_numbers"]
    trusted = operation.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    plain = len(vector.shape) == len(collapsed) == 1 and not sliced
    return trusted and plain and vector.size * runs <= MAX_INDEX


def _end_to_end(vectors: Array, index: Array, amounts: Array | None = None) -> Array:
    """The gather, or the scatter of `amounts`. `vmap` would transpose all that they read."""
    # An index out of bounds must not reach another run: a gather clips it, and a scatter drops it.
    low, high = (0, len(vectors) - 1) if amounts is None else (-1, len(vectors))
    limits = jnp.iinfo(index.dtype)
    index = index[..., 0, :].clip(max(low, limits.min), min(high, limits.max)).astype(jnp.int32)
    places = index * index.shape[-1] + jax.lax.broadcasted_iota(
        jnp.int32, index.shape, index.ndim - 1
    )
    if amounts is None:
        return take(vectors.ravel(), places)
    return add_at(vectors.ravel(), places, amounts).reshape(vectors.shape)
