"""Networks on logs: their gradients, policies and intervals."""
