"""Storing fp32 numbers in fewer bits, so that the error is zero on average."""

import torch
import torch.nn.functional as F

BLOCK = 256
"""The most columns of one row that share a scale. Blocks never cross rows."""

_TINY = 1e-18  # its square is still a normal fp32 number


class Noise:
    """One step's random 16-bit numbers, looked up by an element's place in the whole weight.

    Rounding has no bias as long as an element's draws are independent from step to step. Elements may share
    draws, so one small table serves all weights. It depends on the seed and the step alone: replicas agree,
    and a checkpoint has no random state to save.
    """

    def __init__(self, seed: int, step: int, period: int, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed((seed * 1_000_003 + step) % 2**63)
        table = torch.randint(2**16, (period,), dtype=torch.int32, device=device, generator=generator)
        self.period = period
        self.table = table.repeat(2)

    def at(self, start: int, shape: torch.Size, use: int) -> torch.Tensor:
        """Draws for the elements from `start` on. The three `use`s of one element get different ones."""
        first = (start + use * (self.period // 3)) % self.period
        return self.table[first : first + shape.numel()].view(shape)


def rows_of(table: torch.Tensor, starts: torch.Tensor, width: int, use: int) -> torch.Tensor:
    """What `Noise.at` gives for `width` elements from each of `starts`. Compiled, it is read in place."""
    period = len(table) // 2
    return table.unfold(0, width, 1)[(starts + use * (period // 3)) % period]


def store(target: torch.Tensor, values: torch.Tensor, draws: torch.Tensor) -> None:
    """Write fp32 `values` to `target`, stochastically if that is bf16. Spoils `values`."""
    if target.dtype == torch.bfloat16:
        # bf16 is the upper half of fp32: the draw carries into it as often as the lower half is large.
        values.view(torch.int32).add_(draws).bitwise_and_(-(2**16))
    if target is not values:
        target.copy_(values)


def block_width(columns: int) -> int:
    """One that divides the row if there is any, since padding costs a copy."""
    for width in range(min(BLOCK, columns), min(BLOCK, columns) // 2, -1):
        if columns % width == 0:
            return width
    return BLOCK


def to_blocks(rows: torch.Tensor) -> torch.Tensor:
    width = block_width(rows.shape[1])
    spare = -rows.shape[1] % width
    return (F.pad(rows, (0, spare)) if spare else rows).unflatten(1, (-1, width))


def from_blocks(blocks: torch.Tensor, columns: int) -> torch.Tensor:
    return blocks.flatten(1)[:, :columns]


def decode_root(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The root of the second moment."""
    return from_blocks(to_blocks(codes).float().square_().mul_(scales[..., None]), codes.shape[1])


def encode_root(codes: torch.Tensor, scales: torch.Tensor, root: torch.Tensor, draws: torch.Tensor) -> None:
    """Codes are square roots again, which spans 65,025 to 1 within a block. None is 0: we divide by them."""
    blocks = to_blocks(root)
    scales.copy_(blocks.amax(-1).clamp_(min=_TINY).div_(255**2))
    levels = from_blocks((blocks / scales[..., None]).sqrt_(), codes.shape[1])
    codes.copy_(levels.add_(draws, alpha=2**-16).clamp_(1, 255))


def decode_ratio(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The first moment over the root of the second."""
    return from_blocks(to_blocks(codes).float().mul_(scales[..., None]), codes.shape[1])


def encode_ratio(codes: torch.Tensor, scales: torch.Tensor, ratio: torch.Tensor, draws: torch.Tensor) -> None:
    """The ratio is of one size for all elements, whatever their gradients, so even steps suit it."""
    blocks = to_blocks(ratio)
    scales.copy_(blocks.abs().amax(-1).clamp_(min=_TINY).div_(127))
    levels = from_blocks(blocks / scales[..., None], codes.shape[1])
    codes.copy_(levels.add_(draws, alpha=2**-16).floor_().clamp_(-127, 127))
