"""Files, data sets and Python objects to raw rows."""
