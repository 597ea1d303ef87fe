"""What happens inside a kernel, where a trace can't see: its arithmetic and its scratch memory."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .fakes import tensors_in
from .timeline import ALL_TO_ALL

_VARLEN, _VARLEN_BACKWARD = "_varlen_attn", "_varlen_attn_backward"
_SDPA = "_scaled_dot_product_flash_attention_for_cpu"
_SDPA_BACKWARD = f"{_SDPA}_backward"

# For each collective: its name, and the places of its whole buffer and its group among the arguments.
COLLECTIVES = {
    "_allgather_base_": ("all_gather", 0, 2),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 2),
    "allreduce_": ("all_reduce", 0, 1),
    "alltoall_base_": (ALL_TO_ALL, 1, 2),
}


THIN = 100
"""Operations for each byte, below which a product waits for memory on any card. LoRA's products are like this."""


def matmul_flops(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    if func._opname == "_grouped_mm":  # each row meets only its own expert, wherever the groups end
        left, right = args[:2]
        return 2 * left.shape[-2:].numel() * right.shape[-1] * (len(left) if left.ndim == right.ndim == 3 else 1)
    packet = torch.ops.aten.addmm if func is torch.ops.aten.addmm_.default else func.overloadpacket
    return flop_registry[packet](*args, **kwargs, out_val=result) if packet in flop_registry else 0


def attention_flops(name: str, args: Any, kwargs: Any) -> float:
    """Two products forward and five backward, and half of that where the mask is causal."""
    if name in (_VARLEN, _VARLEN_BACKWARD):
        query, bounds, window = (args[0], args[3], args[9]) if name == _VARLEN else (args[1], args[6], args[13])
        lengths = bounds.diff().tolist()
        unseen = sum(max(0, length - window[0] - 1) ** 2 for length in lengths) if window[0] >= 0 else 0
        pairs, causal = (sum(length**2 for length in lengths) - unseen) * query.shape[1], window[1] == 0
    elif name in (_SDPA, _SDPA_BACKWARD):
        query, key, flag = (args[0], args[1], 4) if name == _SDPA else (args[1], args[2], 7)
        pairs = query.shape[:-1].numel() * key.shape[-2]
        causal = args[flag] if len(args) > flag else kwargs.get("is_causal", False)
    else:
        return 0
    return (10 if name.endswith("backward") else 4) * pairs * query.shape[-1] / (2 if causal else 1)


def read_and_written(func: Any, args: Any, kwargs: Any, result: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors that a kernel goes through."""
    name, inputs, outputs = func._opname, tensors_in([args, kwargs]), tensors_in(result)
    if name == "all_gather_copy_in":  # it is given the whole buffer, and writes one rank's part
        return args[0], outputs[:1]
    if name in ("copy_", "_foreach_copy_"):  # the target is not read
        return tensors_in(args[1]), tensors_in(args[0])
    if name == "_fused_adamw_":  # it may unscale the gradients too, and is never asked to
        return inputs, [*args[0], *args[2], *args[3]]
    if name == "adamw_update":  # each weight reads three numbers from the table of draws, however large that is
        weight, grad, states, places, table, _ = args
        draws = torch.empty(3, *weight.shape, dtype=table.dtype, device="meta")
        return [weight, grad, *states, places, draws], [weight, *states]
    if name.endswith("_like") or name.startswith("new_"):
        return [], outputs
    if not outputs:  # it works in place, on lists
        given = zip(func._schema.arguments, args, strict=False)
        return inputs, tensors_in([value for each, value in given if each.alias_info and each.alias_info.is_write])
    return inputs, outputs


def gpu_scratch(name: str, args: Any) -> int:
    """Flash attention sums the query's gradient in fp32, and gives shared heads a gradient each at first."""
    if name not in (_VARLEN_BACKWARD, _SDPA_BACKWARD):
        return 0
    query, key = args[1:3]
    return 4 * query.numel() + (2 * query.nbytes if key.numel() < query.numel() else 0)
