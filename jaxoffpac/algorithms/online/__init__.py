"""What the algorithms that act in an environment share."""
