"""What the benchmarks on environments share."""

import time
import warnings
from typing import Any

import numpy as np

import jaxoffpac as jo

# No default was chosen on these seeds.
FIRST_SEED = 200


def environment(name: str) -> jo.Environment:
    library, _, name = name.rpartition(":")
    if library == "brax":
        return jo.Environment.from_brax(name, episode_length=50 if name == "reacher" else None)
    return (jo.Environment.from_jumanji if library else jo.Environment.from_gymnax)(name)


def two_timescale(name: str) -> jo.TwoTimescale:
    """The start-state form, wherever episodes terminate."""
    endless = name in ("Pendulum-v1", "brax:reacher")
    return jo.TwoTimescale(objective="average-reward" if endless else "start-state")


def measured(
    algorithm: jo.Algorithm, problem: jo.Environment, seeds: int, records: list[int]
) -> dict[str, Any]:
    """The mean `evaluation` at each record, and one seed's CPU time without compiling."""

    def timed(records: list[int]) -> tuple[jo.SweepResult, float]:
        began, chosen = time.process_time(), range(FIRST_SEED, FIRST_SEED + seeds)
        options = {"seeds": chosen, "steps": records[-1], "record_every": records}
        with warnings.catch_warnings(action="ignore"):
            result = jo.sweep(algorithm, problem, progress=False, **options)
        return result, time.process_time() - began

    timed([1])
    result, seconds = timed(records)
    returns = result.curves["evaluation"].values.astype(float)
    found = {
        "evaluation": dict(zip(map(str, records), returns.mean(0).tolist(), strict=True)),
        "last_by_seed": returns[:, -1].tolist(),
        "standard_error": returns[:, -1].std(ddof=1) / np.sqrt(seeds),
        "seconds_per_seed": seconds / seeds,
        "diverged": int(result.diverged.sum()),
    }
    print(found, flush=True)
    return found
