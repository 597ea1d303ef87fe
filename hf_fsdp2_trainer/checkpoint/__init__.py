"""A run's output folder: when to save, the format, and what a resume compares."""
