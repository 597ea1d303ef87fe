"""Keeps ranks in step when only some of them have an image.

Each block of a vision tower is gathered by all ranks together, so a rank can't skip the tower alone. In a packed step
every rank knows whether any has pixels. Before other forward passes they agree on that, on the host. If one has, each
runs the tower exactly once: on its images and videos together, or on one blank token's worth of patches, of which it
keeps zero rows. Those rows take the same way through the model as real ones, so the backward pass has the same
collectives in the same order everywhere, and adds exact zeros to the gradients.

In a context group, the ranks run the tower on equal shares of the row's frames. Each then sends the features on to
the ranks that hold their tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..data.types import IMAGE_FAMILIES
from ..models.families import family_of, has_tower
from ..models.families.base import Family
from ..models.names import unwrap
from ..runtime import ranks
from ..runtime.errors import UserError
from .context import ALONE, ContextGroup

ROUTES = "feature_routes"
"""Among the model's inputs: how many features this rank sends to each rank of its group, and gets from each."""

# What a rank is about to do. `generate` runs the tower on its own, ahead of the first forward pass.
_TEXT, _PIXELS, _TOWER_ALONE = 0, 1, 2
_any_pixels: ContextVar[bool | None] = ContextVar("any_pixels", default=None)


@contextmanager
def knowing(any_pixels: bool | None) -> Iterator[None]:
    """Around a forward pass. With the same answer on all ranks, it needs no collective on the host."""
    token = _any_pixels.set(any_pixels)
    try:
        yield
    finally:
        _any_pixels.reset(token)


def _anyone(has_pixels: bool) -> float:
    known = _any_pixels.get()
    return ranks.largest([_PIXELS if has_pixels else _TEXT])[0] if known is None else _PIXELS if known else _TEXT


def keep_towers_in_step(model: nn.Module, context: ContextGroup = ALONE) -> None:
    """Call once, after sharding. Does nothing to a text model."""
    plain: Any = unwrap(model)
    if not has_tower(getattr(plain, "config", None)):
        return
    body = plain.base_model
    family = family_of(plain.config)
    if family is None:
        body.register_forward_pre_hook(_refuse_uneven_inputs, with_kwargs=True)
        return
    hooks = _InStep(family, context)
    body.register_forward_pre_hook(hooks.before_body, with_kwargs=True)
    getattr(body, family.image_modules[0]).register_forward_pre_hook(hooks.before_tower, prepend=True)


class _InStep:
    def __init__(self, family: Family, context: ContextGroup) -> None:
        self.family, self.context = family, context
        self.agreed = False

    def before_tower(self, tower: nn.Module, args: Any) -> None:
        if not self.agreed:
            ranks.largest([_TOWER_ALONE])

    def before_body(self, body: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        family = self.family
        has_pixels = any(kwargs.get(key) is not None for key in family.pixel_keys)
        while (anyone := _anyone(has_pixels)) == _TOWER_ALONE:
            self._encode(body, args, kwargs, has_pixels=False)
        if anyone == _TEXT:
            return None
        encoded = self._encode(body, args, kwargs, has_pixels=has_pixels)
        if routes := kwargs.pop(ROUTES, None):
            exchange = self.context.exchange
            encoded["image"] = family.select(encoded["image"], lambda each: [exchange(torch.cat(each), *routes)])
        given = kwargs.get("mm_encoder_outputs") or {}
        return args, {**kwargs, **dict.fromkeys(family.pixel_keys), "mm_encoder_outputs": encoded | given}

    def _encode(self, body: nn.Module, args: Any, kwargs: dict[str, Any], *, has_pixels: bool) -> dict[str, Any]:
        # `enable_input_require_grads` would make even a frozen tower keep its activations.
        modules = [getattr(body, name) for name in self.family.image_modules]
        learns = any(weight.requires_grad for module in modules for weight in module.parameters())
        self.agreed = True
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled() and learns):
                if has_pixels:
                    return self.family.encode(body, kwargs)
                text = next(value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
                return self.family.encode_nothing(body, text.device)
        finally:
            self.agreed = False


def _refuse_uneven_inputs(body: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """We can't make up an image for a family that we don't know, but an error is better than a hang."""
    if _any_pixels.get() is False:
        return
    kinds = sum(key.startswith("pixel_values") and value is not None for key, value in kwargs.items())
    most, negated_fewest = ranks.largest([kinds, -kinds])
    if most != -negated_fewest:
        raise UserError(
            f"Some ranks have images or videos in this batch and others don't, and {type(body).__name__} "
            "would hang on that.\nGive every rank the same kinds of input in each batch. "
            f"{IMAGE_FAMILIES} take any mix."
        )
