"""AdamW's arithmetic on some rows of a weight. The same source runs eagerly and compiled, on any device."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..runtime.fusion import Kernel, any_size
from . import rounding

Tensors = dict[str, torch.Tensor]
Draws = list[torch.Tensor]

PLAIN = ("exp_avg", "exp_avg_sq")
CODED = ("ratio_codes", "ratio_scales", "root_codes", "root_scales")

# Elements in one call of the compiled update. A CPU keeps fp32 values in memory between its loops, and a GPU does not.
_FUSED_HOST_PIECE = 2**19
_FUSED_DEVICE_PIECE = 2**30


class Factors(NamedTuple):
    """One step's scalars. Floats when eager, and tensors when compiled, where a new float would be a new graph."""

    first_gain: Any
    second_kept: Any
    second_gain: Any
    weight_kept: Any
    eps: Any
    size: Any

    @staticmethod
    def of(group: dict[str, Any], step: int) -> "Factors":
        (beta1, beta2), rate = group["betas"], float(group["lr"])
        correction = math.sqrt(1 - beta2**step)
        size = rate * correction / (1 - beta1**step)
        return Factors(1 - beta1, beta2, 1 - beta2, 1 - rate * group["weight_decay"], group["eps"] * correction, -size)


def update(piece: Tensors, draws: Draws, factors: Factors) -> None:
    first, second = read_moments(piece)
    grad, weight = piece["grad"].float(), piece["weight"].float()
    first.lerp_(grad, factors.first_gain)
    second.mul_(factors.second_kept).addcmul_(grad, grad, value=factors.second_gain)
    if isinstance(factors.weight_kept, torch.Tensor) or factors.weight_kept != 1:
        weight.mul_(factors.weight_kept)
    weight.addcdiv_(first, second.sqrt().add_(factors.eps), value=factors.size)
    rounding.store(piece["weight"], weight, draws[0])
    write_moments(piece, first, second, draws)


def update_from_table(piece: Tensors, places: torch.Tensor, table: torch.Tensor, factors: torch.Tensor) -> None:
    """`places` has the place in the noise's `table` of each row's first element."""
    draws = [rounding.rows_of(table, places, piece["weight"].shape[1], use) for use in range(3)]
    update(piece, draws, Factors(*factors.unbind()))


_compiled = Kernel(update_from_table, "The optimizer's update")


@torch.library.custom_op("hf_fsdp2::adamw_update", mutates_args=("weight", "states"))
def fused_update(
    weight: torch.Tensor,
    grad: torch.Tensor,
    states: list[torch.Tensor],
    places: torch.Tensor,
    table: torch.Tensor,
    factors: torch.Tensor,
) -> None:
    """`update_from_table`, compiled. `states` are `PLAIN` or `CODED`. As an operator it can be planned."""
    names = ("weight", "grad", *(CODED if len(states) == len(CODED) else PLAIN))
    most = _FUSED_HOST_PIECE if weight.device.type == "cpu" else _FUSED_DEVICE_PIECE
    count = min(-(-weight.numel() // most), len(weight))
    for where, *parts in zip(*(each.tensor_split(count) for each in (places, weight, grad, *states)), strict=True):
        for piece, starts in _with_equal_blocks(dict(zip(names, parts, strict=True)), where):
            _compiled({name: any_size(each) for name, each in piece.items()}, any_size(starts), table, factors)


def _with_equal_blocks(piece: Tensors, places: torch.Tensor) -> Iterator[tuple[Tensors, torch.Tensor]]:
    """A row's shorter last block goes apart, since Inductor's CPU code would skip it (pytorch#195582)."""
    columns = piece["weight"].shape[1]
    last = columns % rounding.block_width(columns)
    if not last or "root_codes" not in piece:
        yield piece, places
        return
    cuts = {name: -1 if name.endswith("_scales") else -last for name in piece}
    yield {name: each[:, : cuts[name]] for name, each in piece.items()}, places
    yield {name: each[:, cuts[name] :] for name, each in piece.items()}, places + (columns - last)


def read_moments(piece: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    if "root_codes" not in piece:
        return piece["exp_avg"].float(), piece["exp_avg_sq"].float()
    root = rounding.decode_root(piece["root_codes"], piece["root_scales"])
    first = rounding.decode_ratio(piece["ratio_codes"], piece["ratio_scales"]).mul_(root)
    return first, root.square_()


def write_moments(piece: Tensors, first: torch.Tensor, second: torch.Tensor, draws: Draws) -> None:
    if "root_codes" not in piece:
        rounding.store(piece["exp_avg_sq"], second, draws[1])
        rounding.store(piece["exp_avg"], first, draws[2])
        return
    rounding.encode_root(piece["root_codes"], piece["root_scales"], second.sqrt_(), draws[1])
    # Over the root as it was stored, so that its rounding error cancels when the two are multiplied.
    first.div_(rounding.decode_root(piece["root_codes"], piece["root_scales"]))
    rounding.encode_ratio(piece["ratio_codes"], piece["ratio_scales"], first, draws[2])
