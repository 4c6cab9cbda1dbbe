"""From doubly robust scores to a policy, and how that policy is tested."""
