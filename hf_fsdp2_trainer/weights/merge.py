"""Fold an adapter into its base weights, one layer at a time. PEFT does the arithmetic."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn

from ..models.names import plain_name, unwrap
from ..runtime.errors import UserError
from .keys import plain_view
from .shards import model_tensors
from .stored import Stored, computed

_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def merged_tensors(
    model: Any, tensors: Mapping[str, Stored], saved: Collection[str], start: bool | str
) -> dict[str, Stored]:
    """A plain model with the adapted model's logits. Tied names give the same object, unless they now differ.

    `model` is a `PeftModel` on the meta device. `tensors` has what it would hold, and those that are not `saved`
    are the base model's. `start` is the adapter's `init_lora_weights`.
    """
    state = model_tensors(model)
    stored = {id(state[name]): tensor for name, tensor in tensors.items()}
    plain = plain_view(model).state_dict(keep_vars=True)
    values = {name: stored[id(tensor)] for name, tensor in plain.items()}

    latest: dict = {}
    own = {plain_name(name) for name in saved}
    for path, layer in _adapted_layers(unwrap(model)):
        if isinstance(layer, ModulesToSaveWrapper):
            trained = layer.modules_to_save[model.active_adapter].state_dict(keep_vars=True)
            values |= {f"{path}.{name}": stored[id(tensor)] for name, tensor in trained.items()}
            continue
        # Each layer gets a copy of its weight. PEFT would add the adapters of tied layers to both.
        outputs = {name: values[f"{path}.{name}"].meta().float() for name in plain_view(layer).state_dict()}
        redo = str(start).lower() not in _LEAVE_THE_BASE and f"{path}.weight" not in own
        merge = functools.partial(_merge, layer, stored, str(start).lower() if redo else None)
        values |= {f"{path}.{name}": each for name, each in computed(outputs, merge, latest).items()}

    first: dict[int, str] = {}
    for name, tensor in plain.items():
        ours, theirs = values[name], values[first.setdefault(id(tensor), name)]
        if ours is not theirs and ours.whole().float().allclose(theirs.whole().float(), rtol=1e-6, atol=1e-7):
            values[name] = theirs
    return values


def _adapted_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _adapted_layers(child, f"{path}.{name}" if path else name)


@torch.no_grad()
def _merge(layer: Any, stored: Mapping[int, Stored], start: str | None) -> dict[str, torch.Tensor]:
    # A deep copy takes whatever its memo already has: here, real tensors in place of the meta ones.
    keys = {id(tensor) for tensor in layer.state_dict(keep_vars=True).values()}
    memo = {key: nn.Parameter(stored[key].to(torch.float32).whole(), requires_grad=False) for key in keys}
    layer = copy.deepcopy(layer, memo)
    if isinstance(inner := getattr(layer, "base_layer", None), TrainableTokensWrapper):  # a tied head with both
        layer.base_layer = inner.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if start and getattr(layer, "lora_A", None):
        _start_again(layer, start)
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            merged = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            return merged.state_dict()
        layer.merge()
    except (NotImplementedError, RuntimeError) as error:
        raise UserError(f"--merge: PEFT can't fold this adapter into the weights. {error}") from None
    return layer.get_base_layer().state_dict()


def _start_again(layer: Any, start: str) -> None:
    """Take the adapter's first values out of the base weight, as PEFT does when it loads the adapter."""
    trained = {name: tensor.clone() for name, tensor in layer.state_dict().items() if name.startswith("lora_")}
    if start.startswith("pissa"):
        layer.pissa_init("default", start)
    elif start == "olora":
        layer.olora_init("default")
    else:
        raise UserError(
            f"--merge: init_lora_weights={start} changed the base weights, and the adapter does not hold them. "
            "Use PEFT's merge_and_unload."
        )
    layer.load_state_dict(trained, strict=False)
