"""`hf-fsdp2 train`."""

from pathlib import Path

from ..recipe.loading import Recipe
from ..runtime import console
from ..trainer.core import FSDP2Trainer


def run(recipe: Recipe) -> int:
    trainer = FSDP2Trainer.from_recipe(recipe, _load_late=True)
    if trainer.run_to_end():
        what = "adapter" if hasattr(trainer.model, "get_base_model") else "model"
        console.say(f"Done. The {what} is in {Path(trainer.args.output_dir)}", style="bold")
    return 0
