"""Spreading a model over the ranks. Knows nothing of `Trainer`."""
