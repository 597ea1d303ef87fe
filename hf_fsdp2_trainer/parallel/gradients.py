"""The norm of sharded gradients, clipping, and whether the updates have left the weights finite."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..runtime import ranks
from ..runtime.region import Region, local
from ..weights.shards import model_tensors
from .layout import Layout


def _shards(model: nn.Module) -> dict[int, list[Tensor]]:
    """This rank's gradients, by the number of ranks that hold the same ones."""
    shards = defaultdict(list)
    for weight in model.parameters():
        if weight.grad is not None and (shard := local(weight.grad)).numel():
            shards[Region.of(weight.grad).replicas].append(shard)
    return shards


def norm_and_loss(model: nn.Module, layout: Layout, loss: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of the whole gradient and the mean of the ranks' losses, in one collective.

    Both are the same on every rank, so all ranks decide alike on them.
    """
    squares = loss.new_zeros((), dtype=torch.float32)
    for replicas, grads in _shards(model).items():
        squares += _squares(grads).to(loss.device) / replicas
    both = torch.stack([squares, loss.float() / layout.world_size])
    dist.all_reduce(both)
    return both[0].sqrt(), both[1]


def _squares(grads: list[Tensor]) -> Tensor:
    if grads[0].device.type == "cpu":
        # One running fp32 sum over millions of values loses digits, and how many depends on the sharding.
        norms = [torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).square().sum() for grad in grads]
        return torch.stack(norms).sum()
    return torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).square().sum()


def multiply(model: nn.Module, factor: float) -> None:
    for grads in _shards(model).values():
        torch._foreach_mul_(grads, factor)


def clip(model: nn.Module, norm: Tensor, most: float) -> None:
    for grads in _shards(model).values():
        torch._foreach_mul_(grads, (most / (norm + 1e-6)).clamp(max=1.0).to(grads[0].device))


@torch.no_grad()
def first_not_finite(model: nn.Module) -> str | None:
    """The name of a trained weight that holds inf or nan on any rank. Collective."""
    shards = {name: local(each) for name, each in model_tensors(model).items() if each.requires_grad}
    # The extremes show both, and take no copy of a shard.
    extremes = {name: torch.stack(shard.aminmax()).float().cpu() for name, shard in shards.items() if shard.numel()}
    own = next((name for name, pair in extremes.items() if not pair.isfinite().all()), None)
    return next(filter(None, ranks.gather(own)), None)
