"""The half of the trainer that holds the output folder, saves, and stops on request."""

import contextlib
import copy
import dataclasses
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from .. import ranks
from ..checkpoint import contents, identity, state, trackers
from ..checkpoint.export import has_result
from ..checkpoint.folder import RunFolder
from ..checkpoint.format import RUN, STATE, TRAINER_STATE, Checkpoint
from ..checkpoint.hub import upload
from ..checkpoint.model_files import Files, to_json
from ..checkpoint.saving import Saver, own_pieces
from ..console import say
from ..errors import Failure, Stopped, UserError
from .resuming import Resuming
from .stopping import StopRequest, Watchdog


class Checkpointing(Resuming):
    def __init__(self, *args: Any, save_every_minutes: float | None = None, **kwargs: Any) -> None:
        if save_every_minutes is not None and not save_every_minutes > 0:
            raise UserError(f"save_every_minutes must be above 0, or None for off, not {save_every_minutes}.")
        super().__init__(*args, **kwargs)
        if self.args.enable_jit_checkpoint:
            raise UserError(
                "training.enable_jit_checkpoint: a SIGTERM always saves here. Remove the setting."
            )
        if self.args.save_on_each_node:
            raise UserError(
                "training.save_on_each_node: all ranks write one checkpoint, so output_dir must be on a "
                "shared file system. Remove the setting."
            )
        self.save_every_minutes = save_every_minutes
        self._folder = RunFolder(self.args.output_dir)
        self._saver: Saver | None = None
        self._stop = StopRequest()
        self._stopping = 0
        """The signal that the ranks have agreed to stop on."""
        self._watchdog = Watchdog(self.args.ddp_timeout, self._whereabouts)
        self._start: tuple[Checkpoint | None, str | None] | None = None
        """What `run_to_end` has picked, and the name that the user gave."""
        self._base: contents.Base | None = None
        self._saved_step = self._seen_step = 0
        self._save_is_due = self._epoch_is_over = False

    def run_to_end(self) -> bool:
        """Train from wherever `output_dir` got to, and write the result. False if that was done already."""
        with self._holding(None):
            record, name = ranks.on_main(self._folder.record), self.args.resume_from_checkpoint
            name = None if isinstance(name, bool | None) else str(name)
            # A requeued job names the same checkpoint again, and must not lose what it did since.
            repeated = name is None or (
                record.get("named") == name and identity.is_same(record["run"], self._run)
            )
            if repeated and record.get("finished") and ranks.on_main(lambda: has_result(self._folder.path)):
                newest = ranks.on_main(
                    lambda: [self._folder.checkpoint(step) for step in self._folder.steps()][-1:]
                )
                where = self._folder.path
                identity.refuse_other_run(
                    record["run"],
                    self._run,
                    where,
                    self.args,
                    checkpoint=next(iter(newest), None),
                    named=False,
                )
                say(f"This run is finished. Its result is in {where}.")
                return False
            checkpoint = self._folder.newest() if repeated else None
            if name is not None and (checkpoint is None or not identity.is_same(checkpoint.run, self._run)):
                checkpoint, repeated = self._find_named(name, self._folder), False
            self._named, self._start = not repeated, (checkpoint, name)
            self.train()
            self._folder.check_lock()
            self.save_model()
            ranks.on_main(lambda: self._folder.write_record(self._folder.record() | {"finished": True}))
        return True

    @contextlib.contextmanager
    def _holding(self, trial: Any) -> Iterator[None]:
        """Lock the output folder and listen for signals, unless an outer call has."""
        if self._saver is not None:
            yield
            return
        self._folder = RunFolder(self._get_output_dir(trial))
        with self._stop.listening(), self._folder.claimed():
            self._run = self._describe_run()
            self._saver = Saver(self.args.ddp_timeout)
            try:
                yield
            except Exception:
                self._saver.wait()  # whatever went wrong, a checkpoint that is under way is still good
                raise
            finally:
                self._saver.close()
                self._saver = self._start = self._resumed = self._base = None

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._holding(trial):
            self._start = self._start or self._pick(resume_from_checkpoint)
            self._resumed = checkpoint = self._start[0]
            if checkpoint is not None:
                self._refuse_other_run(checkpoint, named=self._named)
            with trackers.continued(checkpoint.state["trackers"] if checkpoint else {}):
                return super().train(checkpoint and str(checkpoint.folder), trial, *args, **kwargs)

    def _pick(self, wanted: Any) -> tuple[Checkpoint | None, str | None]:
        wanted = self.args.resume_from_checkpoint if wanted is None else wanted
        self._named = bool(wanted) and wanted is not True
        if self._named:
            return self._find_named(wanted, self._folder), str(wanted)
        checkpoint = self._folder.newest() if wanted else None
        if wanted and checkpoint is None:
            raise UserError(f"resume_from_checkpoint: {self._folder.path} holds no checkpoint.")
        return checkpoint, None

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        position = super()._init_training_state(*args, **kwargs)
        self._saved_step = self._seen_step = self.state.global_step
        self._saved_at, self._stopping, self._save_is_due = time.monotonic(), 0, False
        self._steps_per_epoch = args[1]
        self._base = contents.Base.of(self.model, self.sharded.source, self.processing_class)
        sizes = contents.estimated_bytes(self.model, self._base, self.args)

        def begin() -> None:
            assert self._start is not None
            self._folder.check_room(*sizes, self._saves_to_come(), self._keep(), self._resumed)
            # First, so that a kill from here on does not leave an older run marked as finished.
            self._folder.write_record({"run": self._run, "named": None, "finished": False})
            self._folder.set_aside(self._resumed)
            self._folder.write_record({"run": self._run, "named": self._start[1], "finished": False})

        ranks.on_main(begin)
        return position

    def _keep(self) -> int | None:
        return max(self.args.save_total_limit or 0, 0) or None

    def _saves_to_come(self) -> int:
        steps, strategy = self.state.max_steps - self.state.global_step, self.args.save_strategy
        if strategy == "no" or steps <= 0:
            return 0
        every = {"steps": self.state.save_steps, "epoch": self._steps_per_epoch}.get(strategy.value) or steps
        return math.ceil(steps / every) + ((self._keep() or 1) if self.save_every_minutes else 0)

    def _run_epoch(self, **kwargs: Any) -> None:
        self._epoch_is_over = False
        with self._watchdog.watching(self.model):
            super()._run_epoch(**kwargs)

    def _whereabouts(self) -> str:
        step = self.state.global_step
        return (
            f"in the evaluation after step {step}" if self.control.should_evaluate else f"in step {step + 1}"
        )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Called after each step, and once more after each epoch."""
        assert self._saver is not None
        step, control = self.state.global_step, self.control
        self._epoch_is_over, self._seen_step = step == self._seen_step, step
        minutes = self.save_every_minutes if self.args.save_strategy != "no" else None
        late = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        number, by_clock, failed, asked = ranks.largest(
            [self._stop.signal, late, self._saver.failed, control.should_save]
        )
        self._watchdog.progress()
        if failed:
            self._finish_save()
        if (
            step == self._initial_global_step + 1
            and self.args.save_strategy != "no"
            and not self.args.save_only_model
        ):
            state.optimizer_state(self.model, self.optimizer)  # refuses now, not hours later
        self._stopping = self._stopping or int(number)
        self._save_is_due |= bool(asked or by_clock or self._stopping)

        # An epoch's last step is saved after the epoch's evaluation, which a resume would otherwise miss.
        last = (
            control.should_training_stop
            or control.should_epoch_stop
            or step - self._epoch_began == self._steps_per_epoch
        )
        put_off = last and not self._epoch_is_over
        control.should_save = self._save_is_due and not put_off
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if put_off:
            return
        if self._save_is_due and self._saved_step != step:  # save_strategy "best" has overruled it
            self._save_checkpoint(self.model, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self._save_is_due = False
        if self._stopping:
            self._finish_save()
            say(
                f"Stopped by {signal.Signals(self._stopping).name} after step {step}, and saved "
                f"{self._folder.checkpoint(step)}.\nTo go on, run the same command again; in Python, call "
                "train(resume_from_checkpoint=True)."
            )
            raise Stopped

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, asked_by_hand = self.state.global_step, self._saver is None
        if step == self._saved_step and not asked_by_hand:
            return
        with self._holding(trial), self._watchdog.paused():
            assert self._saver is not None
            self._finish_save()
            self.store_flos()
            folder, keep = self._folder, self._keep()
            if (best_step := self.state.best_global_step) and (
                best_step == step or ranks.on_main(folder.checkpoint(best_step).is_dir)
            ):
                self.state.best_model_checkpoint = str(folder.checkpoint(best_step))
            best = self.state.best_model_checkpoint

            self._base = self._base or contents.Base.of(
                self.model, self.sharded.source, self.processing_class
            )
            only_weights = self.args.save_only_model and not self._stopping
            tensors, entries = contents.tensors(
                self.model, self._base, None if only_weights else self.optimizer
            )
            pieces = own_pieces(tensors) | contents.random_pieces(self.args.device, self._random_ahead)
            files = self._small_files(self._base, entries)

            readers = any(map(trackers.reads_checkpoints, self.callback_handler.callbacks))
            needed_now = (
                readers
                or asked_by_hand
                or self._stopping
                or self.control.should_training_stop
                or self.args.push_to_hub
            )
            background = self._saver.can_copy(pieces, wanted=not needed_now)
            self._saver.start(
                folder.unfinished(step),
                pieces,
                files,
                lambda: folder.commit(step, keep, best),
                copy=background,
            )
            self._saved_step = step
            if not background:
                self._finish_save()
            if self.args.push_to_hub and not self._stopping:
                self._push_from_checkpoint(str(folder.checkpoint(step)))
            self._saved_at = time.monotonic()

    def _small_files(self, base: contents.Base, entries: dict[str, Any] | None) -> Any:
        """Takes the values now, and leaves turning them into text to the saving thread."""
        callbacks = [
            each
            for each in [*self.callback_handler.callbacks, self.control]
            if isinstance(each, ExportableState)
        ]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=callbacks).stateful_callbacks
        trainer_state = copy.copy(self.state)
        trainer_state.log_history = list(self.state.log_history)
        steps = self.state.global_step - self._epoch_began
        cut_short = self.control.should_training_stop and steps < self._steps_per_epoch
        next_epoch = steps == self._steps_per_epoch or (self._epoch_is_over and not cut_short)
        scaler, best = getattr(self.accelerator, "scaler", None), self.state.best_model_checkpoint
        values = {
            "step": self.state.global_step,
            "ranks": ranks.world_size(),
            "position": {"epoch": self._epoch + next_epoch, "steps": 0 if next_epoch else steps},
            "training_over": self.control.should_training_stop,
            "best": best and Path(best).name,
            "unlogged_loss": ranks.gather(self._tr_loss.item()),
            "last_logged_step": self._globalstep_last_logged,
            "carried": copy.deepcopy(self._carried_state()),
            "trackers": trackers.run_ids(),
            "scaler": scaler and scaler.state_dict(),
            "schedule": state.schedule_state(self.optimizer, self.lr_scheduler),
            "optimizer": entries,
        }
        run = self._run | {"adapter_keys": base.adapter_keys, "has_all_weights": not base.left_out}

        def files() -> Files:
            texts = {
                RUN: run,
                STATE: values,
                TRAINER_STATE: identity.as_json(dataclasses.asdict(trainer_state)),
            }
            return {name: to_json(value) for name, value in texts.items()} | base.files

        return files

    def _finish_save(self) -> None:
        """Wait for the checkpoint that is being written."""
        with self._watchdog.paused():
            problem = self._saver and self._saver.wait()
        if problem:
            kept = ", ".join(self._folder.checkpoint(step).name for step in self._folder.steps())
            raise Failure(
                f"{self._folder.checkpoint(self._saved_step)} could not be saved: {problem}.\n"
                + (f"The earlier checkpoints are whole: {kept}. " if kept else "There is no earlier one. ")
                + "Mend that, then run the same command again."
            )

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_save()
        # A kill may have come between the last save and its clean-up.
        best = self.state.best_model_checkpoint
        ranks.on_main(lambda: self._folder.prune(self._saved_step, self._keep(), best))
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self._keep() == 1:  # the stock loop does this next, but not in one step
            best, folder = Path(self.state.best_model_checkpoint).name, self._folder
            others = (folder.checkpoint(step) for step in folder.steps())
            ranks.on_main(lambda: [folder.delete(each) for each in others if each.name != best])

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The stock one copies the model out of the checkpoint, which holds shards here."""
        if self.args.hub_strategy == "end":
            return

        def busy() -> bool:
            return self.push_in_progress is not None and not self.push_in_progress.is_done()

        if not self.args.hub_always_push and ranks.on_main(busy):
            return
        ranks.on_main(self._finish_current_push)  # it is still reading the files that are replaced next
        self.save_model(self.args.output_dir, _internal_call=True)
        if self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            self.push_in_progress: Any = upload(
                self.hub_model_id, self.args, Path(checkpoint_folder), self.state.global_step
            )
