"""The gradients that FSDP alone would get wrong: those of scalars, and of weights that only some ranks use."""

import functools
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from ..runtime import ranks
from ..runtime.region import local
from ..weights.shards import reshard


def average_scalars_at_once(model: nn.Module) -> None:
    """For a loop that never calls `LooseGradients.settle`. Every rank must then use each scalar."""
    for weight in model.parameters():
        if not weight.ndim and weight.requires_grad:
            weight.register_hook(lambda grad: grad.new_tensor(ranks.total([grad.item()])[0] / ranks.world_size()))


class LooseGradients:
    """FSDP can't shard a scalar, so each rank holds it whole."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._weights = {name: weight for name, weight in model.named_parameters() if not weight.ndim}
        self._watched: set[str] = set()
        self._used: set[str] = set()

    def allow_unused(self) -> None:
        """A rank that does not use a weight sends zeros, or the ranks' collectives would differ."""
        self._model.set_reduce_scatter_unused_params(True)
        reshard(self._model)
        self._weights = dict(self._model.named_parameters())
        for prefix, unit in self._model.named_modules():
            if isinstance(unit, FSDPModule):
                self._watch_once_gathered(unit, prefix)

    def _watch_once_gathered(self, unit: Any, prefix: str) -> None:
        # FSDP makes each gathered parameter once, and then only refills it.
        def watch(*_: Any) -> None:
            handle.remove()
            for name, gathered in unit.named_parameters(prefix):
                if gathered is not self._weights[name] and name not in self._watched and gathered.is_floating_point():
                    self._watched.add(name)
                    learns = gathered.requires_grad  # a frozen one takes no hook, and may be opened later
                    gathered.requires_grad_().register_post_accumulate_grad_hook(functools.partial(self._note, name))
                    gathered.requires_grad_(learns)

        handle = unit.register_forward_pre_hook(watch)

    def _note(self, name: str, _: torch.Tensor) -> None:
        self._used.add(name)

    def _has_gradient(self, name: str, weight: nn.Parameter) -> bool:
        # A loss may also reach a weight through `full_tensor()`.
        return weight.grad is not None and (name in self._used or not weight.ndim or bool(local(weight.grad).any()))

    def settle(self) -> None:
        """After a step's last backward pass. What no rank used has no gradient, as in one process. Collective."""
        if not self._weights or ranks.world_size() == 1:
            return
        weights = list(self._weights.values())
        scalars = [0.0 if weight.ndim or weight.grad is None else weight.grad.item() for weight in weights]
        totals = ranks.total([*(self._has_gradient(*each) for each in self._weights.items()), *scalars])
        self._used.clear()
        for weight, users, total in zip(weights, totals, totals[len(weights) :], strict=False):
            if not users:
                weight.grad = None
            elif not weight.ndim:
                weight.grad = torch.full_like(weight, total / ranks.world_size())
