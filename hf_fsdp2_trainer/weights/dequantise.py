"""The tensors of an MXFP4 or FP8 checkpoint, read as those of an ordinary one. Only the rows asked for are unpacked."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ..runtime.errors import UserError
from .stored import Stored

_MXFP4_GROUP = 32
"""Values that share a scale. They take 16 bytes."""
_PIECE_VALUES = 2**18
"""Values that are unpacked at a time: few enough to stay in the processor's cache."""
_FP8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
"""What publishers call the scales beside a `weight`."""


def dequantised(
    files: Mapping[str, Stored], settings: Mapping[str, Any], dtype: torch.dtype, where: str
) -> dict[str, Stored]:
    """`settings` is the `quantization_config`. FP8 weights come in `dtype`, and MXFP4 ones in bf16, which is exact."""
    if settings.get("quant_method") == "mxfp4":
        return _from_mxfp4(files, where)
    if settings.get("quant_method") == "fp8":
        return _from_fp8(files, settings.get("weight_block_size", (128, 128)), dtype, where)
    return dict(files)


def _from_mxfp4(files: Mapping[str, Stored], where: str) -> dict[str, Stored]:
    tensors = dict(files)
    for key in [key for key in files if key.endswith("_blocks")]:
        name = key.removesuffix("_blocks")
        blocks, scales = tensors.pop(key), tensors.pop(f"{name}_scales", None)
        if scales is None or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_GROUP // 2):
            raise UserError(f"{where}: {key} has no {name}_scales of its shape. Copy or download the model again.")
        tensors[name] = _mxfp4_experts(blocks, scales)
    return tensors


def _mxfp4_experts(blocks: Stored, scales: Stored) -> Stored:
    """The files have `[experts, outputs, groups, bytes]`, and the model `[experts, inputs, outputs]`."""
    experts, outputs, groups = scales.shape
    shape = (experts, groups * _MXFP4_GROUP, outputs)

    def read(start: int, stop: int) -> torch.Tensor:
        rows = torch.empty(stop - start, *shape[1:], dtype=torch.bfloat16, device="cpu")
        for expert, matrix in enumerate(rows, start):
            codes, exponents = (each.read(expert, expert + 1)[0] for each in (blocks, scales))
            for at in _pieces(outputs, shape[1]):
                places = codes[at].int().add_(exponents[at, :, None].int() * 256)
                pairs = _mxfp4_pairs().index_select(0, places.flatten())
                matrix[:, at] = pairs.view(torch.bfloat16).view(-1, shape[1]).T
        return rows

    return Stored(shape, torch.bfloat16, read)


@functools.cache
def _mxfp4_pairs() -> torch.Tensor:
    """For each scale and each byte, the bits of its two values. Looking them up is faster than working them out."""
    every = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = convert_moe_packed_tensors(every.expand(1, 256, 1, 256), every.view(1, 256, 1), dtype=torch.bfloat16)
    return values[0].T.contiguous().view(torch.int32).flatten()


def _pieces(rows: int, width: int) -> list[slice]:
    step = max(1, _PIECE_VALUES // max(width, 1))
    return [slice(top, min(top + step, rows)) for top in range(0, rows, step)]


def _from_fp8(files: Mapping[str, Stored], block: Any, dtype: torch.dtype, where: str) -> dict[str, Stored]:
    tensors = {key: each for key, each in files.items() if not key.endswith(("activation_scale", ".qscale_act"))}
    for key, weight in files.items():
        if weight.dtype.is_floating_point and weight.dtype.itemsize == 1 and weight.dtype != torch.float8_e8m0fnu:
            stem = key.removesuffix("weight")
            names = [stem + name for name in _FP8_SCALES] if stem != key else [f"{key}_scale_inv"]
            if not (name := next((name for name in names if name in files), None)):
                raise UserError(
                    f"{where}: {key} is in FP8, but there is no {names[0]} to scale it.\n"
                    "The files are incomplete, or in another FP8 format than transformers'. Use the unquantised model."
                )
            scales = tensors.pop(name)
            if (sides := _block_sides(weight.shape, scales.shape, block)) is None:
                raise UserError(
                    f"{where}: {name} has shape {list(scales.shape)}, which does not tile the {list(weight.shape)} "
                    f"of {key} in blocks of {block}. The weights and the config do not belong together."
                )
            tensors[key] = _fp8_weight(weight, scales, sides, dtype)
    return tensors


def _block_sides(shape: tuple[int, ...], grid: tuple[int, ...], block: Any) -> tuple[int, ...] | None:
    """How many values along each dimension share a scale. The config's blocks may overhang the matrix."""
    grid = (*grid, *[1] * (len(shape) - len(grid)))  # one scale for the tensor, or for each expert
    if len(grid) != len(shape) or not all(grid):
        return None
    stated = (*[1] * (len(shape) - 2), *(block or shape[-2:]))
    if len(stated) == len(shape) and grid == tuple(map(_ceil_div, shape, stated)):
        return stated
    even = not any(size % count for size, count in zip(shape, grid, strict=True))
    return tuple(map(_ceil_div, shape, grid)) if even else None


def _ceil_div(size: int, part: int) -> int:
    return math.ceil(size / part)


def _fp8_weight(weight: Stored, scales: Stored, sides: tuple[int, ...], dtype: torch.dtype) -> Stored:
    grid = tuple(map(_ceil_div, weight.shape, sides))

    def read(start: int, stop: int) -> torch.Tensor:
        rows = torch.empty(stop - start, *weight.shape[1:], dtype=dtype, device="cpu")
        first = start // sides[0]
        factors = scales.read(first, _ceil_div(stop, sides[0])).reshape(-1, *grid[1:]) if len(rows) else rows
        # A byte is an exponent of two.
        factors = (factors.float() - 127).exp2() if scales.dtype == torch.uint8 else factors.float()
        codes = weight.read(start, stop).view(torch.uint8)
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(weight.dtype).float()
        for at in _pieces(len(rows), math.prod(weight.shape[1:])):
            spread = factors[(start + torch.arange(at.start, at.stop, device="cpu")) // sides[0] - first]
            for dim, side in enumerate(sides[1:], start=1):
                spread = spread.unsqueeze(dim + 1).expand(*spread.shape[: dim + 1], side, *spread.shape[dim + 1 :])
                spread = spread.flatten(dim, dim + 1).narrow(dim, 0, weight.shape[dim])
            rows[at] = values.index_select(0, codes[at].flatten().int()).view(spread.shape).mul_(spread)
        return rows

    return Stored(weight.shape, dtype, read)
