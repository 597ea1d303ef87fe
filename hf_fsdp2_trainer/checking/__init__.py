"""Proving a machine or a cluster before a long run. Each check is collective, and gives all ranks one finding."""
