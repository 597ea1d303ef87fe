"""Examples to the batches of one rank."""
