"""Rows to conversations to tokens to steps to micro-batches. Knows nothing of FSDP."""
