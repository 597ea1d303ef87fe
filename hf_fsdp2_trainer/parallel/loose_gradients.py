"""The gradients that FSDP alone would get wrong: those of scalars, and of weights that only some ranks use."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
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

    def settle(self, device: torch.device) -> torch.Tensor:
        """After a step's last backward pass. Averages the scalars' gradients, and waits for nothing. Collective.

        Returns how many ranks used each weight, for `drop_unused`.
        """
        if not self._weights or ranks.world_size() == 1:
            return torch.zeros(0, device=device)
        weights = list(self._weights.values())
        given = {at: weight.grad for at, weight in enumerate(weights) if weight.grad is not None}
        seen = [at in given and (name in self._used or not given[at].ndim) for at, name in enumerate(self._weights)]
        self._used.clear()
        both = torch.tensor([seen, [0] * len(seen)], dtype=torch.float32).to(device, non_blocking=True)
        users, sums = both
        for at, grad in given.items():
            if not grad.ndim:
                sums[at] = grad
            elif not seen[at]:  # a loss may also reach a weight through `full_tensor()`
                users[at] = local(grad).any()
        dist.all_reduce(both)
        for at, weight in enumerate(weights):
            if not weight.ndim and weight.requires_grad:
                weight.grad = (sums[at] / ranks.world_size()).to(weight)
        return users

    def drop_unused(self, users: Sequence[float]) -> None:
        """What no rank used has no gradient, as in one process. Until now it was zero, and so no part of the norm."""
        for weight, count in zip(self._weights.values(), users, strict=False):
            if not count:
                weight.grad = None
