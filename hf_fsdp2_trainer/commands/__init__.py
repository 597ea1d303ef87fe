"""One module for each `hf-fsdp2` command, each with a `run` that returns the exit code."""
