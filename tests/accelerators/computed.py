"""The runs that are computed both as on a CPU and as on a TPU."""

from tests.release import cases

# Lanes; inverses of features' covariances; cosines and networks.
NAMES = "two-timescale-linear", "dr-lstd-log", "dr-continuous"


def outcomes():
    return {name: cases.outcome(cases.run(name)).tolist() for name in NAMES}
