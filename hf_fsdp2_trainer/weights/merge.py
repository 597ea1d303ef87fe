"""Fold an adapter into its base weights, one layer at a time. PEFT does the arithmetic."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn

from ..models.names import plain_name
from .keys import plain_view
from .shards import model_tensors
from .stored import Stored, computed


def merged_tensors(model: Any, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """What `merge_and_unload` would leave, under plain names.

    `model` is a `PeftModel` on the meta device. `tensors` has what it would hold.
    """
    state = model_tensors(model)
    stored = {id(state[name]): tensor for name, tensor in tensors.items()}
    plain = plain_view(model).state_dict(keep_vars=True)
    values = {id(tensor): stored[id(tensor)] for tensor in plain.values() if id(tensor) in stored}

    # Tied layers are merged into the same weight, one after the other.
    by_weight: dict[int, list[Any]] = {}
    for layer in _adapted_layers(model):
        by_weight.setdefault(next(iter(_base_tensors(layer).values())), []).append(layer)
    latest: dict = {}
    for layers in by_weight.values():
        outputs = {key: stored[key].meta().float() for layer in layers for key in _base_tensors(layer).values()}
        values |= computed(outputs, functools.partial(_merge, layers, stored), latest)

    copies = {
        plain_name(f"{path}.{name}"): stored[id(tensor)]
        for path, module in model.named_modules()
        if isinstance(module, ModulesToSaveWrapper)
        for name, tensor in module.modules_to_save[model.active_adapter].state_dict(keep_vars=True).items()
    }
    return {name: copies.get(name) or values[id(tensor)] for name, tensor in plain.items()}


def _adapted_layers(module: nn.Module) -> list[Any]:
    if isinstance(module, ModulesToSaveWrapper):
        return []
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return [module]
    return [layer for child in module.children() for layer in _adapted_layers(child)]


def _base_tensors(layer: nn.Module) -> dict[str, int]:
    """The id of each tensor that the layer has without its adapter."""
    return {name: id(tensor) for name, tensor in plain_view(layer).state_dict(keep_vars=True).items()}


@torch.no_grad()
def _merge(layers: list[Any], stored: Mapping[int, Stored]) -> dict[int, torch.Tensor]:
    # A deep copy takes whatever its memo already has: here, real tensors in place of the meta ones.
    memo: dict[int, Any] = {}
    for layer in layers:
        for key in {id(tensor) for tensor in layer.state_dict(keep_vars=True).values()} - memo.keys():
            memo[key] = nn.Parameter(stored[key].to(torch.float32).whole(), requires_grad=False)
    results: dict[int, torch.Tensor] = {}
    for layer, counterpart in zip(layers, copy.deepcopy(layers, memo), strict=True):
        if hasattr(counterpart, "unload_and_optionally_merge_module"):
            merged = counterpart.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            counterpart.merge()
            merged = counterpart.get_base_layer()
        results |= {key: merged.state_dict()[name] for name, key in _base_tensors(layer).items()}
    return results
