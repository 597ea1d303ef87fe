"""Which checkpoint, and which commit of the model, a run starts from."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..recipe.model_config import ModelConfig
from ..runtime import ranks
from ..runtime.agreement import require_same
from ..runtime.console import say
from ..runtime.errors import UserError
from ..weights.exporter import has_result
from . import identity
from .comparison import compare, refuse_other_run
from .folder import RunFolder
from .format import Checkpoint


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    name: str | None = None
    """What the user gave as `resume_from_checkpoint`."""
    named: bool = False
    """`checkpoint` is that one, so the adjustable settings may change."""

    def check(self, run: identity.Run, args: TrainingArguments, data_size: int) -> None:
        if self.checkpoint is None:
            return
        where = self.checkpoint.folder
        refuse_other_run(self.checkpoint.run, run, where, args, data_size, checkpoint=where, named=self.named)
        if self.checkpoint.state["optimizer"] is None and not self.named:
            raise UserError(
                f"{where} holds only weights (save_only_model), so the run can't go on as it would have.\n"
                f"To go on with a new optimizer state, set training.resume_from_checkpoint={where}."
            )


def as_asked(wanted: Any, folder: RunFolder) -> Start:
    """`wanted` is the stock `resume_from_checkpoint`. Collective."""
    _require_same_start(wanted)
    if wanted and wanted is not True:
        return Start(_named(wanted, folder), str(wanted), named=True)
    checkpoint = folder.newest() if wanted else None
    if wanted and checkpoint is None:
        raise UserError(f"resume_from_checkpoint: {folder.path} holds no checkpoint.")
    return Start(checkpoint)


def where_it_got_to(folder: RunFolder, run: identity.Run, args: TrainingArguments, data_size: int) -> Start | None:
    """For a command that is run again. None if the run is finished. Collective."""
    record, name = ranks.on_main(folder.record), args.resume_from_checkpoint
    name = None if isinstance(name, bool | None) else str(name)
    _require_same_start(name)
    # A requeued job names the same checkpoint again, and must not lose what it did since.
    repeated = name is None or (record.get("named") == name and not compare(record["run"], run, folder.path))
    if repeated and record.get("finished") and ranks.on_main(lambda: has_result(folder.path)):
        steps = ranks.on_main(folder.steps)
        last = folder.checkpoint(steps[-1]) if steps else None
        refuse_other_run(record["run"], run, folder.path, args, data_size, checkpoint=last)
        say(f"This run is finished. Its result is in {folder.path}.")
        return None
    checkpoint = folder.newest() if repeated else None
    if name is not None and (checkpoint is None or compare(checkpoint.run, run, folder.path)):
        return as_asked(name, folder)
    return Start(checkpoint, name)


def _require_same_start(wanted: Any) -> None:
    """Ranks that set out from different checkpoints would mix up their collectives. Rank 0's path is the one used."""
    start = Path(wanted).name if wanted and wanted is not True else bool(wanted)
    require_same(lambda: {"resume_from_checkpoint": start}, "Resume all ranks from the same checkpoint.")


def may_resume(args: TrainingArguments) -> bool:
    return bool(args.resume_from_checkpoint) or any(Path(args.output_dir).glob("checkpoint-*"))


def _named(name: str | Path, folder: RunFolder) -> Checkpoint:
    def find() -> Path:
        for path in (Path(name).expanduser(), folder.path / name):
            if path.is_dir():
                return path
        there = ", ".join(sorted(each.name for each in folder.path.glob("*checkpoint-*/"))) or "none"
        raise UserError(f"resume_from_checkpoint: there is no folder {name}. {folder.path} has: {there}.")

    checkpoint = Checkpoint(ranks.on_main(find))
    checkpoint.verify()
    return checkpoint


def at_runs_revision(model: ModelConfig, args: TrainingArguments) -> ModelConfig:
    """A run keeps the Hub commit that it began with. Else any new one, even to a README, would end it. Collective."""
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
