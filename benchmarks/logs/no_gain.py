"""How often `improve` claims a gain where there is none to be had.

Shuffling the actions among each state's rows leaves a real log whose actions do nothing.
"""

import numpy as np
from tqdm import trange

import jaxoffpac as jo
from benchmarks.common import save

LOGS_AND_EPISODES = {
    "garnet:50,4,4": (60, 200),
    "FrozenLake-v1": (60, 5_000),
    "icu-sepsis": (30, 5_000),
}


def main() -> None:
    results = {}
    for name, (logs, episodes) in LOGS_AND_EPISODES.items():
        problem, reports = jo.problems.load(name), []
        for seed in trange(logs, desc=name):
            rows = jo.collect(problem, episodes, seed=seed)
            shuffle = np.random.default_rng([seed, 1]).permutation
            rows["action"] = rows.groupby("state").action.transform(shuffle)
            reports.append(jo.improve(rows, gamma=problem.gamma))
        results[name] = {
            "logs": logs,
            "episodes": episodes,
            "gain_claimed": np.mean([report.gain_established for report in reports]),
            "interval_above_0": np.mean([report.gain.low > 0 for report in reports]),
        }
    targets = {f"{name}: at most 5%": r["gain_claimed"] <= 0.05 for name, r in results.items()}
    save("logs_no_gain", results, targets)


if __name__ == "__main__":
    main()
