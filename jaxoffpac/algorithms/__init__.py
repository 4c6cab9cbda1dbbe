"""One module per algorithm: its settings, its state, `init` and `step`."""
