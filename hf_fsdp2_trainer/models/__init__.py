"""Building models, LoRA, attention and the loss."""
