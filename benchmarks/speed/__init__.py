"""The training loops beside other implementations."""
