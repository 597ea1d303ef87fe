"""A LLaMA-Factory or Axolotl file, as a recipe."""
