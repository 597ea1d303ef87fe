"""Frozen weights in 4-bit NormalFloat (Dettmers et al., 2023, "QLoRA").

A packed weight has one row for each row of the real one: that row's codes, its scales, then its masks. No
block crosses a row, so FSDP shards it like any other weight, and any number of ranks holds the same values. The
bytes are viewed as the compute dtype, so that FSDP gathers them with the rest of the block and never casts them.

On CUDA, FSDP's copies turn every bf16 NaN into the same one (pytorch#159333), and torch 2.11 can't shard
integers. So each run of codes is XORed with a mask under which none of it reads as a NaN.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..runtime import fusion
from ..runtime.errors import UserError
from .parts import parts_of

BLOCK = 64
"""Weights that share a scale. The scale is bf16, which with the masks makes about 4.3 bits for each weight."""

_BLOCK_BYTES = BLOCK // 2 + 2
_PIECE = 2**22  # weights that are quantised at a time


def levels() -> torch.Tensor:
    """Sixteen quantiles of the normal distribution, from -1 to 1, with an exact 0."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    above = torch.special.ndtri(torch.linspace(0.5, outermost, 9, device="cpu"))
    below = -torch.special.ndtri(torch.linspace(outermost, 0.5, 8, device="cpu"))[:-1]
    return torch.cat([below, above]) / above[-1]


def _blocks(columns: int) -> int:
    return -(-columns // BLOCK)


def _runs(columns: int) -> int:
    """How many masks a row has. Up to four blocks share one."""
    blocks = _blocks(columns)
    return blocks // (4 if blocks % 4 == 0 else 2 if blocks % 2 == 0 else 1)  # math.gcd would not compile


def packed_width(columns: int, dtype: torch.dtype) -> int:
    return -(-(_blocks(columns) * _BLOCK_BYTES + _runs(columns)) // dtype.itemsize)


def _masks(runs: torch.Tensor) -> torch.Tensor:
    """For each run of bytes, the lowest mask that leaves no odd byte with its low seven bits all set.

    Those bits are the top of an exponent. A run has at most 64 odd bytes and each rules out one mask, so there
    is always a mask of at most 64, which is itself safe to store.
    """
    ruled_out = (~runs[..., 1::2] & 0x7F).long()
    return runs.new_zeros(*runs.shape[:2], 128).scatter_(-1, ruled_out, 1).argmin(-1).to(torch.uint8)


def pack(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Quantise some rows of a weight."""
    count, columns = rows.shape
    blocks = F.pad(rows.float(), (0, -columns % BLOCK)).view(count, _blocks(columns), BLOCK)
    scales = blocks.abs().amax(-1).bfloat16()
    table = levels().to(rows.device)
    scaled = blocks / scales.float().clamp(min=1e-30)[..., None]
    codes = torch.bucketize(scaled, (table[1:] + table[:-1]) / 2, out_int32=True).to(torch.uint8).flatten(1)
    runs = (codes[:, ::2] * 16 + codes[:, 1::2]).unflatten(1, (_runs(columns), -1))
    masks = _masks(runs)
    packed = torch.cat([(runs ^ masks[..., None]).flatten(1), scales.view(torch.uint8), masks], dim=1)
    return F.pad(packed, (0, -packed.shape[1] % dtype.itemsize)).view(dtype)


def fill(packed: torch.Tensor, rows: torch.Tensor) -> None:
    """Quantise `rows` into `packed`, on its device, with little scratch memory."""
    height = max(1, _PIECE // rows.shape[1])
    for top in range(0, len(rows), height):
        packed[top : top + height].copy_(pack(rows[top : top + height].to(packed.device), packed.dtype))


def pair_table(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For each byte, its two levels as one integer, so that one look-up fetches both."""
    pairs = torch.cartesian_prod(levels(), levels()).to(device, dtype)
    return pairs.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten()


def code_pairs(packed: torch.Tensor, columns: int) -> torch.Tensor:
    """Each byte of codes, unmasked and as int32, by row and run."""
    raw, blocks, runs = packed.view(torch.uint8), _blocks(columns), _runs(columns)
    masks = raw[:, blocks * _BLOCK_BYTES :][:, :runs, None].int()  # so that one pass both unmasks and widens
    return raw[:, : blocks * BLOCK // 2].unflatten(1, (runs, -1)) ^ masks


def unpack(packed: torch.Tensor, columns: int, pairs: torch.Tensor) -> torch.Tensor:
    """The weight that `packed` stands for, in its dtype."""
    return _decode(packed.view(torch.uint8), packed.view(torch.bfloat16), pairs, columns, packed.dtype)


def _decode(
    raw: torch.Tensor, halves: torch.Tensor, pairs: torch.Tensor, columns: int, dtype: torch.dtype
) -> torch.Tensor:
    """`raw` and `halves` are the packed weight as bytes and as bf16. `pairs` is `pair_table`, or its two columns."""
    count, blocks = raw.shape[0], _blocks(columns)
    scales = halves[:, blocks * BLOCK // 4 : blocks * _BLOCK_BYTES // 2]
    codes = code_pairs(raw, columns)
    values = pairs[codes] if pairs.ndim == 2 else pairs.index_select(0, codes.flatten()).view(dtype)
    return values.view(count, blocks, BLOCK).mul_(scales[..., None]).flatten(1)[:, :columns]


_fused_decode = fusion.Kernel(_decode, "NF4's unpacking")


@torch.library.custom_op("hf_fsdp2::nf4_unpack", mutates_args=())
def fused_unpack(packed: torch.Tensor, columns: int, pairs: torch.Tensor) -> torch.Tensor:
    """`unpack` in one kernel. As an operator it also compiles under selective checkpointing, and can be planned."""
    # The compiler would write a tensor out to view it in a dtype of another size, so all such views are made here.
    raw, halves = (fusion.any_size(packed.view(dtype)) for dtype in (torch.uint8, torch.bfloat16))
    levels = pairs.view(packed.dtype).view(-1, 2).detach()
    with torch.no_grad(), torch.autocast(packed.device.type, enabled=False):  # one graph for both passes
        return _fused_decode(raw, halves, levels, columns, packed.dtype).contiguous()


@fused_unpack.register_fake
def _unpacked_shape(packed: torch.Tensor, columns: int, pairs: torch.Tensor) -> torch.Tensor:
    return packed.new_empty(packed.shape[0], columns)


def _input_gradient(
    grad: torch.Tensor, packed: torch.Tensor, columns: int, pairs: torch.Tensor, fused: bool
) -> torch.Tensor:
    return grad @ (fused_unpack if fused else unpack)(packed, columns, pairs).to(grad.dtype)


# For compiled blocks. Seeing both passes unpack a weight, the compiler would do it once and keep the result.
_opaque_input_gradient = torch.library.custom_op("hf_fsdp2::nf4_input_gradient", _input_gradient, mutates_args=())
_opaque_input_gradient.register_fake(lambda grad, packed, columns, *_: grad.new_empty(*grad.shape[:-1], columns))


class _Multiply(torch.autograd.Function):
    """Keeps the packed weight for the backward pass. Autograd alone would keep the unpacked one."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, packed: torch.Tensor, pairs: torch.Tensor, fused: bool) -> torch.Tensor:
        ctx.save_for_backward(packed, pairs)
        ctx.columns, ctx.fused = inputs.shape[-1], fused
        return F.linear(inputs, (fused_unpack if fused else unpack)(packed, ctx.columns, pairs))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:  # type: ignore[override]
        packed, pairs = ctx.saved_tensors
        gradient = _opaque_input_gradient if torch.compiler.is_compiling() else _input_gradient
        return gradient(grad, packed, ctx.columns, pairs, ctx.fused), None, None, None


class NF4Linear(nn.Linear):
    """A frozen linear layer whose `weight` is packed. Its unpacking is compiled if `why_eager` is None."""

    def __init__(self, linear: nn.Linear, pairs: torch.Tensor, why_eager: str | None = "not asked for") -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        dtype = linear.weight.dtype
        shape = (self.out_features, packed_width(self.in_features, dtype))
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
        self.bias = linear.bias
        self.pairs = pairs  # not a buffer, which `to_empty` would wipe
        self.why_eager = why_eager

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output = _Multiply.apply(input, self.weight, self.pairs, self.why_eager is None)
        return output if self.bias is None else output + self.bias


def quantize(model: Any, device: torch.device) -> None:
    """Swap the language model's frozen linear layers for packed ones, on a model that is still on meta."""
    if any(getattr(config, "use_dora", False) for config in getattr(model, "peft_config", {}).values()):
        raise UserError("sharding.quantize: DoRA reads the base weights, which nf4 packs.\nTurn one of them off.")
    language = {name: model.get_parameter(name) for name, part in parts_of(model).items() if part == "language"}
    frozen = {name: weight.numel() for name, weight in language.items() if weight.ndim > 1 and not weight.requires_grad}
    linears = {
        name: each for name, each in model.named_modules() if type(each) is nn.Linear and f"{name}.weight" in frozen
    }
    count = sum(frozen[f"{name}.weight"] for name in linears)
    if 2 * count <= sum(frozen.values()):
        raise UserError(
            "sharding.quantize: nf4 packs frozen nn.Linear layers, and they hold little or none of this "
            "language model (fused experts and Conv1D layers are not packed).\nSet sharding.quantize=null."
        )
    tables = {dtype: pair_table(dtype, device) for dtype in {one.weight.dtype for one in linears.values()}}
    why_eager = fusion.why_eager(device, count, gains_on_cpu=False)  # a look-up does not vectorise there
    for name, linear in linears.items():
        model.set_submodule(name, NF4Linear(linear, tables[linear.weight.dtype], why_eager).train(linear.training))


def mark_packed(model: nn.Module) -> None:
    """Note on each packed weight the shape that it has in the files. Sharding drops such notes."""
    for module in model.modules():
        if isinstance(module, NF4Linear):
            module.weight.source_shape = (module.out_features, module.in_features)  # type: ignore[attr-defined]


def source_shape(weight: torch.Tensor) -> tuple[int, ...]:
    """After `mark_packed`, for any weight, packed or not."""
    return getattr(weight, "source_shape", tuple(weight.shape))


def is_packed(weight: torch.Tensor) -> bool:
    return hasattr(weight, "source_shape")
