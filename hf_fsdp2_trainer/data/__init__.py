"""Rows to micro-batches, through `read`, `chat`, `media`, `cache` and `batch` in that order."""
