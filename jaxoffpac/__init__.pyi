# The public names. `__init__.py` reads this file, and imports each name when it is first used.

from jaxoffpac import problems
from jaxoffpac.algorithms.ace import ACE
from jaxoffpac.algorithms.base import Algorithm, count, number, static
from jaxoffpac.algorithms.baselines import DQN, PPO, SAC, TD3BC
from jaxoffpac.algorithms.decoupled import Decoupled
from jaxoffpac.algorithms.dr_offpac import DROffPAC
from jaxoffpac.algorithms.dr_offpac.settings import Given
from jaxoffpac.algorithms.reinforce import Reinforce
from jaxoffpac.algorithms.two_timescale import TwoTimescale
from jaxoffpac.backend.noise import draw_noise
from jaxoffpac.errors import InputError
from jaxoffpac.logs.api.collect import collect
from jaxoffpac.logs.api.compare import compare
from jaxoffpac.logs.api.evaluate import evaluate
from jaxoffpac.logs.api.improve import improve
from jaxoffpac.logs.policies.files import load_policy
from jaxoffpac.logs.reading.assembly import read_log
from jaxoffpac.models.bases import RandomFourier, TileCoding
from jaxoffpac.models.networks import MLP
from jaxoffpac.models.structured import Structured
from jaxoffpac.problems import average_reward, oracles
from jaxoffpac.problems.assumptions import check_assumptions
from jaxoffpac.problems.environments import Choices, Environment
from jaxoffpac.problems.experience import Experience
from jaxoffpac.problems.mdp import FiniteMDP
from jaxoffpac.problems.transitions import Transitions
from jaxoffpac.sweeps import Interrupted, sweep, use_all_cores, use_deterministic_ops
from jaxoffpac.sweeps.accelerator import check_accelerator
from jaxoffpac.sweeps.results.result import SweepResult
from jaxoffpac.sweeps.train import train

__all__ = [
    "ACE",
    "DQN",
    "MLP",
    "PPO",
    "SAC",
    "TD3BC",
    "Algorithm",
    "Choices",
    "DROffPAC",
    "Decoupled",
    "Environment",
    "Experience",
    "FiniteMDP",
    "Given",
    "InputError",
    "Interrupted",
    "RandomFourier",
    "Reinforce",
    "Structured",
    "SweepResult",
    "TileCoding",
    "Transitions",
    "TwoTimescale",
    "average_reward",
    "check_accelerator",
    "check_assumptions",
    "collect",
    "compare",
    "count",
    "draw_noise",
    "evaluate",
    "improve",
    "load_policy",
    "number",
    "oracles",
    "problems",
    "read_log",
    "static",
    "sweep",
    "train",
    "use_all_cores",
    "use_deterministic_ops",
]
