"""`FSDP2Trainer` and the parts of it that know of `transformers.Trainer`."""
