"""DR-Off-PAC from a replay buffer, with its defaults, beside rejax's DQN and PPO.

    python benchmarks/online_replay.py PYTHON_OF_AN_ENVIRONMENT_WITH_REJAX

Every return is the acting policy's, exploration included. The baselines take rejax's own settings
for CartPole and Acrobot (its configs/gymnax). It has none for Catch, which takes Acrobot's. Those
are for 100,000 steps, so here DQN starts to learn and stops exploring sooner, and PPO runs on.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import save

import jaxoffpac as jo

SEEDS, STEPS, RECORD_EVERY = [0, 1, 2, 3], 30_000, 3_000
BASELINE_STEPS = {"DQN": STEPS, "PPO": 99_000}
# The return that counts as solved. Only Catch and CartPole had a say in the defaults.
GOALS = {"Catch-bsuite": 0.7, "CartPole-v1": 450, "Acrobot-v1": -120}

PPO = {
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 0.00075,
    "max_grad_norm": 0.5,
}
DQN = {
    "agent": "DuelingQNetwork",
    "num_envs": 10,
    "batch_size": 100,
    "num_epochs": 5,
    "learning_rate": 0.001,
    "max_grad_norm": 10,
    "fill_buffer": 1_000,
    "exploration_fraction": 0.1,
}


def configs(environment: str) -> dict[str, dict]:
    if environment == "CartPole-v1":
        return {"DQN": DQN | {"buffer_size": 50_000, "polyak": 0.98}, "PPO": PPO}
    # In rejax 0.1.3 a periodic target is a copy only if polyak is 0.
    dqn = DQN | {"buffer_size": 10_000, "target_update_freq": 200, "polyak": 0.0}
    return {"DQN": dqn, "PPO": PPO | {"normalize_observations": True}}


def ours(environment: str) -> dict:
    problem = jo.Environment.from_gymnax(environment)

    def timed(steps: int) -> tuple[jo.SweepResult, float]:
        began, options = time.process_time(), {"record_every": RECORD_EVERY, "progress": False}
        result = jo.sweep(jo.DROffPAC(), problem, seeds=SEEDS, steps=steps, **options)
        return result, time.process_time() - began

    (_, first), (result, running) = timed(RECORD_EVERY), timed(STEPS)
    sums = RECORD_EVERY * np.dstack([result.curves["reward"], result.curves["episode_ends"]])
    return {"sums": sums, "compiling": first - running * RECORD_EVERY / STEPS, "running": running}


def theirs(environment: str, algorithm: str, config: dict) -> dict:
    job = {"algorithm": algorithm, "environment": environment, "config": config}
    job |= {"seeds": SEEDS, "steps": BASELINE_STEPS[algorithm], "record_every": RECORD_EVERY}
    command = [sys.argv[1], Path(__file__).with_name("online_rejax_worker.py"), json.dumps(job)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def summary(run: dict, goal: float) -> dict:
    rewards, ends = np.moveaxis(run["sums"], -1, 0)
    # Copies of an environment that run side by side may end no episode between two records.
    returns = rewards / np.maximum(ends, 1)
    pooled = rewards.sum(0) / ends.sum(0)
    found = {
        "returns": pooled.tolist(),
        "last_by_seed": returns[:, STEPS // RECORD_EVERY - 1].tolist(),
        "steps_to_goal": _first(pooled >= goal),
        "steps_to_goal_by_seed": [_first(each >= goal) for each in returns],
        "compile_seconds": run["compiling"],
        "microseconds_per_step": 1e6 * run["running"] / (rewards.size * RECORD_EVERY),
    }
    print(found, file=sys.stderr, flush=True)
    return found


def _first(reached: np.ndarray) -> int | None:
    return RECORD_EVERY * (int(reached.argmax()) + 1) if reached.any() else None


if __name__ == "__main__":
    found = {}
    for name, goal in GOALS.items():
        found[name] = {"DR-Off-PAC": summary(ours(name), goal)}
        for algorithm, config in configs(name).items():
            found[name][algorithm] = summary(theirs(name, algorithm, config), goal)
    catch, cartpole = (found[name]["DR-Off-PAC"] for name in ("Catch-bsuite", "CartPole-v1"))
    targets = {
        "Catch ends at 0.7 or more": min(catch["last_by_seed"]) >= 0.7,
        "CartPole reaches 450": cartpole["steps_to_goal"] is not None,
    }
    save("online_replay", found, targets)
