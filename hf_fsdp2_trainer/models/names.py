"""A parameter's names: in the model as it runs, and in the model without its LoRA wrappers."""

import re

from torch import nn

_PEFT_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+|token_adapter)(?=\.|$)")


def unwrap(model: nn.Module) -> nn.Module:
    """The transformers model inside a `PeftModel`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def plain_name(name: str) -> str:
    """The name that the tensor has, or is a copy of, in the model without PEFT."""
    return _WRAPPERS.sub("", name.removeprefix(_PEFT_PREFIX))
