"""What they learn in environments."""
