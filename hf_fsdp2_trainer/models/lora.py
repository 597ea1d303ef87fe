"""LoRA adapters and frozen parts."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..recipe.model_config import Part
from ..runtime.errors import UserError
from ..runtime.region import local
from . import adapter_settings
from .names import plain_name
from .parameters import replace_parameters
from .parts import part_of_module, parts_of
from .token_rows import check_listed, table_of

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""Those on whose `out_proj` PEFT refuses an adapter."""


def add_adapters(model: Any, peft_config: Any, source_revision: str | None = None) -> nn.Module:
    """Wrap the model as `get_peft_model` does, with the same random draws, also if it has no weights yet.

    New adapters get real values. Base weights that were on the meta device, and copies of them, stay there.
    """
    adapter_settings.check_fields(peft_config)
    adapter_settings.check_rank(peft_config, model)
    check_listed(peft_config, model)
    config = copy.deepcopy(peft_config)
    if isinstance(config, LoraConfig) and config.target_modules is None and not config.target_parameters:
        config.target_modules = _language_linears(model)
    if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        if config.task_type not in (None, "CAUSAL_LM"):
            raise UserError(f"lora.task_type is {config.task_type}, but this is a causal model. Leave it out.")
        config.task_type = "CAUSAL_LM"
    empty = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.is_meta}
    if empty:
        adapter_settings.refuse_what_reads_weights(config)
    # PEFT puts an adapter where its base weight is. One zero, stretched, stands in at no cost.
    replace_parameters(
        model, lambda _, old: torch.zeros((), dtype=old.dtype).expand(old.shape) if old.is_meta else None
    )
    try:
        wrapped = get_peft_model(model, config, revision=source_revision)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"lora: {error}") from None
    replace_parameters(wrapped, lambda name, old: old.to("meta") if plain_name(table_of(name)) in empty else None)
    return wrapped


def _language_linears(model: nn.Module) -> list[str] | str:
    """Short names, which every server understands, unless they would match outside the language model."""
    inside: set[str] = set()
    outside: set[str] = set()
    for name, module in model.named_modules():
        wanted = isinstance(module, nn.Linear | Conv1D) and part_of_module(model, name) == "language"
        in_a_block = any(step.isdigit() for step in name.split("."))
        (inside if wanted and in_a_block and _takes_an_adapter(model, name) else outside).add(name)
    short = {name.rpartition(".")[2] for name in inside}
    if short.isdisjoint(name.rpartition(".")[2] for name in outside):
        return sorted(short)
    patterns = {r"\.".join(r"\d+" if step.isdigit() else step for step in name.split(".")) for name in inside}
    return "|".join(sorted(patterns))


def _takes_an_adapter(model: nn.Module, name: str) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    read_by_kernel = kind in _MAMBA_TYPES and name.rpartition(".")[2] == "out_proj"
    return not read_by_kernel and not adapter_settings.is_linear_router(model.get_submodule(name))


def start_magnitudes(model: Any) -> None:
    """DoRA starts from the row norms of the base weights, which were not there when it was set up."""
    for module in model.modules():
        for adapter, magnitude in getattr(module, "lora_magnitude_vector", {}).items():
            base = module.get_base_layer()
            if not isinstance(base, nn.Linear) or local(module.lora_B[adapter].weight).any():
                raise UserError(
                    "lora.use_dora needs unquantised linear targets and adapters that start at zero when the "
                    "model is loaded by name. Leave it out or, in Python, pass a loaded model."
                )
            local(magnitude.weight).copy_(local(base.weight).float().norm(dim=1))


def parts_meant(named: Iterable[Part], model: nn.Module, key: str) -> dict[str, Part]:
    """For each parameter that one of the `named` parts covers, that part. `language` takes in `embeddings`."""
    named = set(named)
    if not named:
        return {}
    parts = parts_of(model)
    if absent := named - set(parts.values()):
        raise UserError(f"{key} names {', '.join(sorted(absent))}, but this model has no such part.")
    if "embeddings" not in named:
        parts = {name: "language" if part == "embeddings" else part for name, part in parts.items()}
    return {name: part for name, part in parts.items() if part in named}


def freeze(model: nn.Module, parts: Iterable[Part]) -> None:
    frozen = parts_meant(parts, model, "model.freeze")
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    if frozen and not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("model.freeze leaves nothing to train. Take a part off the list.")


def start_empty_adapters(model: Any) -> None:
    """Give first values to adapters that PEFT made on the meta device, beside their base weights."""
    for module in model.modules():
        for adapter, rows in getattr(module, "trainable_tokens_original", {}).items():
            if rows.is_meta:  # only for unmerging. The trained rows are read from the model's files.
                module.trainable_tokens_original[adapter] = torch.zeros_like(rows, device="cpu")
        for adapter, down in getattr(module, "lora_A", {}).items():
            if down.weight.is_meta:
                config = model.peft_config[adapter]
                adapter_settings.refuse_what_reads_weights(config)
                if config.init_lora_weights not in (True, False, "gaussian") or adapter in module.lora_variant:
                    raise UserError(
                        "PEFT made this adapter on the meta device, where it has no first values.\n"
                        "Pass the model without it, and its config as peft_config."
                    )
                for half in (down, module.lora_B[adapter]):
                    half.to_empty(device="cpu").reset_parameters()
                module.reset_lora_parameters(adapter, config.init_lora_weights)
