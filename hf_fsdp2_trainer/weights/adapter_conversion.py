"""PEFT's `path_initial_model_for_weight_conversion`: from PiSSA and its kin to a LoRA for the unchanged base model.

Those start by taking B0 A0 out of the base weight. So B A - B0 A0, of twice the rank, fits the weight as it was.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ..runtime.errors import UserError
from .load import open_adapter
from .model_files import with_values
from .stored import Stored, held


def as_plain_lora(trained: Mapping[str, Stored], config: bytes, start: Path) -> tuple[dict[str, Stored], bytes]:
    """`start` holds the adapter as it was before training."""
    settings, first = json.loads(config), open_adapter(start)
    patterns = {key: settings.get(key) or {} for key in ("rank_pattern", "alpha_pattern")}
    if settings["peft_type"] != "LORA":
        raise UserError("path_initial_model_for_weight_conversion is for LoRA adapters.")
    residuals = {key.replace(".lora_A.", ".base_layer.") for key in trained if ".lora_A." in key}
    tensors = {}
    for key, tensor in trained.items():
        down, up = (any(f".lora_{kind}{half}" in key for kind in ("", "embedding_")) for half in "AB")
        if (down or up) and len(tensor.shape) > 1:
            if key not in first or first[key].shape != tensor.shape:
                raise UserError(f"{start} is not this adapter's start: it has no {key} of shape {list(tensor.shape)}.")
            before = first[key].to(tensor.dtype).whole()
            tensors[key] = held(torch.cat([tensor.whole(), before if down else -before], dim=0 if down else 1))
        elif key not in residuals:
            tensors[key] = tensor
    # So that alpha over the rank, or over its root, stays the same.
    factor = 2**0.5 if settings["use_rslora"] else 2
    return tensors, with_values(
        config,
        init_lora_weights=True,
        r=2 * settings["r"],
        lora_alpha=factor * settings["lora_alpha"],
        rank_pattern={name: 2 * rank for name, rank in patterns["rank_pattern"].items()},
        alpha_pattern={name: factor * alpha for name, alpha in patterns["alpha_pattern"].items()},
    )
