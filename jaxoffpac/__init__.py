"""Doubly robust off-policy and two time-scale actor-critic in JAX."""
