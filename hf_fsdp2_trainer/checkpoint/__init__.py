"""Weights on disk: loading, checkpoints and export."""
