"""DR-Off-PAC on an `Environment`: it acts, remembers, and learns from what it remembers."""
