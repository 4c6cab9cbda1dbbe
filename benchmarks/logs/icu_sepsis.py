"""`improve` on ICU-Sepsis logs of 20,000 episodes: true survival, and interval coverage."""

import numpy as np
import tyro
from tqdm import trange

import jaxoffpac as jo
from benchmarks.common import coverage, logged_return, save, true_return

SURVIVAL_LOGS, EPISODES = 10, 20_000


def main(logs: int = 100) -> None:
    problem = jo.problems.icu_sepsis()
    reports, values, from_all = [], [], []
    for seed in trange(logs):
        log = jo.read_log(jo.collect(problem, EPISODES, seed=seed))
        reports.append(jo.improve(log, gamma=1))
        values.append(true_return(problem, reports[-1].policy))
        if seed < SURVIVAL_LOGS:
            from_all.append(true_return(problem, jo.improve(log, gamma=1, all_data=True).policy))
    survival = {
        "clinicians": logged_return(problem),
        "first_10_logs": np.mean(values[:SURVIVAL_LOGS]),
        "first_10_logs_all_data": np.mean(from_all),
        "all_logs": np.mean(values),
        "worst_log": np.min(values),
    }
    intervals = coverage(reports, values, survival["clinicians"])
    targets = {
        "survival at least 0.81": survival["first_10_logs"] >= 0.81,
        "from all the data at least 0.82": survival["first_10_logs_all_data"] >= 0.82,
        "coverage at least 93%": intervals["value"]["coverage"] >= 0.93,
    }
    save("logs_icu_sepsis", {"survival": survival, "intervals": intervals}, targets)


if __name__ == "__main__":
    tyro.cli(main)
