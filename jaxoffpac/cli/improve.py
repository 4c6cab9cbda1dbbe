"""`jaxoffpac improve`."""

import sys
from pathlib import Path

import tyro

from jaxoffpac.parts.logs import Layout, read_log
from jaxoffpac.results import folders
from jaxoffpac.workflows.improve import Training, improve


def run(
    log: tyro.conf.Positional[Path],
    gamma: float,
    layout: Layout,
    training: Training,
    out: Path | None = None,
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False,
) -> None:
    """Learn a better policy from a log, and test it on held-out episodes.

    Args:
        log: A CSV, TSV, Parquet or HDF5 file, or a local Minari dataset.
        gamma: The discount, from 0 to 1.
        out: The folder for the policy and reports. Default: a new one under runs/.
        overwrite: Replace earlier results in that folder.
    """
    out = out or folders.unused_folder("improve")
    folders.check_writable(out, overwrite)
    data = read_log(log, **vars(layout))
    report = improve(data, gamma=gamma, progress=sys.stderr.isatty(), **vars(training))
    report.save(out, overwrite)
    print(f"{report}\n\nSaved in {out}. Open {out / 'report.html'} for the full report.")
