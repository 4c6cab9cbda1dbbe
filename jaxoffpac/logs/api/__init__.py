"""`improve`, `evaluate`, `compare` and `collect`. Each calls the stages below it in order."""
