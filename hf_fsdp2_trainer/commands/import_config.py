"""`hf-fsdp2 import`: a LLaMA-Factory or Axolotl file, printed as a recipe."""

from ..importing.translation import recipe_text


def run(config: str) -> int:
    print(recipe_text(config), end="")
    return 0
