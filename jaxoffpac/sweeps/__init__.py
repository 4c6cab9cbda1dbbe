"""Seeds by settings, in one compiled program."""

from jaxoffpac.sweeps.devices import use_all_cores
from jaxoffpac.sweeps.interrupts import Interrupted
from jaxoffpac.sweeps.sweep import sweep

__all__ = ["Interrupted", "sweep", "use_all_cores"]
