"""A parameter's names: in the model as it runs, and in the model without its LoRA wrappers."""

import re
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

PEFT_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|token_adapter)(?=\.|$)")


def unwrap(model: nn.Module) -> nn.Module:
    """The transformers model inside a `PeftModel`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def adapters_of(model: nn.Module) -> dict[str, Any]:
    """Each adapter's config: of a `PeftModel`, or of a transformers model that `add_adapter` has changed."""
    is_adapted = unwrap(model) is not model or isinstance(model, PreTrainedModel)
    return getattr(model, "peft_config", {}) if is_adapted else {}


def active_adapters(model: nn.Module) -> list[str]:
    layers = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
    return next((list(layer.active_adapters) for layer in layers), list(adapters_of(model))[:1])


def own_weight(layer: nn.Module | None) -> Any:
    """A layer's weight, if it has one. PEFT's wrapper for single tokens would compute a new one from the shards."""
    while (inner := getattr(layer, "original_module", None) or getattr(layer, "base_layer", None)) is not None:
        layer = inner
    return getattr(layer, "weight", None)


def peft_name(name: str) -> str:
    """The name that the tensor has in a `PeftModel`."""
    return PEFT_PREFIX + name.removeprefix(PEFT_PREFIX)


def plain_name(name: str) -> str:
    """The name that the tensor has, or is a copy of, in the model without PEFT."""
    return _WRAPPERS.sub("", name.removeprefix(PEFT_PREFIX))
