"""`hf-fsdp2 train`."""

import shlex
from pathlib import Path

from ..recipe.loading import Recipe
from ..runtime import console
from ..trainer.core import FSDP2Trainer


def run(recipe: Recipe) -> int:
    trainer = FSDP2Trainer.from_recipe(recipe, _load_late=True)
    if trainer.run_to_end():
        what = "adapter" if hasattr(trainer.model, "get_base_model") else "model"
        console.say("\n".join(["Next, you can run:", *_next_commands(recipe, trainer.args.output_dir, what)]))
        console.say(f"Done. The {what} is in {Path(trainer.args.output_dir)}", style="bold")
    return 0


def _next_commands(recipe: Recipe, folder: str, what: str) -> list[str]:
    out = f"./{Path(folder)}" if folder.startswith("-") else str(Path(folder))
    commands = [["report", out]]
    if recipe.data.eval is not None:  # The recipe that the run wrote has the overrides too.
        unpinned = ["model.revision=null"] * bool(recipe.model.revision)
        commands.append(["evaluate", f"{out}/recipe.yaml", f"model.name={out}", *unpinned])
    if what == "adapter":
        commands.append(["export", out, f"{out}-merged", "--merge"])
    return [f"  hf-fsdp2 {shlex.join(command)}" for command in commands]
