"""The time and memory of the whole `jaxoffpac improve` command on ICU-Sepsis logs in CSV.

The logs have 20,000 episodes, a million rows and ten million. Run it on an idle Linux machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import save

EPISODES = {"20,000 episodes": 20_000, "1 million rows": 109_000, "10 million rows": 1_090_000}


def measure(*words: object) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "jaxoffpac", *map(str, words)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return {
        "wall_seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gigabytes": usage.ru_maxrss * 1024 / 1e9,
    }


def main() -> None:
    results = {}
    for name, episodes in EPISODES.items():
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log.csv")
            measure("collect", "icu-sepsis", "--episodes", episodes, "--out", log)
            results[name] = measure("improve", log, "--gamma", 1, "--out", Path(folder, "run"))
    usual, small, large = results.values()
    targets = {
        "20,000 episodes in under 20 s": usual["wall_seconds"] < 20,
        "growth no faster than the rows": all(large[key] <= 10 * small[key] for key in small),
        "under 4 GB": large["peak_gigabytes"] < 4,
    }
    save("logs_scale", results, targets)


if __name__ == "__main__":
    main()
