"""The mesh, FSDP units, recomputation and offload. Knows nothing of `Trainer`."""
