"""A function with two implementations: a differentiable one, and a quicker one for `vmap`.

`jax.custom_batching.custom_vmap` has no reverse mode, and would trace the quick one again for each
`vmap` around it. A primitive gathers all the batch axes first, and traces once, at lowering.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")
Mapped = tuple[bool, ...]


class Implementations(NamedTuple):
    single: Callable[..., Sequence[Array]]
    """From one run's arrays to its results."""
    many: Callable[[str, Mapped, Sequence[Array]], Sequence[Array]]
    """The same for many runs on a platform. Its results, and the `Mapped` arrays, have their axis
    first. The first array always has it."""
    results: tuple[jax.ShapeDtypeStruct, ...]


def call(implementations: Implementations, *arrays: Array) -> list[Array]:
    """The results of `implementations.single`."""
    first, mapped = varying_like(arrays[0], arrays)[None], (True, *[False] * len(arrays[1:]))
    found = _runs.bind(first, *arrays[1:], implementations=implementations, mapped=mapped)
    return [leaf[0] for leaf in found]


def varying_like(tree: T, others: object) -> T:
    """`tree`, which inside `shard_map` is typed as varying wherever one of `others` is."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    flags = (jnp.zeros_like(leaf, bool, ()) for leaf in jax.tree.leaves(others))
    flag = functools.reduce(operator.or_, flags)
    return jax.tree.map(lambda leaf: jnp.where(flag, leaf, leaf), tree)


def _plainly(implementations: Implementations, mapped: Mapped, *arrays: Array) -> Sequence[Array]:
    return jax.vmap(implementations.single, [0 if each else None for each in mapped])(*arrays)


def _types(first: Any, *_: object, implementations: Implementations, mapped: Mapped) -> list:
    def stacked(result: jax.ShapeDtypeStruct) -> object:
        spec = jax.sharding.PartitionSpec(*first.sharding.spec, *[None] * result.ndim)
        shape, sharding = (*first.shape, *result.shape), first.sharding.update(spec=spec)
        return first.update(shape=shape, dtype=result.dtype, weak_type=False, sharding=sharding)

    return list(map(stacked, implementations.results))


def _batch(
    axis: Any,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    implementations: Implementations,
    mapped: Mapped,
) -> tuple[Sequence[Array], list[int | None]]:
    """Merge a new batch axis with that of the runs."""
    count = len(implementations.results)
    if all(dim is None for dim in dims):
        return _runs.bind(*arrays, implementations=implementations, mapped=mapped), [None] * count
    if axis.explicit_mesh_axis or axis.spmd_name:
        # XLA can partition only its own loop.
        plainly = functools.partial(_plainly, implementations, mapped)
        return jax.vmap(plainly, list(dims), spmd_axis_name=axis.spmd_name)(*arrays), [0] * count
    runs = arrays[0].shape[1 if dims[0] == 0 else 0]

    def merged(array: Array, dim: int | None, own: bool) -> Array:
        if dim is None and not own:
            return array
        array = array[None] if dim is None else jnp.moveaxis(array, dim, 0)
        array = array if own else array[:, None]
        return jax.lax.collapse(jnp.broadcast_to(array, (axis.size, runs, *array.shape[2:])), 0, 2)

    now = tuple(own or dim is not None for own, dim in zip(mapped, dims, strict=True))
    found = _runs.bind(
        *map(merged, arrays, dims, mapped), implementations=implementations, mapped=now
    )
    return [leaf.reshape(axis.size, runs, *leaf.shape[1:]) for leaf in found], [0] * count


def _differentiate(
    arrays: Sequence[Array],
    tangents: Sequence[Any],
    implementations: Implementations,
    mapped: Mapped,
) -> tuple[Sequence[Array], Sequence[Array]]:
    moved = {at: tangent for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def function(varied: dict[int, Array]) -> Sequence[Array]:
        return _plainly(implementations, mapped, *(dict(enumerate(arrays)) | varied).values())

    return jax.jvp(function, ({at: arrays[at] for at in moved},), (moved,))


def _lower(
    platform: str, context: Any, *values: Any, implementations: Implementations, mapped: Mapped
) -> Sequence:
    def many(*arrays: Array) -> Sequence[Array]:
        return implementations.many(platform, mapped, arrays)

    # Inside `shard_map`, this is one device's program, in which nothing varies over the mesh.
    local = [jax.typeof(jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in context.avals_in]
    return mlir.lower_fun(many)(context.replace(avals_in=local), *values)


_runs = Primitive("jaxoffpac_runs")
_runs.multiple_results = True
_runs.def_impl(lambda *arrays, **params: jax.jit(functools.partial(_runs.bind, **params))(*arrays))
_runs.def_abstract_eval(_types)
batching.fancy_primitive_batchers[_runs] = _batch
ad.primitive_jvps[_runs] = _differentiate
mlir.register_lowering(_runs, functools.partial(_lower, "accelerator"))
mlir.register_lowering(_runs, functools.partial(_lower, "cpu"), platform="cpu")
