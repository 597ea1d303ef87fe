"""Swapping a model's parameters, with tied ones staying tied."""

from collections.abc import Callable, Mapping

import torch
from torch import nn


def replace_parameters(model: nn.Module, make: Callable[[str, nn.Parameter], torch.Tensor | None]) -> None:
    """Put `make(name, parameter)` in each parameter's place, unless it is None."""
    made = {}
    for name, old in model.named_parameters():
        tensor = make(name, old)
        made[old] = old if tensor is None else nn.Parameter(tensor, requires_grad=old.requires_grad)
    set_tensors(model, {name: made[old] for name, old in model.named_parameters(remove_duplicate=False)})


def set_tensors(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, tensor)


def take_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Move the parameters to the meta device, and return the values of those that had any."""
    values = {name: weight.detach() for name, weight in model.named_parameters() if not weight.is_meta}
    replace_parameters(model, lambda _, weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    return values
