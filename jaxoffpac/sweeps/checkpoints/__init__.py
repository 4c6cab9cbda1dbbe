"""Saving a sweep as it runs, and resuming it if it is still the same sweep."""
