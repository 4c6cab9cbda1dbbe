"""How often `evaluate`'s 95% intervals hold the truth, for the optimal policy on uniform logs.

Coverage over 200 logs has a standard error of 1.5 points, so FrozenLake, whose first 200 fall
short, has ten sets of 200.
"""

import numpy as np
from common import coverage, logged_return, save, true_return
from tqdm import trange

import jaxoffpac as jo

SET = 200
LOGS_AND_EPISODES = {"FrozenLake-v1": (2_000, 5_000), "garnet:50,4,4": (200, 200)}


def main() -> None:
    results = {}
    for name, (count, episodes) in LOGS_AND_EPISODES.items():
        problem = jo.problems.load(name)
        policy = np.asarray(jo.oracles.optimal_policy(problem))
        logs = (jo.collect(problem, episodes, seed=seed) for seed in trange(count, desc=name))
        reports = [jo.evaluate(log, policy, gamma=problem.gamma) for log in logs]
        value = true_return(problem, policy)
        found = coverage(reports, [value] * count, logged_return(problem))
        hits = [report.value.low <= value <= report.value.high for report in reports]
        found["value"]["coverage_by_set"] = np.reshape(hits, (-1, SET)).mean(1).tolist()
        results[name] = {"episodes": episodes, "true_value": value, **found}
    targets = {
        f"{name}: coverage from 92% to 98%": 0.92 <= found["value"]["coverage"] <= 0.98
        for name, found in results.items()
    }
    save("logs_coverage", results, targets)


if __name__ == "__main__":
    main()
