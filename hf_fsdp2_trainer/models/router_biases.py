"""The biases by which some routers choose their experts. They have no gradient, and bf16 is too coarse for them:
experts are told apart by small differences between biases that may all be large.
"""

import torch
from torch import nn

_NAMES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


def is_router_bias(name: str) -> bool:
    return name.rpartition(".")[2] in _NAMES


def biases_among_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Most models hold them as buffers, which FSDP leaves alone. It gathers a parameter in the compute precision."""
    return {name: weight for name, weight in model.named_parameters() if is_router_bias(name)}


def hold_biases_as_buffers(model: nn.Module) -> None:
    """For a model with no weights yet. Their names and types stay."""
    for name, weight in biases_among_parameters(model).items():
        if not weight.requires_grad:
            path, _, leaf = name.rpartition(".")
            delattr(owner := model.get_submodule(path), leaf)
            owner.register_buffer(leaf, torch.zeros(weight.shape, dtype=weight.dtype))
