"""What is kept and shown of a run: the scored answers of `evaluate`, and the page of `report`. It imports no torch."""
