"""Whole jobs: sweeping, and improving or evaluating a policy from a log."""
