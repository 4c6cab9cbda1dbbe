"""Algorithms by problems by settings by seeds, through one compiled loop."""

from jaxoffpac.sweeps.devices import use_all_cores, use_deterministic_ops
from jaxoffpac.sweeps.interrupts import Interrupted
from jaxoffpac.sweeps.sweep import sweep

__all__ = ["Interrupted", "sweep", "use_all_cores", "use_deterministic_ops"]
