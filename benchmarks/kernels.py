"""How many kernels a step launches on an H100, counted by its compiler on a machine without one.

    uv run --with 'jax-cuda12-plugin[with-cuda]' python benchmarks/kernels.py

The plugin has to be of JAX's own version. The count says nothing about a kernel's speed.
"""

import re
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
from common import save
from jax.experimental import topologies

import jaxoffpac as jo
from jaxoffpac.backend.noise import Clock, Noise
from jaxoffpac.sweeps import loop

DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
}
H100 = f"""platform_name: "CUDA" device_description_str: "H100" dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }} {" ".join(f"{k}: {v}" for k, v in DEVICE.items())}
}}"""
LAUNCHES = "fusion", "custom-call", "copy", "scatter", "gather", "sort"
# The compiler fuses a little differently at each size.
RUNS, BLOCK = (256, 4_096), 250
ALGORITHMS = {"two_timescale": (jo.TwoTimescale(), 8), "dr_offpac": (jo.DROffPAC(), 16)}


def loops(function: Callable, device: jax.Device, *arguments: object) -> tuple[int, int, list[str]]:
    """The kernels of the loop over steps and of those around it, and the types that it carries."""
    there = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.eval_shape(lambda: arguments)
    placed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), shapes)
    text = jax.jit(function).lower(*placed).compile({"xla_gpu_autotune_level": 0}).as_text() or ""
    names = re.findall(r" while\(.*?body=(%[\w.-]+)", text)
    bodies = [text.partition(f"\n{name} ")[2].partition("\n}")[0] for name in names]
    (inner,) = (body for body in bodies if " while(" not in body)
    step, total = (sum(x.count(f" {kind}(") for kind in LAUNCHES) for x in (inner, "".join(bodies)))
    return step, total - step, re.findall(r"\w+\[([\d,]+)\]", inner.partition("->")[0])


def count(algorithm: jo.Algorithm, size: int, device: jax.Device) -> dict[str, int]:
    source, seeds = (
        algorithm.prepare(jo.problems.garnet(64, 4, 4)),
        np.arange(size, dtype=np.uint32),
    )
    job, runs = loop.Job(algorithm, source, ()).traceable(), loop.Run(seeds, {})
    layout = loop.Layout(jax.sharding.Mesh([jax.devices()[0]], loop.RUN_AXIS), size, BLOCK, True)
    carry = loop.start(layout, job, runs)
    layout = layout._replace(mesh=jax.sharding.Mesh([device], loop.RUN_AXIS))

    def plain(source: object, state: object, noise: Noise) -> object:
        return jax.lax.scan(lambda *given: algorithm.step(*given, source), state, noise)[0]

    noise = jax.vmap(lambda seed: jo.draw_noise(seed, 8, algorithm.noise_size(source)))(seeds)
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        given = job, runs, carry, Clock.at(0), np.int32(1)
        step, block, shapes = loops(lambda *x: loop.advance(layout, *x), device, *given)
        vmapped = loops(jax.vmap(plain, (None, 0, 0)), device, source, carry.state, noise)[0]
    # 256 is also the number of pairs, so only the larger size tells which arrays hold runs.
    own = [shape.split(",") for shape in shapes if str(max(RUNS)) in shape.split(",")]
    assert own or size < max(RUNS), "The loop's arrays were not found."
    return {
        "per_step": step,
        "per_block": block,
        "per_step_under_plain_vmap": vmapped,
        "short_last_axes": sum(1 < int(shape[-1]) < 128 for shape in own),
    }


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x1"
    ).devices
    found = {}
    for name, (algorithm, _) in ALGORITHMS.items():
        counts = [count(algorithm, size, device) for size in RUNS]
        found[name] = {key: max(each[key] for each in counts) for key in counts[0]}
    targets = {
        f"{name}: kernels per step <= {most}": found[name]["per_step"] <= most
        for name, (_, most) in ALGORITHMS.items()
    }
    targets["no array of runs in the loop ends in a short axis"] = not any(
        each["short_last_axes"] for each in found.values()
    )
    save("kernels", {"jax": jax.__version__, "block": BLOCK, **found}, targets)


if __name__ == "__main__":
    main()
