"""The studies behind the figures in the docs."""
