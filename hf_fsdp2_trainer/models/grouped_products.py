"""Matrix products in which each run of rows has a matrix of its own."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.functional import grouped_mm, pad
from torch.utils.flop_counter import register_flop_formula

_ALIGNMENT_BYTES = 16


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`[rows, in]` by `[groups, in, out]`. `ends` is int32 and says where each group's rows end. Any may have none."""
    inputs, outputs = matrices.shape[1:]
    multiple = _ALIGNMENT_BYTES // rows.dtype.itemsize
    more_inputs, more_outputs = -inputs % multiple, -outputs % multiple
    if more_inputs or more_outputs:  # the kernel takes no other widths. In practice this pads a LoRA rank, such as 4.
        padded = pad(rows, (0, more_inputs)), pad(matrices, (0, more_outputs, 0, more_inputs))
        return grouped_product(*padded, ends)[:, :outputs]
    rows, matrices = rows.contiguous(), matrices if matrices.mT.is_contiguous() else matrices.contiguous()
    if torch.compiler.is_compiling() or not len(rows) or (isinstance(rows, FakeTensor) and rows.dtype == torch.float32):
        return _product(rows, matrices, ends)
    # torch's own saves its inputs before it runs, so activation checkpointing stops short of a block's last product.
    return grouped_mm(rows, matrices, offs=ends)


@torch.library.custom_op("hf_fsdp2::grouped_product", mutates_args=())
def _product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """The same kernel as an operator of our own. torch's takes no empty input, and has no shape rule for fp32.

    With a matrix on the right, the groups lie along the side that is summed, and each gives a matrix.
    """
    if not left.numel():
        return _empty_product(left, right, ends).zero_()
    return grouped_mm(left, right, offs=ends)


def _empty_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if right.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    rows, matrices, ends = inputs
    ctx.transposed = not matrices.is_contiguous()
    ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, matrices, ends)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    grad, of_matrices = grad.contiguous(), None
    if rows is not None:  # laid out as the weight is, so that autograd takes it with no copy
        of_matrices = _product(grad.T, rows, ends).mT if ctx.transposed else _product(rows.T, grad, ends)
    return _product(grad, matrices.mT, ends) if ctx.needs_input_grad[0] else None, of_matrices, None


@register_flop_formula(torch.ops.hf_fsdp2.grouped_product)
def _flops(left: torch.Size, right: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * left[0] * left[1] * right[-1]


_product.register_fake(_empty_product)
_product.register_autograd(_gradients, setup_context=_keep_inputs)
