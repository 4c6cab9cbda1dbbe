"""Doubly robust off-policy and two time-scale actor-critic in JAX."""

from jaxoffpac.algorithms.ace import ACE
from jaxoffpac.algorithms.base import Algorithm
from jaxoffpac.algorithms.decoupled import Decoupled
from jaxoffpac.algorithms.dr_offpac import DROffPAC
from jaxoffpac.algorithms.two_timescale import TwoTimescale
from jaxoffpac.errors import InputError
from jaxoffpac.maths import average_reward, oracles
from jaxoffpac.maths.assumptions import check_assumptions
from jaxoffpac.parts import problems
from jaxoffpac.parts.approximators import Given
from jaxoffpac.parts.bases import RandomFourier, TileCoding
from jaxoffpac.parts.environments import Environment
from jaxoffpac.parts.experience import Experience
from jaxoffpac.parts.logs import read_log
from jaxoffpac.parts.logs.collecting import collect
from jaxoffpac.parts.mdp import FiniteMDP
from jaxoffpac.parts.networks import MLP
from jaxoffpac.parts.noise import draw_noise
from jaxoffpac.parts.transitions import Transitions
from jaxoffpac.results.policy_files import load_policy
from jaxoffpac.results.sweep_result import SweepResult
from jaxoffpac.workflows.evaluate import evaluate
from jaxoffpac.workflows.improve import improve
from jaxoffpac.workflows.sweep import Interrupted, sweep, use_all_cores

__all__ = [
    "ACE",
    "MLP",
    "Algorithm",
    "DROffPAC",
    "Decoupled",
    "Environment",
    "Experience",
    "FiniteMDP",
    "Given",
    "InputError",
    "Interrupted",
    "RandomFourier",
    "SweepResult",
    "TileCoding",
    "Transitions",
    "TwoTimescale",
    "average_reward",
    "check_assumptions",
    "collect",
    "draw_noise",
    "evaluate",
    "improve",
    "load_policy",
    "oracles",
    "problems",
    "read_log",
    "sweep",
    "use_all_cores",
]
