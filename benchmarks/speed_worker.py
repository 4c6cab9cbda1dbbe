"""Times one implementation on one case, in a process of its own, and prints the result as JSON."""

import importlib
import json
import resource
import sys
import time
from typing import Any

import jax
import numpy as np
from baselines import task as tasks
from scipy.special import softmax

import jaxoffpac as jo

SECONDS, REPEATS = 0.7, 5
SHORT = 4
# Each implementation also trains for this long, on the smallest problem, to show what it learns.
LEARNING_STEPS = {"two_timescale": 20_000, "dr_offpac": 1_000}

ALGORITHMS = {
    "two_timescale": tasks.TWO_TIMESCALE,
    "dr_offpac": tasks.DR_OFFPAC,
    "ac_dc": tasks.DR_OFFPAC.replace(estimator="I"),
    "adjoint_tables": tasks.DR_OFFPAC,
    "forward_tables": tasks.DR_OFFPAC.replace(mode="forward"),
}


def trainer(implementation: str, name: str, mdp: jo.FiniteMDP, task: tasks.Task, seeds: int) -> Any:
    if implementation != "jaxoffpac":
        module = importlib.import_module(f"baselines.with_{implementation}")
        return getattr(module, name)(task, seeds)
    jo.use_all_cores()
    importlib.import_module("xarray")  # Loading it is no part of compilation.
    options: dict[str, Any] = {"seeds": seeds, "evaluate": False, "progress": False}
    return lambda n: jo.sweep(ALGORITHMS[name], mdp, steps=n, record_every=n, **options).params


def seconds(train: tasks.Trainer, steps: int) -> float:
    began = time.perf_counter()
    train(steps)
    return time.perf_counter() - began


def rate(train: tasks.Trainer) -> float:
    """Steps per second, from the extra time that twice as many take, so without fixed costs."""
    fixed, steps = seconds(train, SHORT), SHORT
    # A length's first call may compile, so only its second one counts.
    while (taken := min(seconds(train, steps), seconds(train, steps)) - fixed) < SECONDS / 2:
        steps *= 16 if taken < SECONDS / 64 and fixed < SECONDS / 4 else 2
    seconds(train, 2 * steps)
    times = [(seconds(train, steps), seconds(train, 2 * steps)) for _ in range(REPEATS)]
    once, twice = np.median(times, 0)
    return steps / (twice - once)


def measure(implementation: str, name: str, states: int, features: int, seeds: int) -> dict:
    mdp, task = tasks.build(states, features)
    if name.endswith("tables"):
        mdp = jo.problems.garnet(states, tasks.ACTIONS, tasks.BRANCHING)
    train = trainer(implementation, name, mdp, task, seeds)
    found = {"compile_seconds": max(seconds(train, SHORT) - seconds(train, SHORT), 0)}
    found["steps_per_second"] = seeds * rate(train)
    found["peak_megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    if name.endswith("tables"):
        state = ALGORITHMS[name].init(jax.random.key(0), ALGORITHMS[name].prepare(mdp))
        found["critic_numbers"] = sum(critic.params.size for critic in state.critics)
    return found


def learn(implementation: str, name: str, states: int, features: int, seeds: int) -> dict:
    """The mean exact gain over the uniform policy, and its standard error."""
    mdp, task = tasks.build(states, features)
    oracle = (
        jo.average_reward.reward_rate if name == "two_timescale" else jo.oracles.expected_return
    )
    weights = trainer(implementation, name, mdp, task, seeds)(LEARNING_STEPS[name])
    values = [
        oracle(mdp, softmax(task.state_features @ w.T, 1)) for w in (0 * weights[0], *weights)
    ]
    gains = np.array(values[1:], float) - float(values[0])
    return {"gain": gains.mean(), "standard_error": gains.std(ddof=1) / seeds**0.5}


def first_result(name: str, states: int, features: int, seeds: int) -> dict:
    """The compilation of a sweep as users call it, with exact curves."""
    jo.use_all_cores()
    importlib.import_module("xarray")
    mdp = tasks.build(states, features)[0]

    def train(steps: int) -> Any:
        return jo.sweep(ALGORITHMS[name], mdp, seeds=seeds, steps=steps, progress=False)

    return {"compile_seconds": seconds(train, SHORT) - seconds(train, SHORT)}


if __name__ == "__main__":
    job, *arguments = json.loads(sys.argv[1])
    print(json.dumps({"measure": measure, "learn": learn, "first": first_result}[job](*arguments)))
