"""Dry runs of the trainer, on fake tensors."""
