"""A vision tower's attention over all images at once, in one call of variable-length flash attention.

With `sdpa`, a tower that lays its images end to end makes a call for each image or window, in every block.
"""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .names import unwrap
from .parts import part_of_module

# transformers hands the images' bounds to an implementation only if "flash" is in its name.
_NAME = "hf_fsdp2_flash_over_images"
# With no window, `varlen_attn` takes cuDNN on H100 and B200, which builds a plan for each new shape. Flash attention
# drops a window that is longer than the images. `enable_gqa` would not do: only the forward pass looks at it.
_NO_LIMIT = (2**30, -1)


def attend_over_all_images(model: nn.Module) -> None:
    """For a device with flash attention. A tower that was loaded with anything but `sdpa` keeps what it has."""
    plain = unwrap(model)
    for name, module in plain.named_modules():
        if _loops_over_images(module) and part_of_module(plain, name) == "vision":
            # A copy, so that the name never reaches a model that is built from this one's config.
            config: Any = copy.copy(module.config)
            config._attn_implementation = {"": _NAME}
            module.config = config


def _loops_over_images(module: Any) -> bool:
    return (
        getattr(module, "is_causal", True) is False
        and getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
        and {"cu_seqlens", "max_seqlen"} <= inspect.signature(module.forward).parameters.keys()
    )


def _attend_within_images(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, patches, width]` and returns `[1, patches, heads, width]`."""
    if _flash_takes(query, key, value) and not dropout:
        bounds = cu_seq_lens_q.to(query.device, torch.int32, non_blocking=True)
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        output: Any = varlen_attn(
            q, k, v, bounds, bounds, max_length_q, max_length_q, scale=scaling, window_size=_NO_LIMIT
        )
        return output.unsqueeze(0), None
    return _each_image(query, key, value, cu_seq_lens_q, scaling, dropout), None


@torch.compiler.disable(reason="each number of images would be a graph")
def _each_image(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, dropout: float) -> Tensor:
    lengths, shared = bounds.diff().tolist(), k.shape[1] != q.shape[1]
    outputs = [
        scaled_dot_product_attention(query, key, value, None, dropout, scale=scale, enable_gqa=shared).transpose(1, 2)
        for query, key, value in zip(*(tensor.split(lengths, dim=2) for tensor in (q, k, v)), strict=True)
    ]
    return torch.cat(outputs, dim=1)


def _flash_takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    alike = query.shape == key.shape == value.shape and query.dtype == key.dtype == value.dtype
    return alike and query.dtype.itemsize == 2 and query.shape[-1] <= 256 and not query.shape[-1] % 8


AttentionInterface.register(_NAME, _attend_within_images)
