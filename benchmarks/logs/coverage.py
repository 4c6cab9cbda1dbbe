"""How often `evaluate`'s 95% intervals hold the truth, for the optimal policy on uniform logs."""

import numpy as np
import tyro
from tqdm import trange

import jaxoffpac as jo
from benchmarks.common import coverage, logged_return, save, true_return

EPISODES = {"FrozenLake-v1": 5_000, "garnet:50,4,4": 200}


def main(logs: int = 200) -> None:
    results = {}
    for name, episodes in EPISODES.items():
        problem = jo.problems.load(name)
        policy = np.asarray(jo.oracles.optimal_policy(problem))
        played = (jo.collect(problem, episodes, seed=seed) for seed in trange(logs, desc=name))
        reports = [jo.evaluate(log, policy, gamma=problem.gamma) for log in played]
        value = true_return(problem, policy)
        found = coverage(reports, [value] * logs, logged_return(problem))
        results[name] = {"episodes": episodes, "true_value": value, **found}
    targets = {
        f"{name}: coverage at least 93%": found["value"]["coverage"] >= 0.93
        for name, found in results.items()
    }
    save("logs_coverage", results, targets)


if __name__ == "__main__":
    tyro.cli(main)
