"""Two time-scale actor-critic for average reward (Wu, Zhang, Xu and Gu, NeurIPS 2020)."""

from jaxoffpac.algorithms.two_timescale.algorithm import TwoTimescale

__all__ = ["TwoTimescale"]
