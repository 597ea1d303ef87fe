"""What the training loop holds at the moment of a save."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState

from ..runtime import ranks
from ..weights.model_files import Files, to_json
from . import identity, trackers
from .contents import RunConstants
from .format import RUN, STATE, TRAINER_STATE
from .state import schedule_state


@dataclasses.dataclass(frozen=True)
class Snapshot:
    optimizer: torch.optim.Optimizer
    scheduler: Any
    state: TrainerState
    control: TrainerControl
    callbacks: list[TrainerCallback]
    unlogged_loss: torch.Tensor
    """This rank's sum since the last log line."""
    last_logged_step: int
    carried: dict[str, Any]
    """The meter's sums since then."""

    def files(
        self, run: identity.Run, constants: RunConstants, position: dict[str, Any], optimizer: dict[str, Any] | None
    ) -> Callable[[], Files]:
        """A checkpoint's small files. Takes the values now, and leaves the text to the saving thread. Collective."""
        stateful = [each for each in [*self.callbacks, self.control] if isinstance(each, ExportableState)]
        self.state.stateful_callbacks = copy.deepcopy(TrainerState(stateful_callbacks=stateful).stateful_callbacks)
        state = copy.copy(self.state)
        state.log_history = list(state.log_history)
        values = {
            "step": state.global_step,
            "ranks": ranks.world_size(),
            "position": position,
            "best": state.best_model_checkpoint and Path(state.best_model_checkpoint).name,
            "unlogged_loss": ranks.gather(self.unlogged_loss.item()),
            "last_logged_step": self.last_logged_step,
            "carried": self.carried,
            "trackers": trackers.run_ids(),
            "scaler": None,
            "schedule": schedule_state(self.optimizer, self.scheduler),
            "optimizer": optimizer,
        }
        run = run | {"adapter_keys": constants.adapter_keys, "has_all_weights": not constants.left_out}

        def files() -> Files:
            history = identity.as_json(dataclasses.asdict(state))
            return {RUN: to_json(run), STATE: to_json(values), TRAINER_STATE: to_json(history)} | constants.files

        return files
