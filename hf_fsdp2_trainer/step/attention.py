"""Attention that stays inside each example of a packed row."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ..data.batch.loader import ImageSpan
from ..data.batch.prefixes import SharedPrefixes
from ..models.mixers import mixers_of
from ..models.names import unwrap
from ..models.packable import why_not_packable
from ..parallel.blocks import Forward, wrap_forward
from ..parallel.context import ALONE, ContextGroup
from ..runtime.errors import UserError
from .delta_net import CPU_CHUNK, GPU_CHUNK, ChunkPlaces, delta_net, has_packed_form
from .example_groups import ExampleGroups, take_tokens
from .image_attention import attend_within_images
from .sinks import FlashWithSinks
from .tiled_attention import attend_in_tiles
from .tiles import tiles_of
from .ulysses import attend_in_group, own_heads

_NAME = "hf_fsdp2_packed"
_FLASH_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_NOT_GIVEN: Any = object()

# The row in hand. It is kept here, not passed as an argument, since not every model hands arguments down,
# a vision tower must not see it, and FSDP would move the lengths to the device.
_row = SimpleNamespace(
    examples=None,
    chunks=None,
    longest=0,
    flash=False,
    kept=None,
    spread=None,
    context=ALONE,
    places=None,
    batch=False,
    images=(),
)


class _Spans(NamedTuple):
    """Where the runs of tokens start and end that attention stays inside."""

    on_host: Tensor
    on_device: Tensor


class _Rules(NamedTuple):
    """What one layer asks of attention."""

    spans: _Spans
    dropout: float
    scale: float | None
    window: int | None
    cap: float | None
    sinks: Tensor | None


def why_not_splittable(model: nn.Module) -> str | None:
    """Context parallelism needs our attention to be the only place where a token meets another."""
    if mixers := mixers_of(model):
        return f"its {type(mixers[0]).__name__} layers need whole examples, as recurrent or convolutional layers do"
    return why_not_packable(model)


def check_splittable(model: nn.Module, key: str = "context_parallel") -> None:
    if problem := why_not_splittable(model):
        raise UserError(
            f"sharding.{key} can't spread an example of this model over several ranks: {problem}.\n"
            "Set it to 1. sharding.activation_offload and sharding.mlp_chunk_tokens also make room for long examples."
        )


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
    images: Sequence[ImageSpan] = (),
) -> Iterator[None]:
    """Mix tokens within examples of these lengths. Activation checkpointing needs this around the backward pass too.

    `longest` is for compiled blocks: a constant bound on the lengths, which spares them new graphs.
    With `prefixes`, the model runs on the short row, and only the layers that mix tokens see the full one.
    In a `context` group, the model runs on this rank's piece of that row.
    The tokens of each of `images` attend to each other in both directions.
    """
    plain: Any = unwrap(model)
    config = plain.config.get_text_config()
    if not hasattr(plain, "hf_fsdp2_places"):
        plain.hf_fsdp2_places = _prepare_mixers(plain, device, flash)
        _note_masks(plain, config)
    _row.places = plain.hf_fsdp2_places and plain.hf_fsdp2_places(lengths, prefixes, device)
    _row.examples = _row.chunks = _spans(lengths, device)
    if size := getattr(config, "attention_chunk_size", None):
        _row.chunks = _spans([min(size, each - start) for each in lengths for start in range(0, each, size)], device)
    _row.longest, _row.flash = longest or max(lengths), flash
    _row.context, _row.images = context, images
    if longest and prefixes is None:
        prefixes = SharedPrefixes.of_nothing(sum(lengths))
    _row.kept = prefixes and prefixes.kept.to(device, non_blocking=True)
    _row.spread = prefixes and prefixes.spread.to(device, non_blocking=True)
    for tensor in (*_row.examples, *_row.chunks, _row.kept, _row.spread) if longest else ():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    own, config._attn_implementation = config._attn_implementation, {"": _NAME}
    try:
        # Each new set of places would need a graph of its own.
        with torch.compiler.set_stance("force_eager") if images else nullcontext():
            yield
    finally:
        config._attn_implementation = {"": own}
        _row.places = None


def _spans(lengths: Sequence[int], device: torch.device) -> _Spans:
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return _Spans(bounds, bounds.to(device, non_blocking=True))


def _prepare_mixers(plain: Any, device: torch.device, flash: bool) -> Callable[..., Any] | None:
    """Returns what lays out a row for them. Outside `packed_attention`, they run as they did before."""
    if not (mixers := mixers_of(plain)):
        return None
    wrap_forward(mixers, lambda forward, _: _on_examples(forward))
    if all(has_packed_form(mixer, device) for mixer in mixers):
        return partial(
            ChunkPlaces.of, kernel=cast(int, mixers[0].conv_kernel_size), chunk=GPU_CHUNK if flash else CPU_CHUNK
        )
    return ExampleGroups.of


def _note_masks(plain: Any, config: Any) -> None:
    """Some layers leave their window or their chunks to the mask.

    It is noted on each, since a compiled block that looked it up by its index would need a graph of its own.
    """
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    kinds = getattr(config, "layer_types", None)
    for module in plain.modules():
        if hasattr(module, "is_causal") and type(getattr(module, "config", None)) is type(config):
            index = getattr(module, "layer_idx", None)
            kind = kinds[index] if kinds and index is not None and index < len(kinds) else "sliding_attention"
            module.hf_fsdp2_window = window if kind == "sliding_attention" else None
            module.hf_fsdp2_in_chunks = kind == "chunked_attention"


def _on_examples(forward: Forward) -> Forward:
    @wraps(forward)
    def on_examples(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _row.places is None or _row.batch:
            return forward(self, *args, **kwargs)
        if isinstance(_row.places, ChunkPlaces):
            return delta_net(self, args[0] if args else kwargs["hidden_states"], _row.places)
        _row.batch = True
        try:
            return _row.places.run(partial(forward, self), args, kwargs)
        finally:
            _row.batch = False

    return on_examples


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = _NOT_GIVEN,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, width]` and returns `[1, tokens, heads, width]`. `s_aux` has each head's sink."""
    if attention_mask is not None:
        raise RuntimeError(f"{type(module).__name__} makes a mask of its own, which packed attention can't use.")
    window = getattr(module, "hf_fsdp2_window", None) if sliding_window is _NOT_GIVEN else sliding_window
    spans = _row.chunks if getattr(module, "hf_fsdp2_in_chunks", False) else _row.examples
    rules = _Rules(spans, dropout, scaling, window, softcap, s_aux)
    if _row.batch:  # inside a layer that is given its examples apart
        return _one_example(query, key, value, rules).transpose(1, 2), None
    if _row.context.size == 1:
        return _whole_row(query, key, value, rules), None
    tokens = int(spans.on_host[-1]) if _row.kept is None else _row.kept.shape[0]
    if s_aux is not None:
        rules = _Rules(spans, dropout, scaling, window, softcap, own_heads(s_aux, _row.context))
    return attend_in_group(partial(_whole_row, rules=rules), query, key, value, _row.context, tokens), None


def _whole_row(query: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Tensor:
    if _row.spread is None:
        return _full_row(query, key, value, rules)
    q, k, v = (take_tokens(tensor.transpose(1, 2), _row.spread).transpose(1, 2) for tensor in (query, key, value))
    return take_tokens(_full_row(q, k, v, rules), _row.kept)


def _full_row(query: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Tensor:
    causal = _within_examples(query, key, value, rules)
    if not _row.images:
        return causal
    return attend_within_images(causal, query, key, value, _row.images, rules.dropout, rules.scale, rules.window)


def _within_examples(query: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Tensor:
    width = query.shape[-1]
    if (narrower := width - value.shape[-1]) > 0:  # the kernels that hold no scores take only one width
        return _within_examples(query, key, pad(value, (0, narrower)), rules)[..., :-narrower]
    flash_takes_it = query.dtype != torch.float32 and width == value.shape[-1] and width <= 256 and not width % 8
    if _row.flash and flash_takes_it and not rules.dropout and not rules.cap:
        return _flash(query, key, value, rules)
    compiled_on_cpu = torch.compiler.is_compiling() and query.device.type == "cpu"
    if rules.cap or rules.sinks is not None or (compiled_on_cpu and not rules.dropout):
        if rules.dropout:
            raise RuntimeError("Packed attention has no dropout beside sinks or a soft cap.")
        bounds = rules.spans.on_host
        return attend_in_tiles(query, key, value, bounds, rules.scale, rules.window, rules.cap, rules.sinks)
    return _each_example(query, key, value, rules)


@torch.compiler.disable(reason="each number of examples would be a graph")
def _each_example(query: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Tensor:
    lengths = rules.spans.on_host.diff().tolist()
    examples = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
    return torch.cat([_one_example(q, k, v, rules).transpose(1, 2) for q, k, v in examples], dim=1)


def _flash(query: Tensor, key: Tensor, value: Tensor, rules: _Rules) -> Tensor:
    window_size = (rules.window - 1 if rules.window else -1, 0)
    options: dict[str, Any] = {"scale": rules.scale, "window_size": window_size}
    if _FLASH_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    bounds, longest = rules.spans.on_device, _row.longest
    if rules.sinks is not None:
        return FlashWithSinks.apply(q, k, v, rules.sinks, bounds, longest, rules.scale, window_size).unsqueeze(0)
    output: Any = varlen_attn(q, k, v, bounds, bounds, longest, longest, **options)
    return output.unsqueeze(0)


def _one_example(q: Tensor, k: Tensor, v: Tensor, rules: _Rules) -> Tensor:
    if q.device.type != "cpu":  # there, shared heads in fp32 would take the quadratic kernel
        k, v = _repeat_heads(k, q), _repeat_heads(v, q)
    shared = k.shape[1] != q.shape[1]
    attend = partial(scaled_dot_product_attention, dropout_p=rules.dropout, scale=rules.scale, enable_gqa=shared)
    keeps_scores = bool(rules.dropout) and q.device.type == "cpu"
    tiles = tiles_of(q, rules.window, always=keeps_scores)
    if tiles[0].mask is None:
        return attend(q, k, v, is_causal=True)
    if keeps_scores:
        attend = partial(checkpoint, attend, use_reentrant=False)
    return torch.cat([attend(q[:, :, rows], k[:, :, keys], v[:, :, keys], mask) for rows, keys, mask in tiles], dim=2)


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], dim=1)


AttentionInterface.register(_NAME, _attend)
