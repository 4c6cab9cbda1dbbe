"""A JAX function as data: StableHLO, in a version that every supported JAX reads.

Only StableHLO's own operations are stored or run. They are what its compatibility covers, and
none of them can reach anything outside the program.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export
from jax.extend.mlir import serialize_portable_artifact

from jaxoffpac.backend.host import float64_on_host

STABLEHLO_VERSION = "1.9.0"
PLATFORMS = "cpu", "cuda", "rocm", "tpu"
# JAX 0.7 writes erf and top_k as custom calls to `mhlo`, which are operations like any other.
FOREIGN_CALL = re.compile(r"custom_call(?! @mhlo\.\w+\()\W*([\w.]*)")


@dataclasses.dataclass(frozen=True, eq=False)
class StoredProgram:
    """A function from named arrays to one array."""

    code: bytes
    signature: dict[str, Any]
    """As JSON: the shape and type of the `inputs` that it reads and of its `output`, its
    `platforms`, and the version of JAX's calling `convention`."""

    @classmethod
    def of(cls, function: Callable[[dict[str, Array]], Array], inputs: Mapping[str, Any]) -> Self:
        """`function`, for arrays of the shapes and types of `inputs`."""
        names = sorted(inputs)
        shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.items()}
        exported = export.export(jax.jit(function), platforms=PLATFORMS)(shapes)
        _check_portable(text := exported.mlir_module())
        signature = {
            "inputs": [
                [names[i], *_form(exported.in_avals[i])] for i in exported.module_kept_var_idx
            ],
            "output": _form(exported.out_avals[0]),
            "platforms": list(PLATFORMS),
            "convention": exported.calling_convention_version,
        }
        return cls(serialize_portable_artifact(text, STABLEHLO_VERSION), signature)

    @property
    def inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        forms = self.signature["inputs"]
        return {name: jax.ShapeDtypeStruct(shape, jnp.dtype(kind)) for name, shape, kind in forms}

    def precision(self) -> AbstractContextManager:
        """The context to call it in. One with 64-bit types gets them, on the CPU."""
        forms = *self.signature["inputs"], self.signature["output"]
        wide = any(form[-1].endswith("64") for form in forms)
        return float64_on_host() if wide else nullcontext()

    def check(self) -> None:
        """Raise `ValueError` unless the code can be read, and is portable."""
        try:
            with self.precision():
                _check_portable(self._stored.mlir_module())
        except RuntimeError as error:
            raise ValueError(str(error)) from error

    def __call__(self, arrays: Mapping[str, Array]) -> Array:
        """Under `vmap` it takes one row after another."""
        given = (jnp.asarray(arrays[name], like.dtype) for name, like in self.inputs.items())
        return jax.custom_batching.sequential_vmap(self._stored.call)(*given)

    @functools.cached_property
    def _stored(self) -> export.Exported:
        # JAX's own wrapper for stored code changes between releases. So this JAX makes a new one,
        # around a stand-in of the same signature, and the code takes the stand-in's place.
        stand_in = jax.jit(lambda *_: jnp.zeros(*self.signature["output"]), keep_unused=True)
        wrapper = export.export(stand_in, platforms=self.signature["platforms"])
        return dataclasses.replace(
            wrapper(*self.inputs.values()),
            mlir_module_serialized=self.code,
            calling_convention_version=self.signature["convention"],
        )


def _form(array: Any) -> list:
    return [list(array.shape), np.dtype(array.dtype).name]


def _check_portable(text: str) -> None:
    if found := FOREIGN_CALL.search(text):
        raise ValueError(f"it calls {found[1]}, which is no part of StableHLO")
