"""Training rows that are read while training. Rank 0 reads and shuffles them, and all ranks tokenise."""
