"""A run keeps the commit of the Hub model that it began with."""

import contextlib
from dataclasses import replace
from pathlib import Path

from transformers import TrainingArguments

from ..recipe.model_config import ModelConfig
from ..runtime import ranks
from ..runtime.console import say
from .folder import RunFolder
from .format import Checkpoint


def at_runs_revision(model: ModelConfig, args: TrainingArguments) -> ModelConfig:
    """Otherwise any commit to the model's repository, even to its README, would end the run. Collective."""
    if model.revision is not None:
        return model
    revision = ranks.on_main(lambda: _recorded(model.name, args))
    if revision is None:
        return model
    say(f"Using {model.name} at {revision}, as the run so far has. Set model.revision for another.")
    return replace(model, revision=revision)


def _recorded(name: str, args: TrainingArguments) -> str | None:
    if Path(name).expanduser().is_dir():
        return None
    folder, named = RunFolder(args.output_dir), args.resume_from_checkpoint
    places = [Path(named).expanduser(), folder.path / named] if isinstance(named, str | Path) else []
    origins = []
    for place in [*places, *map(folder.checkpoint, reversed(folder.steps()))]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # the resume reports damage
            origins.append(Checkpoint(place).run["model"])
    if (record := folder.record()).get("finished"):
        origins.append(record["run"]["model"])
    return next((origin.get("revision") for origin in origins if origin.get("name") == name), None)
