"""The part of the trainer that picks a checkpoint, checks that it is this run's, and reads it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers

from ..checkpoint import identity, state
from ..checkpoint.folder import RunFolder
from ..checkpoint.format import OPTIMIZER, RANDOM, RANDOM_AHEAD, WEIGHTS, Checkpoint
from ..runtime import ranks
from ..runtime.console import say, warn
from ..runtime.errors import UserError
from ..runtime.watchdog import Watchdog
from ..weights.load import Targets
from ..weights.shards import model_tensors


class Resuming(transformers.Trainer):
    sharded: Any
    tuned: Any
    _learning_rates: Mapping[Any, float]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._brought = {"optimizer": self.optimizer is not None, "scheduler": self.lr_scheduler is not None}
        self._watchdog = Watchdog(self.args.ddp_timeout)
        self._run: identity.Run = {}
        self._resumed: Checkpoint | None = None
        self._random_ahead: dict[str, torch.Tensor] = {}
        self._random_to_restore: list[dict[str, torch.Tensor]] = []
        self._epoch = 0
        self._epoch_began = 0
        """The steps that were done before this epoch."""

    def _carried_state(self) -> dict[str, Any]:
        """JSON that a subclass wants back after a resume. Called on every rank; rank 0's is kept."""
        return {}

    def _restore_carried(self, state: dict[str, Any]) -> None:
        """Called before the first step of a resumed run."""

    def _adjustable_settings(self) -> dict[str, Any]:
        """Settings that a resume may change only if the checkpoint is named."""
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # accelerate wraps it
        settings = identity.describe_schedule(
            self.args,
            optimizer if self._brought["optimizer"] else None,
            self.lr_scheduler if self._brought["scheduler"] else None,
        )
        return settings | {"model.learning_rates": dict(self._learning_rates)}

    def _describe_run(self) -> identity.Run:
        def describe() -> identity.Run:
            hints: dict[str, Any] = {}
            if self.tuned is None:
                data = identity.describe_dataset(self.train_dataset, self.args)
            else:
                data, hints = identity.describe_tuned_data(self.tuned)
            model = identity.describe_config(self.sharded.source) | identity.describe_trained(self.model)
            seeds = {"training.seed": self.args.seed, "training.data_seed": self.args.data_seed}
            return identity.as_json(
                {
                    "model": identity.describe_model(self.model, self.sharded.source),
                    "fixed": model | data | seeds,
                    "adjustable": self._adjustable_settings(),
                    "hints": hints,
                }
            )

        return ranks.on_main(describe)

    def _reading(self) -> AbstractContextManager[None]:
        return self._watchdog.watching(lambda: "while reading a checkpoint")

    def _find_named(self, name: str | Path, folder: RunFolder) -> Checkpoint:
        def find() -> Path:
            for path in (Path(name).expanduser(), folder.path / name):
                if path.is_dir():
                    return path
            there = ", ".join(sorted(each.name for each in folder.path.glob("*checkpoint-*/"))) or "none"
            raise UserError(f"resume_from_checkpoint: there is no folder {name}. {folder.path} has: {there}.")

        checkpoint = Checkpoint(ranks.on_main(find))
        with self._reading():
            checkpoint.verify()
        return checkpoint

    def _refuse_other_run(self, checkpoint: Checkpoint, *, named: bool) -> None:
        where = checkpoint.folder
        identity.refuse_other_run(checkpoint.run, self._run, where, self.args, checkpoint=where, named=named)
        if checkpoint.state["optimizer"] is None and not named:
            raise UserError(
                f"{where} holds only weights (save_only_model), so the run can't go on as it would have.\n"
                f"To go on with a new optimizer state, set training.resume_from_checkpoint={where}."
            )

    def _checkpoint_at(self, path: str | Path) -> Checkpoint:
        if self._resumed is not None and self._resumed.folder == Path(path):
            return self._resumed
        checkpoint = Checkpoint(path)
        with self._reading():
            checkpoint.verify()
        return checkpoint

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        checkpoint = self._checkpoint_at(resume_from_checkpoint)
        saved = ranks.together(lambda: checkpoint.tensors(WEIGHTS))
        tensors = model_tensors(self.model)
        if unknown := [name for name in saved if name not in tensors]:
            raise UserError(f"{checkpoint.folder} holds {unknown[0]}, which this model does not have.")
        with self._reading():
            self.sharded.load(skip=set(saved))
            targets = Targets(self.model, only=saved)
            ranks.together(lambda: targets.read_own_rows(targets.checked(saved, str(checkpoint.folder))))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _init_training_state(
        self,
        max_steps: int,
        steps_per_epoch: int,
        epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        if self._resumed is None:
            return position
        saved = self._resumed.state
        # Otherwise the checkpoint's intervals would win over the ones asked for.
        self.state.compute_steps(self.args, max_steps)
        self.state.train_batch_size = self._train_batch_size
        if saved["best"] is not None:
            best = self._resumed.folder.with_name(saved["best"])
            self.state.best_model_checkpoint = str(best) if ranks.on_main(best.is_dir) else None
        say(f"Resuming from {self._resumed.folder}, after step {saved['step']} of {max_steps}.")
        epoch, steps = saved["position"]["epoch"], saved["position"]["steps"]
        return epoch, 0 if self.args.ignore_data_skip else steps * self.args.gradient_accumulation_steps

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        saved = self._checkpoint_at(checkpoint)
        old, new = saved.run["adjustable"], self._run["adjustable"]
        changes = identity.differences(old, new)
        for change in changes:
            say(f"From here on: {change}.")
        state.restore_schedule(self.optimizer, self.lr_scheduler, saved.state["schedule"], changed=bool(changes))
        if saved.state["optimizer"] is None or old["training.optim"] != new["training.optim"]:
            warn(f"{saved.folder} has no state for this optimizer, which starts afresh.")
            return
        with self._reading():
            ranks.together(
                lambda: state.restore_optimizer(
                    self.model,
                    self.optimizer,
                    saved.state["optimizer"],
                    saved.tensors(OPTIMIZER),
                    saved.tensors(WEIGHTS),
                )
            )

    def _load_scaler(self, checkpoint: str | None) -> None:
        scaler = getattr(self.accelerator, "scaler", None)
        if checkpoint and scaler is not None and (saved := self._checkpoint_at(checkpoint).state["scaler"]):
            scaler.load_state_dict(saved)

    def _saved_random(self, kind: str) -> dict[str, torch.Tensor]:
        assert self._resumed is not None
        theirs = self._resumed.tensors(f"{kind}{ranks.rank() % self._resumed.state['ranks']}/")
        return {name: each.whole() for name, each in theirs.items()}

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Called before an epoch's first batch or, in mid-epoch, after the first step's batches."""
        if self._random_to_restore:
            state.restore_random(self._random_to_restore[-1], self.args.device)
        self._random_to_restore = []

    def _before_fetch(self) -> None:
        """The loader is a batch ahead of the save. A dataset or collator that draws has to draw the same."""
        if self._random_to_restore:
            state.restore_random(self._random_to_restore.pop(0), self.args.device)
        self._random_ahead = state.random_state(torch.device("cpu"))

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        self._epoch, self._epoch_began = epoch, self.state.global_step
        if hasattr(loader := kwargs["train_dataloader"], "before_fetch"):
            loader.before_fetch = self._before_fetch
        if self._resumed is not None and epoch == kwargs["epochs_trained"]:
            saved = self._resumed.state
            # The stock loop would train one step more.
            if self.state.global_step >= self.state.max_steps:
                self.control.should_training_stop = True
                return
            self._epoch_began -= kwargs["steps_trained_in_current_epoch"] // self.args.gradient_accumulation_steps
            self._restore_progress(saved)
        super()._run_epoch(epoch=epoch, **kwargs)

    def _restore_progress(self, saved: dict[str, Any]) -> None:
        """So that the next log line covers the steps since the last one, as it would have."""
        losses = saved["unlogged_loss"]
        mean = sum(losses) / len(losses)
        self._tr_loss.fill_(losses[ranks.rank()] if len(losses) == ranks.world_size() else mean)
        self._total_loss_scalar -= mean
        self._globalstep_last_logged = saved["last_logged_step"]
        self._random_to_restore = [each for each in map(self._saved_random, (RANDOM_AHEAD, RANDOM)) if each]
        self._restore_carried(saved["carried"])
