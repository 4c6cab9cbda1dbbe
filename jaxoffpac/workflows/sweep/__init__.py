"""Seeds by settings, in one compiled program."""

from jaxoffpac.workflows.sweep.devices import use_all_cores
from jaxoffpac.workflows.sweep.sweep import Interrupted, sweep

__all__ = ["Interrupted", "sweep", "use_all_cores"]
