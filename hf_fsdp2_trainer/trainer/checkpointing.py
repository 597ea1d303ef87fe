"""The part of the trainer that holds the output folder, decides when to save, and stops on request."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

from ..checkpoint import contents, identity, state, trackers
from ..checkpoint.folder import RunFolder
from ..checkpoint.format import Checkpoint
from ..checkpoint.writer import CheckpointWriter
from ..models.names import unwrap
from ..runtime import activity, ranks
from ..runtime.console import say
from ..runtime.errors import Stopped, UserError
from ..runtime.signals import StopRequest
from ..weights.exporter import has_result
from ..weights.pretrained import fetch_weights
from .saving import Saving


class Checkpointing(Saving):
    def __init__(self, *args: Any, save_every_minutes: float | None = None, **kwargs: Any) -> None:
        if save_every_minutes is not None and not save_every_minutes > 0:
            raise UserError(f"save_every_minutes must be above 0, or None for off, not {save_every_minutes}.")
        super().__init__(*args, **kwargs)
        if self.args.enable_jit_checkpoint:
            raise UserError("training.enable_jit_checkpoint: a SIGTERM always saves here. Remove the setting.")
        if self.args.save_on_each_node:
            raise UserError(
                "training.save_on_each_node: all ranks write one checkpoint, so output_dir must be on a "
                "shared file system. Remove the setting."
            )
        self.save_every_minutes = save_every_minutes
        self._stop = StopRequest()
        self._start: tuple[Checkpoint | None, str | None] | None = None
        """The checkpoint that this run starts from, and the name that the user gave."""
        self._seen_step = 0
        self._named = self._save_is_due = False

    def run_to_end(self) -> bool:
        """Train from wherever `output_dir` got to, and write the result. False if that was done already."""
        with self._holding(None):
            record, name = ranks.on_main(self._folder.record), self.args.resume_from_checkpoint
            name = None if isinstance(name, bool | None) else str(name)
            # A requeued job names the same checkpoint again, and must not lose what it did since.
            repeated = name is None or (record.get("named") == name and identity.is_same(record["run"], self._run))
            if repeated and record.get("finished") and ranks.on_main(lambda: has_result(self._folder.path)):
                where, steps = self._folder.path, ranks.on_main(self._folder.steps)
                last = self._folder.checkpoint(steps[-1]) if steps else None
                identity.refuse_other_run(record["run"], self._run, where, self.args, checkpoint=last)
                say(f"This run is finished. Its result is in {where}.")
                return False
            checkpoint = self._newest() if repeated else None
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
            self._saver = CheckpointWriter(self.args.ddp_timeout)
            try:
                yield
            except Exception:
                self._saver.wait()  # whatever went wrong, a checkpoint that is under way is still good
                raise
            finally:
                self.is_in_train = False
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

    def _newest(self) -> Checkpoint | None:
        with self._reading():
            return self._folder.newest()

    def _pick(self, wanted: Any) -> tuple[Checkpoint | None, str | None]:
        wanted = self.args.resume_from_checkpoint if wanted is None else wanted
        self._named = bool(wanted) and wanted is not True
        if self._named:
            return self._find_named(wanted, self._folder), str(wanted)
        checkpoint = self._newest() if wanted else None
        if wanted and checkpoint is None:
            raise UserError(f"resume_from_checkpoint: {self._folder.path} holds no checkpoint.")
        return checkpoint, None

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        position = super()._init_training_state(*args, **kwargs)
        self._saved_step = self._seen_step = self.state.global_step
        self._saved_at, self._stopping, self._save_is_due = time.monotonic(), 0, False
        self._steps_per_epoch = args[1]
        self._know_base_weights()
        sizes = contents.estimated_bytes(self.model, self._base_of_run(), self.args)

        def begin() -> None:
            assert self._start is not None
            self._folder.check_room(*sizes, self._saves_to_come(), self._keep(), self._resumed)
            # First, so that a kill from here on does not leave an older run marked as finished.
            self._folder.write_record({"run": self._run, "named": None, "finished": False})
            self._folder.set_aside(self._resumed)
            self._folder.write_record({"run": self._run, "named": self._start[1], "finished": False})

        ranks.on_main(begin)
        return position

    def _know_base_weights(self) -> None:
        """What a checkpoint may leave out, and its fingerprint of the model, go by the source's files."""
        source, model = self.sharded.source, self._run["model"]

        def look() -> str | None:
            given = self.sharded.weights_in_hand  # None once the weights are loaded
            if given is not None and any(name not in given for name, _ in self.model.named_parameters()):
                fetch_weights(source)
            return identity.describe_model(self.model, source)["fingerprint"]

        if source is not None and model["fingerprint"] is None:
            earlier = self._resumed and self._resumed.run["model"]["fingerprint"]
            model["fingerprint"] = ranks.on_main(look) or earlier

    def _saves_to_come(self) -> int:
        steps, strategy = self.state.max_steps - self.state.global_step, self.args.save_strategy
        if strategy == "no" or steps <= 0:
            return 0
        every = {"steps": self.state.save_steps, "epoch": self._steps_per_epoch}.get(strategy.value) or steps
        return math.ceil(steps / every) + ((self._keep() or 1) if self.save_every_minutes else 0)

    def _run_epoch(self, **kwargs: Any) -> None:
        self._epoch_is_over = False
        # PEFT's `generate` goes straight to the model inside.
        with self._watchdog.watching(self._whereabouts, self.model, unwrap(self.model)):
            super()._run_epoch(**kwargs)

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
        activity.note()
        if failed:
            self._finish_save()
        if step == self._initial_global_step + 1 and self.args.save_strategy != "no" and not self.args.save_only_model:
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
        if self.state.global_step != self._saved_step or not self.is_in_train:
            with (
                self._holding(trial),
                self._watchdog.watching(lambda: f"in the save after step {self.state.global_step}"),
            ):
                self._start_save()
