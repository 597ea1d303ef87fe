"""Vision-language models. What is special to a family is in that family's file."""

from importlib import import_module
from typing import Any

from ...data.types import IMAGE_FAMILIES, MediaCodec
from ...recipe.data_config import DataConfig
from ...runtime.errors import UserError
from .base import Family

# By `config.model_type`. Imported on first use: a text run needs no image or video library.
_FAMILIES = {
    "qwen2_vl": ("qwen2_vl", "Qwen2VL"),
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen25VL"),
    "qwen3_vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3_vl_moe": ("qwen3_vl", "Qwen3VL"),
    "qwen3_5": ("qwen3_5", "Qwen35"),
    "qwen3_5_moe": ("qwen3_5", "Qwen35"),
    "gemma3": ("gemma3", "Gemma3"),
    "idefics3": ("smolvlm", "SmolVLM"),
    "smolvlm": ("smolvlm", "SmolVLM"),
}
_TEXT_ONLY = {"gemma4": "Gemma 4", "gemma4_unified": "Gemma 4", "mistral3": "Mistral 3", "llama4": "Llama 4"}
"""Published with a vision tower. The packed path trains their language model, on text."""


def has_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def is_text_only(config: Any) -> bool:
    return getattr(config, "model_type", None) in _TEXT_ONLY


def family_of(config: Any) -> Family | None:
    """None for a text model, and for a vision model that we don't know."""
    if config.model_type not in _FAMILIES:
        return None
    module, name = _FAMILIES[config.model_type]
    return getattr(import_module(f".{module}", __name__), name)(config)


def _known_family(config: Any) -> Family | None:
    """None for a model that is given only text."""
    if (family := family_of(config)) is None and has_tower(config) and not is_text_only(config):
        raise UserError(
            f"model.name is a vision model of the type {config.model_type!r}, and recipes know how to give "
            f"images only to {IMAGE_FAMILIES}, and text to {', '.join(dict.fromkeys(_TEXT_ONLY.values()))}.\n"
            "Train it from Python, with your own dataset and collator."
        )
    return family


def make_codec(config: Any, processor: Any, data_config: DataConfig) -> MediaCodec | None:
    """None for a text model. Sets the pixel limits on `processor`, so that saving it keeps them."""
    if (family := _known_family(config)) is None:
        return None
    if getattr(processor, "image_processor", None) is None:
        if not family.needs_processor:
            return None
        raise UserError(
            "The model takes images, but it came with a tokenizer and no image processor.\n"
            "Put the base model's preprocessor_config.json in its folder, or, in Python, pass the "
            "AutoProcessor as processing_class."
        )
    return family.codec(processor, data_config)


def patch_cost(config: Any, *, frozen: bool = False) -> float:
    """The tower's cost for one patch, in decoder tokens. A frozen tower has no backward pass."""
    if (family := family_of(config)) is None:
        return 0.0
    text = config.get_text_config()
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    attention = 2 * head * (text.num_attention_heads + text.num_key_value_heads)
    if experts := getattr(text, "num_experts_per_tok", None):
        inner = experts * text.moe_intermediate_size + getattr(text, "shared_expert_intermediate_size", 0)
    else:
        inner = text.intermediate_size
    per_token = text.num_hidden_layers * text.hidden_size * (attention + 3 * inner)
    return family.work_per_patch() / per_token / (3 if frozen else 1)


def worst_case(config: Any, data_config: DataConfig, tokens: int, ranks: int = 1) -> dict[str, Any] | None:
    """The heaviest packed micro-batch: all images, and, as a bound on the loss, all labels."""
    if (family := _known_family(config)) is None:
        return None
    inputs = family.worst_case(data_config, tokens, ranks)
    return {**inputs, "labels": inputs["input_ids"].clone()}
