"""Trains d3rlpy for neural/against_d3rlpy.py, in an environment of its own: it pins Gymnasium.

Reads a JSON list of jobs from a file, and replaces it with their results.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import d3rlpy
import gymnasium
import numpy as np
import torch

STEPS, HIDDEN = 5_000, [64, 64]
SHARED = {"batch_size": 128}
CONFIGS = {"CQL": d3rlpy.algos.DiscreteCQLConfig, "BCQ": d3rlpy.algos.DiscreteBCQConfig}


def train(job: dict[str, Any]) -> dict[str, Any]:
    arrays = dict(np.load(job["log"]))
    states = arrays.pop("states", None)
    d3rlpy.seed(job["seed"])
    began = time.perf_counter(), time.process_time()
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    learner = CONFIGS[job["algorithm"]](
        gamma=job["gamma"],
        observation_scaler=scaler,
        encoder_factory=d3rlpy.models.VectorEncoderFactory(HIDDEN),
        **SHARED,
        **job["setting"],
    ).create(device="cpu:0")
    learner.fit(
        d3rlpy.dataset.MDPDataset(**arrays),
        n_steps=STEPS,
        n_steps_per_epoch=STEPS,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
    )
    found = {"wall_s": time.perf_counter() - began[0], "cpu_s": time.process_time() - began[1]}
    if states is not None:
        return found | {"actions": learner.predict(states).tolist()}
    return found | {"return": cartpole_score(learner)}


def cartpole_score(learner: Any, episodes: int = 50) -> float:
    environments = gymnasium.make_vec("CartPole-v1", episodes)
    observations, _ = environments.reset(seed=10_000)
    running, total = np.ones(episodes, bool), 0
    while running.any():
        total += running.sum()
        observations, _, terminated, truncated, _ = environments.step(learner.predict(observations))
        running &= ~(terminated | truncated)
    return float(total / episodes)


if __name__ == "__main__":
    torch.set_num_threads(1)
    path = Path(sys.argv[1])
    shared = {"d3rlpy": d3rlpy.__version__, "steps": STEPS, "hidden": HIDDEN, **SHARED}
    path.write_text(
        json.dumps([train(job) | {"shared": shared} for job in json.loads(path.read_text())])
    )
