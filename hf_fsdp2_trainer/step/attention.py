"""Attention that stays inside each example of a packed row."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import embedding, pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ..data.batch.prefixes import SharedPrefixes
from ..models.names import unwrap
from ..models.parts import part_of_module
from ..parallel.context import ALONE, ContextGroup
from ..runtime.errors import UserError
from .attention_cpu import attend_on_cpu
from .tiles import tiles_of
from .ulysses import attend_in_group

_NAME = "hf_fsdp2_packed"
_FLASH_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters

# The row in hand. It is kept here, not passed as an argument, since not every model hands arguments down,
# a vision tower must not see it, and FSDP would move the lengths to the device.
_row = SimpleNamespace(lengths=None, bounds=None, longest=0, flash=False, kept=None, spread=None, context=ALONE)


def why_not_packable(model: nn.Module) -> str | None:
    """What stops this model from giving each packed example exactly what it would get alone."""
    plain: Any = unwrap(model)
    config = plain.config.get_text_config()
    language = [module for name, module in plain.named_modules() if part_of_module(plain, name) == "language"]
    if getattr(config, "attn_logit_softcapping", None):
        return "its attention is soft-capped"
    if any(isinstance(module, nn.Conv1d) for module in language):
        return "it has recurrent or convolutional layers"
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(other)} layers"
    if any(hasattr(module, "sinks") for module in language):
        return "its attention has sinks"
    if not all(getattr(module, "is_causal", True) for module in language):
        return "its attention is not causal"
    configs = [module.config for module in language if hasattr(module, "is_causal") and hasattr(module, "config")]
    if any(type(each) is type(config) and each is not config for each in configs):
        return "some of its layers are copies, with a config of their own"
    attention = {type(module) for module in language if hasattr(module, "is_causal")}
    if _has_window(config) and not all(map(_passes_window, attention)):
        return "its sliding window is only in its mask"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary frequencies depend on the longest example in a batch"
    if not (
        getattr(plain, "_supports_attention_backend", False)
        and getattr(plain, "_supports_flash_attn", False)
        and "position_ids" in inspect.signature(plain.forward).parameters
    ):
        return "its attention can't be replaced"
    return None


def check_splittable(model: nn.Module) -> None:
    """Context parallelism needs our attention to be the only place where a token meets another."""
    if problem := why_not_packable(model):
        raise UserError(
            f"sharding.context_parallel can't spread an example of this model over several ranks: {problem}.\n"
            "Set it to 1. sharding.activation_offload and sharding.mlp_chunk_tokens also make room for long examples."
        )


def _has_window(config: Any) -> bool:
    return hasattr(type(config), "sliding_window") and bool(config.sliding_window)


def _passes_window(attention: Any) -> bool:
    """Whether the class hands `sliding_window` to the attention function, as most do for flash attention."""
    return "sliding_window" in str(inspect.unwrap(attention.forward).__code__.co_consts)


@contextmanager
def packed_attention(
    model: nn.Module,
    lengths: Sequence[int],
    device: torch.device,
    *,
    flash: bool,
    longest: int | None = None,
    prefixes: SharedPrefixes | None = None,
    context: ContextGroup = ALONE,
) -> Iterator[None]:
    """Attend within examples of these lengths. Activation checkpointing needs this around the backward pass too.

    `longest` is for compiled blocks: a constant bound on the lengths, which spares them new graphs.
    With `prefixes`, the model runs on the short row, and attention alone sees the full one.
    In a `context` group, the model runs on this rank's piece of that row.
    """
    config = unwrap(model).config.get_text_config()  # type: ignore[operator, union-attr]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    _row.lengths = torch.tensor(lengths)
    _row.bounds = bounds.to(device, non_blocking=True)
    _row.longest, _row.flash = longest or max(lengths), flash
    _row.context = context
    if longest and prefixes is None:
        prefixes = SharedPrefixes.of_nothing(sum(lengths))
    _row.kept = prefixes and prefixes.kept.to(device, non_blocking=True)
    _row.spread = prefixes and prefixes.spread.to(device, non_blocking=True)
    for tensor in (_row.bounds, _row.kept, _row.spread) if longest else ():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    own, config._attn_implementation = config._attn_implementation, {"": _NAME}
    try:
        yield
    finally:
        config._attn_implementation = {"": own}


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, width]` and returns `[1, tokens, heads, width]`."""
    if attention_mask is not None:
        raise RuntimeError(f"{type(module).__name__} makes a mask of its own, which packed attention can't use.")
    attend = partial(_whole_row, dropout=dropout, scale=scaling, window=sliding_window)
    if _row.context.size == 1:
        return attend(query, key, value), None
    tokens = sum(_row.lengths.tolist()) if _row.kept is None else _row.kept.shape[0]
    return attend_in_group(attend, query, key, value, _row.context, tokens), None


def _whole_row(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    if _row.spread is None:
        return _within_examples(query, key, value, dropout, scale, window)
    q, k, v = (_rows(tensor.transpose(1, 2), _row.spread).transpose(1, 2) for tensor in (query, key, value))
    return _rows(_within_examples(q, k, v, dropout, scale, window), _row.kept)


def _rows(tensor: Tensor, places: Tensor) -> Tensor:
    """As an embedding, since on a GPU its backward pass sums in fp32 and in a fixed order."""
    return embedding(places, tensor.squeeze(0).flatten(1)).unflatten(1, tensor.shape[2:]).unsqueeze(0)


def _within_examples(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: float | None, window: int | None
) -> Tensor:
    width = query.shape[-1]
    if (narrower := width - value.shape[-1]) > 0:  # the kernels that hold no scores take only one width
        return _within_examples(query, key, pad(value, (0, narrower)), dropout, scale, window)[..., :-narrower]
    flash_takes_it = query.dtype != torch.float32 and width == value.shape[-1] and width <= 256 and not width % 8
    if _row.flash and flash_takes_it and not dropout:
        return _flash(query, key, value, scale, window)
    if torch.compiler.is_compiling() and query.device.type == "cpu" and not dropout:
        return attend_on_cpu(query, key, value, _row.bounds, scale, window)[0]
    lengths = _row.lengths.tolist()
    examples = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [_one_example(q, k, v, dropout, scale, window).transpose(1, 2) for q, k, v in examples]
    return torch.cat(outputs, dim=1)


def _flash(query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _FLASH_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    output: Any = varlen_attn(q, k, v, _row.bounds, _row.bounds, _row.longest, _row.longest, **options)
    return output.unsqueeze(0)


def _one_example(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float | None, window: int | None) -> Tensor:
    if q.device.type != "cpu":  # there, shared heads in fp32 would take the quadratic kernel
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    attend = partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=k.shape[1] != q.shape[1])
    keeps_scores = bool(dropout) and q.device.type == "cpu"
    tiles = tiles_of(q, window, always=keeps_scores)
    if tiles[0].mask is None:
        return attend(q, k, v, is_causal=True)
    if keeps_scores:
        attend = partial(checkpoint, attend, use_reentrant=False)
    return torch.cat([attend(q[:, :, rows], k[:, :, keys], v[:, :, keys], mask) for rows, keys, mask in tiles], dim=2)


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], dim=1)


AttentionInterface.register(_NAME, _attend)
