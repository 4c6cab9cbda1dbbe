"""From LLVM's text to machine code that XLA calls through its foreign function interface."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import jax
import llvmlite
from llvmlite import binding as llvm

from jaxoffpac.backend.native import assembler
from jaxoffpac.backend.native.code import Argument, Code
from jaxoffpac.backend.native.programs import Unsupported

# Offsets in bytes into the structures of XLA's `c_api.h`, which only ever grow at their ends.
FRAME_EXTENSION, FRAME_ARGUMENTS, FRAME_RESULTS, BUFFER_DATA = 8, 72, 112, 24
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 8, 24, 24
METADATA, VERSION = 1, (0, 1)

_lock = threading.Lock()
_engines: dict[str, llvm.ExecutionEngine] = {}
"""By name. They own the machine code, which XLA may call for as long as the process lives."""


def register(kernel: str, arguments: Sequence[Argument], groups: int, thorough: bool) -> str:
    """The name of a target that calls the function `@kernel` once for each group of runs.

    Only a `thorough` compilation runs LLVM's optimiser, which pays where the arrays are small.
    """
    text = f"{kernel}\n{_handler(arguments, groups)}"
    quick = not thorough or bool(jax.config.values.get("jax_disable_most_optimizations"))
    identity = repr((text, quick, _host(), llvm.llvm_version_info))
    name = f"jaxoffpac_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _engines:
            try:
                _engines[name] = _load(name, text, quick)
            except (OSError, RuntimeError) as error:
                raise Unsupported(f"here, where loading it failed with: {error!s:.200}") from error
    return name


def _load(name: str, text: str, quick: bool) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), assembler.target_machine(*_host()))
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object(name, text, quick)))
    engine.finalize_object()
    handler = jax.ffi.pycapsule(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return engine


def _object(name: str, text: str, quick: bool) -> bytes:
    """The machine code. Its checksum comes first in the cache, in case a write was cut short."""
    if not (folder := _cache()):
        return _compile(text, quick)
    path = folder / f"{name}.o"
    with contextlib.suppress(OSError):
        checksum, code = (content := path.read_bytes())[:32], content[32:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = _compile(text, quick)
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _cache() -> Path | None:
    """Where XLA keeps its programs, if that is a local folder."""
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return Path(folder) if folder and "://" not in str(folder) else None


def _compile(text: str, quick: bool) -> bytes:
    effort, libraries = "quick" if quick else "thorough", Path(llvmlite.__file__).parents[1]
    ended = subprocess.run(
        [sys.executable, "-P", assembler.__file__, *_host(), effort],
        input=text.encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(libraries)},
        start_new_session=True,  # Ctrl-C is for the sweep to handle.
    )
    if ended.returncode and quick:
        # Unoptimised code meets more of LLVM's faults, as on several divisions by one short vector.
        return _compile(text, quick=False)
    if ended.returncode:
        raise RuntimeError(f"LLVM stopped with {ended.stderr.decode(errors='replace')[-160:]}")
    return ended.stdout


@functools.cache
def _host() -> tuple[str, str]:
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return llvm.get_host_cpu_name(), ""


def has_avx512() -> bool:
    return "+avx512f" in _host()[1]


def _handler(arguments: Sequence[Argument], groups: int) -> str:
    code = Code()

    def moved(pointer: str, offset: int | str) -> str:
        return code.emit(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def field(pointer: str, offset: int, kind: str = "ptr") -> str:
        return code.emit(f"load {kind}, ptr {moved(pointer, offset)}")

    # XLA first calls a handler to ask which version of the interface it follows.
    extension = field("%frame", FRAME_EXTENSION)
    with code.when(code.emit(f"icmp ne ptr {extension}, null")):
        kind = field(extension, EXTENSION_TYPE, "i32")
        with code.when(code.emit(f"icmp eq i32 {kind}, {METADATA}")):
            version = moved(field(extension, EXTENSION_METADATA), METADATA_VERSION)
            code.act(
                f"store <2 x i32> <i32 {VERSION[0]}, i32 {VERSION[1]}>, ptr {version}, align 4"
            )
            code.act("ret ptr null", f"{code.fresh()[1:]}:")
    with code.loop(groups) as group:
        pointers = []
        for result, number, stride, offset in arguments:
            buffers = field("%frame", FRAME_RESULTS if result else FRAME_ARGUMENTS)
            first = moved(field(field(buffers, 8 * number), BUFFER_DATA), offset)
            pointers.append(f"ptr {moved(first, code.emit(f'mul i64 {group}, {stride}'))}")
        code.act(f"call void @kernel({', '.join(pointers)})")
    code.act("ret ptr null")
    return code.function("ptr @handler(ptr %frame) nounwind")
