"""Which settings of a PEFT config give plain PEFT's numbers here. tests/models/test_adapters.py tries each."""

import dataclasses
from typing import Any

from peft import LoraConfig, PeftConfig, PeftMixedModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn

from ..runtime.errors import UserError
from .names import active_adapters, adapters_of, plain_name

TESTED = frozenset(
    """
    task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora bias lora_bias fan_in_fan_out
    target_modules exclude_modules target_parameters layers_to_transform layers_pattern layer_replication
    modules_to_save trainable_token_indices ensure_weight_tying
    init_lora_weights loftq_config eva_config corda_config astra_config lora_ga_config
    use_dora use_bdlora use_qalora qalora_group_size velora_config monteclora_config kasa_config
    alora_invocation_tokens megatron_core
    """.split()  # noqa: SIM905
)
_WHY_NOT = {
    "megatron_config": "is for Megatron's layers, which FSDP2 does not shard",
    "arrow_config": "routes among adapters that are already trained",
}
_ANY_RANK = 4096


def check_fields(config: PeftConfig) -> None:
    if config.is_prompt_learning or config.peft_type == "ADALORA":
        raise UserError(f"{type(config).__name__} does not work on a sharded model. Use LoraConfig.")
    for field in dataclasses.fields(config) if isinstance(config, LoraConfig) else ():
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name not in TESTED and getattr(config, field.name) != default:
            why = _WHY_NOT.get(field.name, "has not been tested on a sharded model")
            raise UserError(f"lora.{field.name} {why}. Leave it out.")


def check_rank(config: PeftConfig, model: nn.Module) -> None:
    """Before PEFT asks for the memory."""
    if not isinstance(config, LoraConfig):
        return
    useful = max((min(weight.shape[-2:]) for weight in model.parameters() if weight.ndim > 1), default=0)
    for key, rank in [("r", config.r), *(("rank_pattern", each) for each in (config.rank_pattern or {}).values())]:
        if not isinstance(rank, int) or rank > max(useful, _ANY_RANK):
            raise UserError(
                f"lora.{key}: a rank of {rank!r} can't be used. No matrix of this model has a rank above "
                f"{useful:,}.\nUsual values are 8 to 256."
            )


def is_linear_router(module: nn.Module | None) -> bool:
    """As Llama 4's is. It returns its choices beside its product, which an adapter can't add to."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def check_attached(model: nn.Module, *, packed: bool, checkpointed: bool, several_ranks: bool) -> None:
    """Refuse what would give other numbers than plain PEFT in this kind of run."""
    if isinstance(model, PeftMixedModel) or len(active_adapters(model)) > 1:
        raise UserError(
            "Several adapters are active at once, and a saved adapter would hold only one of them.\n"
            "Merge the others into the model first, and train one."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, TrainableTokensLayer) and not isinstance(layer.base_layer, nn.Embedding | nn.Linear):
            raise UserError(
                f"lora.trainable_token_indices reach {plain_name(name)}, which has an adapter or a trained copy.\n"
                "Take it out of lora.target_modules and lora.modules_to_save."
            )
        if is_linear_router(getattr(layer, "base_layer", None)) and not isinstance(layer, ParamWrapper):
            raise UserError(
                f"lora.target_modules reach {plain_name(name)}, a router that can't take an adapter.\n"
                "List the other layers, or leave target_modules out to adapt all of those."
            )
    for config in adapters_of(model).values():
        check_fields(config)
        velora = getattr(config, "velora_config", None)
        if velora and velora.init_type != "random" and (packed or several_ranks):
            raise UserError(
                f"lora.velora_config: init_type={velora.init_type} averages over a micro-batch, so the result would "
                "depend on packing and on the number of ranks.\nSet init_type=random."
            )
        if getattr(config, "alora_invocation_tokens", None) and packed:
            raise UserError(
                "lora.alora_invocation_tokens are looked for once in a row, and a packed row holds many examples.\n"
                "In Python, pass your own dataset and collator."
            )
        for key in ("alora_invocation_tokens", "monteclora_config"):
            if getattr(config, key, None) and checkpointed:
                raise UserError(
                    f"lora.{key} would not give the same values when a block is computed again.\n"
                    "Set sharding.activation_checkpointing=none."
                )


def refuse_what_reads_weights(config: Any) -> None:
    """For a model whose weights are still in their files."""
    if not isinstance(config, LoraConfig):
        setting = f"{type(config).__name__} may read"
    elif config.init_lora_weights not in (True, False, "gaussian", "orthogonal", "nora"):
        setting = f"lora.init_lora_weights={config.init_lora_weights} reads"
    elif keys := [key for key in ("layer_replication", "kasa_config") if vars(config)[key]]:
        setting = f"lora.{keys[0]} reads"
    else:
        return
    raise UserError(
        f"{setting} whole base weights, which no rank holds when the model is loaded by name.\n"
        "Leave it out or, in Python, pass a loaded model."
    )


def redone_at_load(config: Any) -> bool:
    """Whether the adapter changes its layers' base weights, and PEFT does exactly the same when it loads it."""
    start = str(getattr(config, "init_lora_weights", True)).lower()
    return start in ("pissa", "olora") or bool(getattr(config, "kasa_config", None))
