"""JAX environments: the user's own, and one adapter for each library."""

from jaxoffpac.problems.environments.actions import Choices
from jaxoffpac.problems.environments.environment import Environment

__all__ = ["Choices", "Environment"]
