"""The layers that mix tokens by other means than packed attention: recurrences, convolutions and linear attention."""

from torch import nn

from .names import unwrap
from .parts import part_of_module

# How transformers' class names end. A new name matters only once its architecture is in `packable.py`.
_ENDINGS = (
    *("GatedDeltaNet", "DeltaAttention", "LightningAttention", "Mixer", "MambaLayer", "RecurrentBlock"),
    *("ShortConv", "CCAProjection"),
)


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Each takes `[examples, tokens, ...]`, is causal, and counts positions from the start of its input."""
    plain = unwrap(model)
    return [
        each for name, each in plain.named_modules() if is_mixer(each) and part_of_module(plain, name) == "language"
    ]


def is_mixer(module: nn.Module) -> bool:
    # Llama 4's layers with no rotary embedding scale each query by its place in the input.
    scaled_by_place = getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True)
    return bool(scaled_by_place) or type(module).__name__.endswith(_ENDINGS)
