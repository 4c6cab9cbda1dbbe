"""A checkpointed sweep as a program, for tests to kill, interrupt and spread over hosts.

Arguments: the checkpoint folder, the file for the result, and a JSON object of options.
"""

import json
import math
import os
import resource
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import jaxoffpac as jo
from jaxoffpac.backend import fusion


def run(checkpoint=None, steps=400, **options):
    problem = jo.problems.random_features(jo.problems.garnet(), 4)
    options = {"seeds": 5, "record_every": 100, "checkpoint_every": 0} | options
    return jo.sweep(jo.TwoTimescale(), problem, steps=steps, checkpoint=checkpoint, **options)


def arrays(result):
    return np.concatenate(
        [result.policy.values.ravel(), result.curves.to_dataarray().values.ravel()]
    )


def signal_at(name, moment, count):
    """Send this process a real signal just before its `count`-th such file operation."""
    seen = []

    def watch(event, arguments):
        if event == moment[0] and Path(str(arguments[0])).match(moment[1]):
            seen.append(event)
            if len(seen) == count:
                os.kill(os.getpid(), getattr(signal, name))

    sys.addaudithook(watch)


if __name__ == "__main__":
    # As in conftest.py, or the curves would differ in their last bit.
    fusion.COMPILE_FAST.update(fusion.RUN_ONCE)
    options = json.loads(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", options.pop("devices", 1))
    if host := options.pop("host", None):
        address = f"127.0.0.1:{host['port']}"
        jax.distributed.initialize(
            address, 2, host["index"], None, "deactivate", coordinator_bind_address=address
        )
    if "signal" in options:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_at(*options.pop("signal"))
    if limit := options.pop("file_size", None):
        # It would leave cut-off programs in the cache that the tests share.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    try:
        result = run(sys.argv[1], **options)
    except jo.Interrupted as stop:
        result = stop.result
    np.save(sys.argv[2], arrays(result))
