"""The forward and backward passes of a packed step."""
