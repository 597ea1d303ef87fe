"""`ensure_weight_tying`: the head's adapter is the transpose of the embedding's.

PEFT makes them two parameters on one piece of memory, so each has its own gradient and optimizer state, and both
updates add up. Shards of a matrix and of its transpose can't share memory, so here the updates are added after
each step.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..models.names import adapters_of, unwrap
from ..runtime.region import Region, local
from ..weights.stored import held


def keep_adapters_tied(model: nn.Module) -> None:
    """Call once, after sharding. It holds for any optimizer, also one in a user's own loop."""
    plain: Any = unwrap(model)
    for adapter, config in adapters_of(model).items():
        for name, head in plain.named_modules():
            if name.rpartition(".")[2] in (getattr(config, "target_modules_to_tie", None) or ()):
                table = plain.get_input_embeddings()
                _tie(model, table.lora_embedding_A[adapter], head.lora_B[adapter].weight)
                _tie(model, table.lora_embedding_B[adapter], head.lora_A[adapter].weight)


def _tie(model: nn.Module, matrix: Any, transpose: Any) -> None:
    before: list[torch.Tensor] = []

    @torch.no_grad()
    def whole(weight: Any) -> torch.Tensor:
        return weight.to(weight.device_mesh.device_type).full_tensor().to(torch.float32, copy=True)

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if any(each is matrix or each is transpose for group in optimizer.param_groups for each in group["params"]):
            before[:] = [whole(matrix)]

    def after_step(*_: Any) -> None:
        if before:
            both = whole(matrix) + (whole(transpose).T - before.pop())
            for weight, values in ((matrix, both), (transpose, both.T)):
                local(weight).copy_(held(values).part(Region.of(weight)))

    for handle in (register_optimizer_step_pre_hook(before_step), register_optimizer_step_post_hook(after_step)):
        weakref.finalize(model, handle.remove)
