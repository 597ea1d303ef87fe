"""From a checkpoint into the model, the optimizer and the random generators."""

from typing import Any

import torch
from torch import nn

from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..runtime import ranks
from ..runtime.console import say, warn
from ..runtime.errors import UserError
from ..weights.load import Targets
from ..weights.shards import model_tensors
from . import identity, state
from .comparison import differences
from .format import OPTIMIZER, RANDOM, RANDOM_AHEAD, WEIGHTS, Checkpoint


def restore_weights(checkpoint: Checkpoint, sharded: ShardedModel) -> None:
    saved = ranks.together(lambda: checkpoint.tensors(WEIGHTS))
    if unknown := saved.keys() - model_tensors(sharded.model).keys():
        raise UserError(f"{checkpoint.folder} holds {min(unknown)}, which this model does not have.")
    targets = Targets(sharded.model, only=saved)
    found = ranks.together(lambda: targets.checked(saved.get, str(checkpoint.folder)))
    sharded.load(skip=set(saved))
    with sharded.filling():
        sharded.revert(skip=saved)
        ranks.together(lambda: targets.read_own_rows(found))


def restore_training(
    checkpoint: Checkpoint, run: identity.Run, model: nn.Module, optimizer: torch.optim.Optimizer, scheduler: Any
) -> None:
    """The schedule, with any new settings of `run`, and the optimizer's state."""
    old, new = checkpoint.run["adjustable"], run["adjustable"]
    changes = differences(old, new)
    for change in changes:
        say(f"From here on: {change}.")
    state.restore_schedule(optimizer, scheduler, checkpoint.state["schedule"], changes)
    entries = checkpoint.state["optimizer"]
    if entries is None or old["training.optim"] != new["training.optim"]:
        warn(f"{checkpoint.folder} has no state for this optimizer, which starts afresh.")
    else:
        tensors = checkpoint.tensors(OPTIMIZER), checkpoint.tensors(WEIGHTS)
        ranks.together(lambda: state.restore_optimizer(model, optimizer, entries, *tensors))


class RandomStates:
    """A collated loader is one batch ahead of a save. A dataset or collator that draws has to draw the same again."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.ahead: dict[str, torch.Tensor] = {}
        """From before the loader made the batch that comes next."""
        self._waiting: list[dict[str, torch.Tensor]] = []

    def read(self, checkpoint: Checkpoint) -> None:
        owner = self._layout.rank % checkpoint.state["ranks"]
        saved = [checkpoint.tensors(f"{kind}{owner}/") for kind in (RANDOM_AHEAD, RANDOM)]
        self._waiting = [{name: each.whole() for name, each in tensors.items()} for tensors in saved if tensors]

    def before_fetch(self) -> None:
        if self._waiting:
            state.restore_random(self._waiting.pop(0), self._layout.device)
        self.ahead = state.random_state(torch.device("cpu"))

    def restore(self) -> None:
        """To the moment of the save."""
        if self._waiting:
            state.restore_random(self._waiting[-1], self._layout.device)
        self._waiting = []
