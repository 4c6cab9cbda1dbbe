"""What the algorithms learn on finite MDPs, by exact evaluation."""
