"""From nuisances to doubly robust scores, intervals, subgroups and sensitivity."""
