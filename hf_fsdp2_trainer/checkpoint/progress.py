"""Where in its epochs a run is, which the step count alone does not say."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainerControl


@dataclass
class Progress:
    steps_per_epoch: int = 0
    step: int = 0
    epoch: int = 0
    epoch_began: int = 0
    """The steps that were done before this epoch."""
    epoch_is_over: bool = False
    """Its callbacks have run, and its evaluation is next or done."""
    last_update: tuple[Any, float | None] = (None, None)
    """The gradient norm and the learning rate, which a log line at the epoch's end repeats."""

    def begin_epoch(self, epoch: int, steps_done: int = 0) -> None:
        self.epoch, self.epoch_began, self.epoch_is_over = epoch, self.step - steps_done, False

    def note(self, step: int, grad_norm: Any, learning_rate: float | None) -> None:
        """The stock loop reports after each step, and once more after each epoch."""
        self.epoch_is_over, self.step, self.last_update = step == self.step, step, (grad_norm, learning_rate)

    def position(self, control: TrainerControl) -> dict[str, Any]:
        """For a checkpoint. With `ending`, the epoch's callbacks and evaluation are still to come."""
        steps = self.step - self.epoch_began
        # A stream or a callback may end an epoch early. The end of the run does not: it may be extended.
        cut_short = (self.epoch_is_over or control.should_epoch_stop) and not control.should_training_stop
        complete = steps == self.steps_per_epoch or cut_short
        if self.epoch_is_over and complete:
            return {"epoch": self.epoch + 1, "steps": 0}
        position: dict[str, Any] = {"epoch": self.epoch, "steps": steps}
        if not self.epoch_is_over and (complete or control.should_training_stop):
            norm, rate = (each if each is None else float(each) for each in self.last_update)
            position["ending"] = {"complete": complete, "grad_norm": norm, "learning_rate": rate}
        return position
