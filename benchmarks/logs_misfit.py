"""How often a report is trusted and wrong where the confounding is not linear, by learner."""

import numpy as np
from common import save
from logs_families import COLUMNS, Customers

import jaxoffpac as jo

# The check's limits were chosen on worlds below this.
FIRST_WORLD, LOGS = 200, 60


def verdict(seed: int, confounding: float, learner: str) -> tuple[bool, bool, bool]:
    world, rng = Customers(FIRST_WORLD + seed, confounding=confounding), np.random.default_rng(seed)
    rows, people = (world.play(world.logger, size, 1, rng) for size in (world.episodes, 100_000))
    log = jo.read_log(rows[[*COLUMNS, "action", "reward"]], one_step=True, features=COLUMNS)
    report = jo.evaluate(log, always=0, learner=learner)
    missed = not report.value.low <= world.means(people)[:, 0].mean() <= report.value.high
    return missed, any("both miss" in text for text in report.warnings), missed and report.trusted


if __name__ == "__main__":
    found = {}
    for learner in "linear", "auto":
        for strength, confounding in {"mild": 0.4, "strong": 1.5}.items():
            shares = np.mean([verdict(seed, confounding, learner) for seed in range(LOGS)], 0)
            names = "missed", "flagged", "trusted and missed"
            found[f"{learner}, {strength}"] = dict(zip(names, shares, strict=True))
    alarms = max(found[f"auto, {strength}"]["flagged"] for strength in ("mild", "strong"))
    save("logs_misfit", found, {"the default learner is flagged in at most 5%": alarms <= 0.05})
