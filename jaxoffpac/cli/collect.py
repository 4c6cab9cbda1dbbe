"""`jaxoffpac collect`."""

from pathlib import Path

import tyro

from jaxoffpac.logs.api.collect import collect
from jaxoffpac.logs.reading.table_writer import check_table_path, write_table


def run(
    problem: tyro.conf.Positional[str],
    episodes: int,
    out: Path,
    seed: int = 0,
    max_steps: int | None = None,
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False,
) -> None:
    """Write a log of random actions, or for icu-sepsis of the clinicians' policy.

    Args:
        problem: A bundled problem, a Gymnasium id or an MDP file.
        episodes: How many to play.
        out: The log to write: .csv, .tsv or .parquet.
        seed: The same seed gives the same log.
        max_steps: Where to truncate an episode. By default an environment's own limit; without
            one 1,000 steps, or 100 for a problem that never terminates.
        overwrite: Replace an existing file.
    """
    check_table_path(out, overwrite, Path(problem))
    frame = collect(problem, episodes, seed=seed, max_steps=max_steps)
    write_table(frame, out, overwrite)
    print(f"Wrote {len(frame):,} rows of {episodes:,} episodes to {out}")
