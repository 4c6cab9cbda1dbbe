"""The library's speed beside NumPy, plain JAX and Numba, on whatever JAX's default device is.

    uv run --group benchmarks python benchmarks/speed.py

It rewrites docs/speed-results.md and its plot. Run it on an idle Linux machine.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from common import save
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {"jaxoffpac": "jaxoffpac", "numba": "Numba", "jax": "Plain JAX", "numpy": "NumPy"}
TITLES = {"two_timescale": "Two time-scale", "dr_offpac": "DR-Off-PAC"}
USUAL_SEEDS = {"two_timescale": 1_024, "dr_offpac": 256}
SEEDS = 1, 32, 1_024, 16_384
SMALL, LARGE, THOUSAND_PAIRS = (64, 16), (640, 160), (250, 16)
# The headline ratios are medians over alternating rounds, since a shared machine's speed drifts.
ROUNDS = 5


def work(*job: Any) -> dict[str, float]:
    command = [sys.executable, Path(__file__).with_name("speed_worker.py"), json.dumps(job)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(job, found, file=sys.stderr, flush=True)
    return found


def timings(name: str) -> list[dict[str, Any]]:
    usual = USUAL_SEEDS[name]
    cases = [(SMALL, seeds) for seeds in SEEDS if seeds != usual]
    cases += [(SMALL, usual)] * ROUNDS + [(LARGE, usual)]
    jobs = [(each, *case) for case in cases for each in ("jaxoffpac", "numba", "jax")]
    jobs += [("numpy", SMALL, 1), ("numpy", LARGE, 1)]
    return [
        {"algorithm": name, "states": size[0], "seeds": seeds, "implementation": each}
        | work("measure", each, name, *size, seeds)
        for each, size, seeds in jobs
    ]


def agree(learned: dict[str, dict[str, float]]) -> bool:
    """Whether all gains are far from 0, and within four standard errors of the library's."""
    gain, error = learned["jaxoffpac"].values()
    return all(
        abs(other - gain) < 4 * np.hypot(error, spread) < gain / 4
        for other, spread in map(dict.values, learned.values())
    )


def plot(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        rates = table.loc[name, SMALL[0]].steps_per_second.unstack()
        rates["numpy"] = rates["numpy"].max()
        for each, label in LABELS.items():
            axes.loglog(rates.index, rates[each], "--" if each == "numpy" else "o-", label=label)
        axes.set(title=title, xlabel="seeds", ylabel="steps per second, over all seeds")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def page(table: pd.DataFrame, ratios: dict[str, float], learned: dict, hardware: str) -> str:
    def markdown(*rows: list[Any]) -> str:
        rows = rows[0], ["---"] * len(rows[0]), *rows[1:]
        return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)

    def by_case(column: str, style: str, scale: float = 1) -> str:
        wide = table[column].unstack()[list(LABELS)] / scale
        rows = [
            [TITLES[name], states, f"{seeds:,}", *(f"{x:{style}}" if x >= 0 else "" for x in row)]
            for (name, states, seeds), *row in wide.itertuples()
        ]
        return markdown(["Algorithm", "States", "Seeds", *LABELS.values()], *rows)

    gains = [
        [TITLES[name], *("{gain:.4f} ± {standard_error:.4f}".format(**x) for x in row.values())]
        for name, row in learned.items()
    ]
    parts = [
        "# Speed results",
        f"Written by `benchmarks/speed.py` on {hardware}.\n"
        "[Benchmarks](benchmarks.md#speed) has the method.",
        "![Steps per second against seeds](figures/speed.png)",
        markdown(["Comparison", "Result"], *([k, f"{v:,.2f}"] for k, v in ratios.items())),
        "## Thousand steps per second, over all seeds",
        by_case("steps_per_second", ",.1f", 1e3),
        "## Seconds of compilation",
        by_case("compile_seconds", ".1f"),
        "## Peak memory of the process, in MB",
        by_case("peak_megabytes", ",.0f"),
        "## What each implementation learns",
        "The exact gain over the uniform policy: its mean over seeds, and the standard error.",
        markdown(["Algorithm", *LABELS.values()], *gains),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    learned = {
        name: {each: work("learn", each, name, *SMALL, 16) for each in LABELS} for name in TITLES
    }
    table = pd.DataFrame([row for name in TITLES for row in timings(name)])
    table = table.groupby(["algorithm", "states", "seeds", "implementation"]).median()
    rates = table.steps_per_second

    def against(name: str, other: str) -> float:
        seeds = USUAL_SEEDS[name]
        theirs = rates[name, SMALL[0], 1 if other == "numpy" else seeds, other]
        return rates[name, SMALL[0], seeds, "jaxoffpac"] / theirs

    def library(name: str, size: tuple[int, int], seeds: int) -> dict[str, float]:
        return work("measure", "jaxoffpac", name, *size, seeds)

    adjoint, forward = (library(f"{m}_tables", THOUSAND_PAIRS, 8) for m in ("adjoint", "forward"))
    ac_dc = np.median([library("ac_dc", SMALL, 256)["steps_per_second"] for _ in range(ROUNDS)])
    first = [
        work("first", name, *SMALL, USUAL_SEEDS[name]) for name in TITLES for _ in range(ROUNDS)
    ]
    first = np.median(np.reshape([each["compile_seconds"] for each in first], (-1, ROUNDS)), 1)
    at_least = {
        "Two time-scale: times as fast as Numba": (against("two_timescale", "numba"), 1),
        "Two time-scale: times as fast as plain JAX": (against("two_timescale", "jax"), 4),
        "Two time-scale: times as fast as NumPy": (against("two_timescale", "numpy"), 300),
        "DR-Off-PAC: times as fast as Numba": (against("dr_offpac", "numba"), 1),
        "DR-Off-PAC: times as fast as plain JAX": (against("dr_offpac", "jax"), 3),
        "Adjoint mode: times as fast as forward, on 1,000 pairs": (
            adjoint["steps_per_second"] / forward["steps_per_second"],
            20,
        ),
        "Forward mode: times the critic state of adjoint": (
            forward["critic_numbers"] / adjoint["critic_numbers"],
            100,
        ),
    }
    at_most = {
        "DR-Off-PAC: times the time of an AC-DC step": (
            ac_dc / rates["dr_offpac", SMALL[0], 256, "jaxoffpac"],
            2,
        ),
        "Two time-scale: seconds to compile, with exact curves": (first[0], 3),
        "DR-Off-PAC: seconds to compile, with exact curves": (first[1], 3),
    }
    ratios = {name: value for name, (value, _) in (at_least | at_most).items()}
    targets = {f"{name} >= {goal}": value >= goal for name, (value, goal) in at_least.items()}
    targets |= {f"{name} <= {goal}": value <= goal for name, (value, goal) in at_most.items()}
    targets["all implementations learn the same"] = all(map(agree, learned.values()))

    cores, device = len(os.sched_getaffinity(0)), jax.devices()[0].device_kind
    hardware = f"{cores} cores, with JAX {jax.__version__} on the device `{device}`"
    (DOCS / "speed-results.md").write_text(page(table, ratios, learned, hardware), "utf-8")
    plot(table).savefig(DOCS / "figures" / "speed.png", dpi=110)
    save("speed", {"ratios": ratios}, targets)


if __name__ == "__main__":
    main()
