"""What goes into a checkpoint."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState

from ..models.names import adapters_of
from ..models.source import Source
from ..parallel.sharded_model import ShardedModel
from ..runtime import ranks
from ..weights import model_files as small
from ..weights.exporter import not_in_source, saved_adapter_keys, with_own_tensors
from ..weights.pretrained import weights_at_hand
from ..weights.shards import distinct, model_tensors
from . import identity, trackers
from .format import MODEL_FILES, OPTIMIZER, RANDOM, RANDOM_AHEAD, RUN, STATE, TRAINER_STATE, WEIGHTS
from .state import optimizer_state, random_state, schedule_state
from .writer import Piece


@dataclass
class RunConstants:
    """What is worked out once for a run. A save adds the frozen weights that have changed."""

    left_out: set[str]
    """Frozen parameters that the source model supplies."""
    adapter_keys: dict[str, str] | None
    files: small.Files
    """On rank 0: what an export needs besides the weights."""

    @classmethod
    def of(cls, model: nn.Module, source: Source | None, processor: Any) -> "RunConstants":
        """Collective."""
        files: small.Files = {}

        def work() -> tuple[set[str], dict[str, str] | None]:
            files.update(small.model_files(model, source, processor))
            keys = saved_adapter_keys(model, source) if adapters_of(model) else None
            frozen = {name for name, param in model.named_parameters() if not param.requires_grad}
            weights = weights_at_hand(source) if frozen else {}
            left_out = frozen - set(not_in_source(model, weights, source)) if weights else set()
            return left_out - set((keys or {}).values()), keys

        left_out, keys = ranks.on_main(work)
        if small.ADAPTER_CONFIG in files:  # run.json says where the base model is
            files[small.ADAPTER_CONFIG] = small.with_values(files[small.ADAPTER_CONFIG], base_model_name_or_path=None)
        return cls(left_out, keys, {f"{MODEL_FILES}/{name}": text for name, text in files.items()})


@dataclass(frozen=True)
class Snapshot:
    """What the training loop holds at the moment of a save."""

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
    ) -> Callable[[], small.Files]:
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

        def files() -> small.Files:
            texts = {RUN: run, STATE: values, TRAINER_STATE: identity.as_json(asdict(state))}
            return {name: small.to_json(value) for name, value in texts.items()} | constants.files

        return files


def tensors(
    sharded: ShardedModel, base: RunConstants, optimizer: Any
) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    """The weights and the optimizer's tensors, and the JSON that describes the latter. Collective."""
    model, own = sharded.model, sharded.frozen.own()
    everything = model_tensors(model)
    # A script may edit a frozen parameter, or unfreeze it for a while.
    stepped = {id(weight) for weight, state in getattr(optimizer, "state", {}).items() if state}
    base.left_out -= own | {name for name, each in everything.items() if each.requires_grad or id(each) in stepped}
    if base.adapter_keys is not None:
        first = {id(each): name for name, each in distinct(everything).items()}
        keys = with_own_tensors(base.adapter_keys, own)
        base.adapter_keys = {key: first[id(everything[name])] for key, name in keys.items()}
    saved = {WEIGHTS + name: each for name, each in distinct(everything).items() if name not in base.left_out}
    if optimizer is None:
        return saved, None
    moments, entries = optimizer_state(model, optimizer)
    return saved | {OPTIMIZER + name: each for name, each in moments.items()}, entries


def random_pieces(device: torch.device, ahead: dict[str, torch.Tensor]) -> dict[str, Piece]:
    """`ahead` is the state from before the loader made its next batch, if it has."""
    return {
        f"{kind}{ranks.rank()}/{name}": Piece(each)
        for kind, state in ((RANDOM, random_state(device)), (RANDOM_AHEAD, ahead))
        for name, each in state.items()
    }


def estimated_bytes(model: nn.Module, base: RunConstants, args: Any) -> tuple[int, int]:
    """Of a checkpoint, and of the result."""
    everything = distinct(model_tensors(model))
    name = getattr(args.optim, "value", args.optim)
    moments = 0 if args.save_only_model or name == "sgd" else 2 if "adam" in name else 1
    checkpoint = sum(len(text) for text in base.files.values())
    for key, tensor in everything.items():
        width = tensor.element_size()
        state = moments * (1 if "8bit" in name else width) * tensor.requires_grad
        checkpoint += tensor.numel() * (width * (key not in base.left_out) + state)
    if base.adapter_keys is not None:
        adapter = set(base.adapter_keys.values())
        return checkpoint, sum(each.numel() * each.element_size() for key, each in everything.items() if key in adapter)
    dtype = small.declared_dtype(base.files.get(f"{MODEL_FILES}/{small.CONFIG}"))
    return checkpoint, sum(each.numel() * (dtype or each.dtype).itemsize for each in everything.values())
