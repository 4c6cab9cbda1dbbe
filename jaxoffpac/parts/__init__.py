"""Policies, approximators, problems and logged data."""
