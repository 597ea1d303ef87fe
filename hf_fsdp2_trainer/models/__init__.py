"""Building a model, its adapters and its 4-bit layers. Generation. Each family's quirks."""
