"""Holds the output folder, decides when to save, and stops on request. Every method is collective."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..models.names import unwrap
from ..parallel.gradients import first_not_finite
from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..runtime import activity, ranks
from ..runtime.console import say
from ..runtime.errors import Failure, SaveFirst, Stopped, UserError
from ..runtime.signals import StopRequest
from ..runtime.watchdog import Watchdog
from ..weights.pretrained import fetch_weights
from . import contents, identity, start, trackers
from .contents import Snapshot
from .folder import RunFolder
from .format import Checkpoint
from .progress import Progress
from .restore import RandomStates, restore_training, restore_weights
from .state import optimizer_state
from .writer import CheckpointWriter, own_pieces

# A callback may decide these on one rank alone, by the clock or because only rank 0 runs it.
_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_evaluate", "should_log", "should_save")


class Checkpointer:
    def __init__(self, args: TrainingArguments, layout: Layout, save_every_minutes: float | None) -> None:
        if save_every_minutes is not None and not save_every_minutes > 0:
            raise UserError(f"save_every_minutes must be above 0, or None for off, not {save_every_minutes}.")
        self._args, self._layout, self._minutes = args, layout, save_every_minutes
        self.folder = RunFolder(args.output_dir)
        self.watchdog = Watchdog(args.ddp_timeout)
        self.progress = Progress()
        self.random = RandomStates(layout)
        self._stop = StopRequest()
        self._signal = 0
        """The one that the ranks have agreed to stop on."""
        self.save_is_due = False
        self._is_failing = False
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._skipped = 0
        """How many of the latest steps were skipped, in a row."""
        # These are set while the folder is held.
        self._writer: CheckpointWriter | None = None
        self._start: start.Start | None = None
        self._constants: contents.RunConstants | None = None

    @contextmanager
    def holding(self, args: TrainingArguments, path: str, describe: Callable[[], identity.Run]) -> Iterator[None]:
        """Lock the output folder and listen for signals, unless an outer call has."""
        if self._writer is not None:
            yield
            return
        self._args, self.folder = args, RunFolder(path)
        with self._stop.listening(), self.folder.claimed():
            self._run = ranks.on_main(describe)
            self._writer = writer = CheckpointWriter(args.ddp_timeout)
            try:
                yield
            except Exception:
                writer.wait()  # whatever went wrong, a checkpoint that is under way is still good
                raise
            finally:
                writer.close()
                self._writer = self._start = self._constants = None

    def guard(self) -> None:
        """Before a write to the output folder, which another job may have taken over. Not collective."""
        self.folder.check_lock()

    # Starting

    @property
    def _resumed(self) -> Checkpoint | None:
        return self._start.checkpoint if self._start else None

    def _reading(self) -> AbstractContextManager[None]:
        return self.watchdog.watching(lambda: "while reading a checkpoint")

    def has_work_left(self) -> bool:
        """Have the next `starting` go on from wherever the folder got to."""
        with self._reading():
            self._start = start.where_it_got_to(self.folder, self._run, self._args, self._layout.data_size)
        return self._start is not None

    @contextmanager
    def starting(self, wanted: Any) -> Iterator[str | None]:
        """Around a run. Yields the checkpoint to resume from, once it is known to be this run's."""
        wanted = self._args.resume_from_checkpoint if wanted is None else wanted
        with self._reading():
            self._start = self._start or start.as_asked(wanted, self.folder)
        self._start.check(self._run, self._args, self._layout.data_size)
        with trackers.continued(self._resumed.state["trackers"] if self._resumed else {}):
            yield str(self._resumed.folder) if self._resumed else None

    def _open(self, path: str) -> Checkpoint:
        if self._resumed is not None and self._resumed.folder == Path(path):
            return self._resumed
        checkpoint = Checkpoint(path)
        checkpoint.verify()
        return checkpoint

    def load_weights(self, path: str, sharded: ShardedModel) -> None:
        with self._reading():
            restore_weights(self._open(path), sharded)

    def load_optimizer(self, path: str, model: Any, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        with self._reading():
            restore_training(self._open(path), self._run, model, optimizer, scheduler)

    def begin(self, state: TrainerState, per_epoch: int, sharded: ShardedModel, processor: Any) -> tuple[int, int]:
        """Make the folder this run's. Returns the epoch to begin with, and the batches to skip in it."""
        assert self._start is not None
        self.progress, self._first_step = Progress(per_epoch, state.global_step), state.global_step + 1
        self._saved_step, self._saved_at, self._signal = state.global_step, time.monotonic(), 0
        self._skipped = self._resumed.state["carried"]["skipped_in_a_row"] if self._resumed else 0
        self._position = self._resume(self._resumed, state) if self._resumed else None
        self._fingerprint_base(sharded)
        self._constants = contents.RunConstants.of(sharded.model, sharded.source, processor)
        sizes = contents.estimated_bytes(sharded.model, self._constants, self._args)
        self._record = {"run": self._run, "named": self._start.name, "finished": False}

        def claim() -> None:
            self.folder.check_room(*sizes, self._saves_to_come(state), self._keep, self._resumed)
            # First, so that a kill does not leave an older run marked as finished.
            self.folder.write_record(self._record | {"named": None})
            self.folder.set_aside(self._resumed)
            self.folder.write_record(self._record)

        ranks.on_main(claim)
        position = self._position or {"epoch": 0, "steps": 0}
        return position["epoch"], position["steps"] * self._args.gradient_accumulation_steps

    def _resume(self, checkpoint: Checkpoint, state: TrainerState) -> dict[str, Any]:
        state.compute_steps(self._args, state.max_steps)  # else the checkpoint's intervals would win
        if checkpoint.state["best"] is not None:
            best = checkpoint.folder.with_name(checkpoint.state["best"])
            state.best_model_checkpoint = str(best) if ranks.on_main(best.is_dir) else None
        say(f"Resuming from {checkpoint.folder}, after step {checkpoint.step} of {state.max_steps}.")
        self.random.read(checkpoint)
        position = checkpoint.state["position"]
        again = self._args.ignore_data_skip and not position.get("ending", {}).get("complete")
        return position | {"steps": 0} if again else position

    def _fingerprint_base(self, sharded: ShardedModel) -> None:
        """What a checkpoint may leave out, and its fingerprint of the model, go by the source's files."""
        source, model = sharded.source, self._run["model"]

        def look() -> str | None:
            in_hand = sharded.weights_in_hand  # None once the weights are loaded
            if source and in_hand is not None and any(n not in in_hand for n, _ in sharded.model.named_parameters()):
                fetch_weights(source)
            return identity.describe_model(sharded.model, source)["fingerprint"]

        if source is not None and model["fingerprint"] is None:
            earlier = self._resumed and self._resumed.run["model"]["fingerprint"]
            model["fingerprint"] = ranks.on_main(look) or earlier

    @property
    def _keep(self) -> int | None:
        return max(self._args.save_total_limit or 0, 0) or None

    def _saves_to_come(self, state: TrainerState) -> int:
        steps, strategy = state.max_steps - state.global_step, self._args.save_strategy
        if strategy == "no" or steps <= 0:
            return 0
        every = {"steps": state.save_steps, "epoch": self.progress.steps_per_epoch}.get(strategy.value) or steps
        return math.ceil(steps / every) + ((self._keep or 1) if self._minutes else 0)

    # Training

    @contextmanager
    def epoch(self, epoch: int, loader: Any, model: Any, control: TrainerControl) -> Iterator[dict[str, Any] | None]:
        """Around each epoch. For the one that a resume enters, it yields the checkpoint's `state.json`."""
        self._stop.take_over()
        position, self._position = self._position, None
        self.progress.begin_epoch(epoch, position["steps"] if position else 0)
        if hasattr(loader, "before_fetch"):
            loader.before_fetch = self.random.before_fetch

        def where() -> str:
            step = self.progress.step
            return f"in the evaluation after step {step}" if control.should_evaluate else f"in step {step + 1}"

        with self.watchdog.watching(where, model, unwrap(model)):  # PEFT's `generate` goes straight to the inner one
            yield self._resumed.state if position and self._resumed else None

    def agree(
        self, control: TrainerControl, model: Any, optimizer: torch.optim.Optimizer, skipped: int, doubt: bool
    ) -> bool:
        """After each step and epoch: what any rank wants, all do. One collective, on the host.

        The latest `skipped` steps made no update. The feed's `doubt` goes along: returns whether any rank has it.
        """
        assert self._writer is not None
        saves = self._args.save_strategy != "no"
        late = saves and self._minutes is not None and time.monotonic() - self._saved_at >= 60 * self._minutes
        wishes = [getattr(control, name) for name in _DECISIONS]
        news = [self._stop.signal, late, self._writer.failed, self.folder.lost, doubt]
        number, by_clock, failed, lost, doubted, *decisions = ranks.largest([*news, *wishes])
        activity.note()
        if lost:
            self.guard()
        if failed:
            self.wait()
        if self.progress.step == self._first_step and saves and not self._args.save_only_model:
            optimizer_state(model, optimizer)  # refuses now, not hours later
        for name, decision in zip(_DECISIONS, decisions, strict=True):
            setattr(control, name, bool(decision))
        self._signal, self._skipped = self._signal or int(number), skipped
        ends_badly = skipped and control.should_training_stop and self._saved_step != self.progress.step
        control.should_save = self.save_is_due = bool(control.should_save or by_clock or self._signal or ends_badly)
        return bool(doubted)

    @property
    def stop_is_asked(self) -> bool:
        """On this rank, for long work before the first step. Not collective."""
        return bool(self._stop.signal)

    def stop_if_asked(self) -> None:
        if self._signal:
            self.wait()
            say(
                f"Stopped by {signal.Signals(self._signal).name} after step {self._saved_step}, and saved "
                f"{self.folder.checkpoint(self._saved_step)}.\nTo go on, run the same command again; in Python, call "
                "train(resume_from_checkpoint=True)."
            )
            raise Stopped

    # Saving

    @contextmanager
    def saving_on_failure(self, save: Callable[[], None]) -> Iterator[None]:
        """Between two steps. A `SaveFirst` becomes its own failure, which then says where the run is saved."""
        try:
            yield
        except SaveFirst as error:
            failure, step = error.failure, self.progress.step
            if not step:
                raise failure from None
            try:
                self._is_failing = True
                if self._saved_step != step:
                    save()
                self.wait()
                saved = f"The run is saved in {self.folder.checkpoint(step)}. Fix that, and run the command again."
            except Failure as second:
                saved = f"Also, {second}"
            finally:
                self._is_failing = False
            raise type(failure)(f"{failure}\n{saved}") from None

    def save(
        self,
        now: Snapshot,
        sharded: ShardedModel,
        processor: Any,
        more_files: Callable[[], dict[str, bytes]],
        *,
        training: bool,
    ) -> Path | None:
        """Start to write a checkpoint. Returns its folder if that is to be pushed to the Hub."""
        assert self._writer is not None
        args, folder, step = self._args, self.folder, now.state.global_step
        stops = self._signal or self._is_failing
        keep = None if self._skipped else self._keep  # these weights may be why the steps fail
        with self.watchdog.watching(lambda: f"in the save after step {step}"):
            self.wait()
            self._check_finite(sharded.model, step)
            best_step = now.state.best_global_step
            if best_step and (best_step == step or ranks.on_main(folder.checkpoint(best_step).is_dir)):
                now.state.best_model_checkpoint = str(folder.checkpoint(best_step))
            best = now.state.best_model_checkpoint
            constants = self._constants or contents.RunConstants.of(sharded.model, sharded.source, processor)
            optimizer = None if args.save_only_model and not stops else now.optimizer
            tensors, entries = contents.tensors(sharded, constants, optimizer)
            pieces = own_pieces(tensors) | contents.random_pieces(args.device, self.random.ahead)
            constants = replace(constants, files=constants.files | (more_files() if ranks.rank() == 0 else {}))
            files = now.files(self._run, constants, self.progress.position(now.control), entries)
            read_next = args.push_to_hub or any(map(trackers.reads_checkpoints, now.callbacks))
            goes_on = training and not stops and not now.control.should_training_stop
            copy = self._writer.can_copy(pieces, wanted=goes_on and not read_next)
            commit = partial(folder.commit, step, keep, best)
            self._writer.start(folder.unfinished(step), pieces, files, commit, copy=copy, guard=self.guard)
            self._saved_step, self.save_is_due = step, False
            if not copy:
                self.wait()
        self._saved_at = time.monotonic()
        return folder.checkpoint(step) if args.push_to_hub and not stops else None

    def wait(self) -> None:
        """For the checkpoint that is being written."""
        with activity.paused():  # the writer has a timeout of its own
            problem = self._writer and self._writer.wait()
        if problem:
            raise Failure(
                f"{self.folder.checkpoint(self._saved_step)} could not be saved: {problem}.\n"
                f"{self._kept()} Fix that, then run the same command again."
            )

    def _kept(self) -> str:
        kept = ", ".join(self.folder.checkpoint(step).name for step in self.folder.steps())
        return f"The earlier checkpoints are whole: {kept}." if kept else "There is no earlier one."

    def _check_finite(self, model: Any, step: int) -> None:
        if name := first_not_finite(model):
            raise Failure(
                f"after step {step}, {name} is not finite, so nothing more is saved.\n{self._kept()} Lower "
                "training.learning_rate or raise training.adam_epsilon. To go on from a checkpoint with new values, "
                "name it in training.resume_from_checkpoint."
            )

    def end(self, model: Any, best: str | None) -> None:
        """After the last step. A kill may have come between the last save and its clean-up."""
        self.wait()
        step = self.progress.step
        self._check_finite(model, step)
        if self._skipped:
            raise Failure(
                f"the run ends with {self._skipped} skipped step(s), so the weights are those of step "
                f"{step - self._skipped}, and may be broken.\nLook at the rows above, or lower training.learning_rate "
                "and name an earlier checkpoint in training.resume_from_checkpoint.\nTo keep the weights all the same: "
                f"hf-fsdp2 export {self.folder.checkpoint(step)} OUT"
            )
        ranks.on_main(lambda: self.folder.prune(self._saved_step, self._keep, best))

    def load_best(self, best: str, sharded: ShardedModel) -> None:
        self.load_weights(best, sharded)
        if self._keep == 1 and self._writer is not None:  # the stock loop does this next, file by file
            ranks.on_main(lambda: self.folder.prune(0, 1, best))

    @contextmanager
    def writing_result(self) -> Iterator[None]:
        self.guard()
        yield
        ranks.on_main(lambda: self.folder.write_record(self._record | {"finished": True}))
