"""The critic equations, their solvers, the estimators and the exact oracles."""
