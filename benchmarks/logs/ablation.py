"""The true return of `improve`'s policy under each estimator, on the same logs.

    python -m benchmarks logs ablation [--cases NAME ...]

Intervals are Student's over the logs, and each estimator's lead over DR is paired. With `--cases`,
the others keep their stored figures.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import tyro
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxoffpac as jo
from benchmarks.common import RESULTS, save, true_return
from benchmarks.neural.logs import cartpole_log, play, trained
from tests.logs.families import COLUMNS, Customers

ESTIMATORS = "DR", "I", "II", "III"


def icu_sepsis(seed: int) -> Iterator[float]:
    """Survival, from 20,000 episodes and with tables."""
    problem = jo.problems.icu_sepsis()
    log = jo.read_log(jo.collect(problem, 20_000, seed=seed))
    return (true_return(problem, trained(log, 1, estimator=each)) for each in ESTIMATORS)


def cartpole(seed: int) -> Iterator[float]:
    """The return in Gymnasium, from 100,000 steps and with networks."""
    log = jo.read_log(cartpole_log(seed))
    policies = (trained(log, 0.99, estimator=each, seed=seed) for each in ESTIMATORS)
    return (play("CartPole-v1", each.act, 20).sum(0).mean() for each in policies)


def confounded(seed: int) -> Iterator[float]:
    """The share of the possible gain, where the outcome model sees nothing but the action."""
    world, rng = Customers(world=100 + seed, confounding=1.5), np.random.default_rng(seed)
    frame, fresh = (world.play(world.logger, rows, 1, rng) for rows in (3_000, 20_000))
    log, means = jo.read_log(frame, one_step=True, features=COLUMNS), world.means(fresh)
    means -= np.sum(world.logger(fresh) * means, 1, keepdims=True)
    actions = FunctionTransformer(lambda inputs: inputs[:, -means.shape[1] :])
    for each in ESTIMATORS:
        policy = trained(log, 1, make_pipeline(actions, Ridge()), estimator=each, hidden=())
        probs = np.column_stack([*policy.probabilities(fresh[COLUMNS]).values()])
        yield np.sum(probs * means) / means.max(1).sum()


CASES: dict[str, tuple[Callable[[int], Iterator[float]], int]] = {
    "confounded": (confounded, 10),
    "icu_sepsis": (icu_sepsis, 4),
    "cartpole": (cartpole, 3),
}


def with_interval(values: pd.Series) -> list[float]:
    reach = stats.t.ppf(0.975, len(values) - 1) * values.sem()
    return [values.mean(), values.mean() - reach, values.mean() + reach]


def study(name: str) -> dict[str, Any]:
    case, logs = CASES[name]
    runs = pd.DataFrame([[*case(seed)] for seed in range(logs)], columns=ESTIMATORS)
    print(name, runs, sep="\n", flush=True)
    return {
        "logs": logs,
        "return": {each: with_interval(runs[each]) for each in ESTIMATORS},
        "lead_over_DR": {each: with_interval(runs[each] - runs.DR) for each in ESTIMATORS[1:]},
        "runs": runs.to_dict("list"),
    }


def main(cases: tuple[str, ...] = tuple(CASES)) -> None:
    fresh, stored = {name: study(name) for name in cases}, RESULTS / "logs_ablation.json"
    results = (json.loads(stored.read_bytes()) if stored.exists() else {}) | fresh
    save("logs_ablation", {name: results[name] for name in CASES if name in results}, {})


if __name__ == "__main__":
    tyro.cli(main)
