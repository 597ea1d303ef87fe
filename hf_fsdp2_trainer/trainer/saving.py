"""The part of the trainer that writes a checkpoint."""

import copy
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from ..checkpoint import contents, identity, state, trackers
from ..checkpoint.folder import RunFolder
from ..checkpoint.format import RUN, STATE, TRAINER_STATE
from ..checkpoint.upload import upload
from ..checkpoint.writer import CheckpointWriter, own_pieces
from ..runtime import activity, ranks
from ..runtime.errors import Failure
from ..weights.model_files import Files, to_json
from .resuming import Resuming


class Saving(Resuming):
    control: Any
    push_in_progress: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._folder = RunFolder(self.args.output_dir)
        self._saver: CheckpointWriter | None = None
        """There while this trainer holds the folder."""
        self._base: contents.RunConstants | None = None
        self._stopping = 0
        """The signal that the ranks have agreed to stop on."""
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._steps_per_epoch = 0
        self._epoch_is_over = False

    def _whereabouts(self) -> str:
        step = self.state.global_step
        return f"in the evaluation after step {step}" if self.control.should_evaluate else f"in step {step + 1}"

    def _keep(self) -> int | None:
        return max(self.args.save_total_limit or 0, 0) or None

    def _base_of_run(self) -> contents.RunConstants:
        if self._base is None:
            self._base = contents.RunConstants.of(self.model, self.sharded.source, self.processing_class)
        return self._base

    def _start_save(self) -> None:
        assert self._saver is not None
        self._finish_save()
        self.store_flos()
        step, folder, keep = self.state.global_step, self._folder, self._keep()
        best_step = self.state.best_global_step
        if best_step and (best_step == step or ranks.on_main(folder.checkpoint(best_step).is_dir)):
            self.state.best_model_checkpoint = str(folder.checkpoint(best_step))
        best = self.state.best_model_checkpoint

        optimizer = None if self.args.save_only_model and not self._stopping else self.optimizer
        tensors, entries = contents.tensors(self.model, self._base_of_run(), optimizer)
        pieces = own_pieces(tensors) | contents.random_pieces(self.args.device, self._random_ahead)
        files = self._small_files(entries)

        read_next = self.args.push_to_hub or any(map(trackers.reads_checkpoints, self.callback_handler.callbacks))
        goes_on = self.is_in_train and not self._stopping and not self.control.should_training_stop
        background = self._saver.can_copy(pieces, wanted=goes_on and not read_next)
        self._saver.start(
            folder.unfinished(step), pieces, files, lambda: folder.commit(step, keep, best), copy=background
        )
        self._saved_step = step
        if not background:
            self._finish_save()
        if self.args.push_to_hub and not self._stopping:
            self._push_from_checkpoint(str(folder.checkpoint(step)))
        self._saved_at = time.monotonic()

    def _position(self) -> dict[str, int]:
        steps = self.state.global_step - self._epoch_began
        # A stream or a callback may end an epoch early. The end of the run does not: it may be extended.
        ended_early = self._epoch_is_over and not self.control.should_training_stop
        if steps == self._steps_per_epoch or ended_early:
            return {"epoch": self._epoch + 1, "steps": 0}
        return {"epoch": self._epoch, "steps": steps}

    def _small_files(self, optimizer_entries: dict[str, Any] | None) -> Callable[[], Files]:
        """Takes the values now, and leaves turning them into text to the saving thread."""
        callbacks = [*self.callback_handler.callbacks, self.control]
        stateful = [each for each in callbacks if isinstance(each, ExportableState)]
        self.state.stateful_callbacks = copy.deepcopy(TrainerState(stateful_callbacks=stateful).stateful_callbacks)
        trainer_state = copy.copy(self.state)
        trainer_state.log_history = list(self.state.log_history)
        scaler, best = getattr(self.accelerator, "scaler", None), self.state.best_model_checkpoint
        values = {
            "step": self.state.global_step,
            "ranks": ranks.world_size(),
            "position": self._position(),
            "best": best and Path(best).name,
            "unlogged_loss": ranks.gather(self._tr_loss.item()),
            "last_logged_step": self._globalstep_last_logged,
            "carried": copy.deepcopy(self._carried_state()),
            "trackers": trackers.run_ids(),
            "scaler": scaler and scaler.state_dict(),
            "schedule": state.schedule_state(self.optimizer, self.lr_scheduler),
            "optimizer": optimizer_entries,
        }
        base = self._base_of_run()
        run = self._run | {"adapter_keys": base.adapter_keys, "has_all_weights": not base.left_out}

        def files() -> Files:
            history = identity.as_json(dataclasses.asdict(trainer_state))
            return {RUN: to_json(run), STATE: to_json(values), TRAINER_STATE: to_json(history)} | base.files

        return files

    def _finish_save(self) -> None:
        """Wait for the checkpoint that is being written."""
        with activity.paused():  # the saver has a timeout of its own
            problem = self._saver and self._saver.wait()
        if problem:
            kept = ", ".join(self._folder.checkpoint(step).name for step in self._folder.steps())
            raise Failure(
                f"{self._folder.checkpoint(self._saved_step)} could not be saved: {problem}.\n"
                + (f"The earlier checkpoints are whole: {kept}. " if kept else "There is no earlier one. ")
                + "Fix that, then run the same command again."
            )

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_save()
        # A kill may have come between the last save and its clean-up.
        best = self.state.best_model_checkpoint
        ranks.on_main(lambda: self._folder.prune(self._saved_step, self._keep(), best))
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self._keep() == 1 and self._saver is not None:  # the stock loop does this next, file by file
            ranks.on_main(lambda: self._folder.prune(0, 1, self.state.best_model_checkpoint))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The stock one copies the model out of the checkpoint, which holds shards here."""

        def busy() -> bool:
            return self.push_in_progress is not None and not self.push_in_progress.is_done()

        if self.args.hub_strategy == "end" or (not self.args.hub_always_push and ranks.on_main(busy)):
            return
        with activity.paused():
            ranks.on_main(self._finish_current_push)  # it is still reading the files that are replaced next
        self.save_model(self.args.output_dir, _internal_call=True)
        if self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            step = self.state.global_step
            self.push_in_progress = upload(self.hub_model_id, self.args, Path(checkpoint_folder), step)
