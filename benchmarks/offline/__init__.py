"""What they learn from fixed data sets of an environment, by true returns."""
