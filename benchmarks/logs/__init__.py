"""The intervals, verdicts and policies that logs give."""
