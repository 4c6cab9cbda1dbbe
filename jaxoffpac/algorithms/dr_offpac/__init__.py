"""Doubly robust off-policy actor-critic (Xu, Yang, Wang and Liang, ICML 2021)."""

from jaxoffpac.algorithms.dr_offpac.algorithm import DROffPAC

__all__ = ["DROffPAC"]
