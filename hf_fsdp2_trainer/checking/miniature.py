"""A recipe's model with few blocks, and a tiny recipe that keeps its options. Nothing is downloaded."""

import contextlib
import copy
import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3MoeConfig,
)

from ..models import lora
from ..models.build import build_empty
from ..models.parts import parts_of
from ..recipe.data_config import DataConfig
from ..recipe.loading import Recipe
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig
from ..runtime.errors import UserError

STEPS, SAVED_STEP = 3, 2
DISTINCT_ROWS = 13
"""They repeat, so that the unsharded model's work does not grow with the ranks."""

_BLOCKS, _TOKENS, _WORDS, _HEAD_WIDTH = 2, 96, 250, 32
_MOST_WEIGHTS = 10**8
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SPECIAL = ("<pad>", "<end>", "<user>", "<assistant>")
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# Of `training`, the keys that choose how a step is computed. The others would publish, report or go on for hours.
_KEPT_TRAINING = (
    "optim",
    "tf32",
    "bf16",
    "use_cpu",
    "ddp_",
    "dataloader_",
    "full_determinism",
    "torch_compile",
    "seed",
)
# Of `lora`, those that name layers or tokens which only the real model has, or that draw random numbers.
_DROPPED_LORA = (
    "layers_to_transform",
    "layers_pattern",
    "layer_replication",
    "trainable_token_indices",
    "lora_dropout",
)


def with_few_blocks(config: Any, least: int) -> Any:
    """Each stack keeps its first blocks: `least` of them, or as many as it takes to have one of each kind."""
    config = copy.deepcopy(config)
    for section in filter(None, [config.get_text_config(), getattr(config, "vision_config", None)]):
        key = "depth" if hasattr(section, "depth") else "num_hidden_layers"
        count = getattr(section, key, 0)
        lists = {name: list(value) for name, value in vars(section).items() if isinstance(value, list | tuple)}
        for_each = {
            name: value for name, value in lists.items() if len(value) == count and not name.endswith("indexes")
        }
        firsts = [value.index(each) for name, value in for_each.items() if name.endswith("types") for each in value]
        kept = min(count, max(least, max([*firsts, getattr(section, "first_k_dense_replace", 0)]) + 1))
        if kept < count:
            setattr(section, key, kept)
            for name, value in for_each.items():
                setattr(section, name, value[:kept])
            for name in [name for name in lists if name.endswith("indexes")]:
                setattr(section, name, list(range(min(len(lists[name]), kept - 1))))
    return config


def has_experts(config: Any) -> bool:
    return any(getattr(config.get_text_config(), key, None) for key in _EXPERT_COUNTS)


def _narrowed(config: Any, sharding: ShardingConfig) -> Any:
    """Small, and as divisible as the layout needs."""
    groups = max(2, sharding.tensor_parallel)
    width, experts = 2 * groups * _HEAD_WIDTH, max(4, 2 * sharding.expert_parallel)
    config = with_few_blocks(config, _BLOCKS)
    sizes = {"hidden_size": width, "num_attention_heads": 2 * groups, "num_key_value_heads": groups}
    sizes |= {"head_dim": _HEAD_WIDTH, "intermediate_size": 2 * width, "sliding_window": _TOKENS // 3}
    sizes |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), width)
    sizes |= dict.fromkeys(_EXPERT_COUNTS, experts) | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes |= {"linear_key_head_dim": _HEAD_WIDTH, "linear_value_head_dim": _HEAD_WIDTH}
    sizes |= {"linear_num_key_heads": groups, "linear_num_value_heads": 2 * groups}
    if hasattr(config, "kv_lora_rank"):  # latent attention has widths of its own, and a key for each head
        sizes |= {"head_dim": config.head_dim, "num_key_value_heads": 2 * groups, "kv_lora_rank": 64, "q_lora_rank": 64}
    values = config.to_dict()
    values |= {key: value for key, value in sizes.items() if values.get(key)}
    values |= {key: 0.0 for key in values if key.endswith(("dropout", "pdrop", "jitter_noise"))}
    values |= {"vocab_size": 256, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "dtype": "float32"}
    for key in ("quantization_config", "architectures", "_name_or_path"):
        values.pop(key, None)
    return type(config).from_dict(values)


def _random_model(config: Any) -> Any:
    """Each matrix holds three values that every format has exactly, so that quantising it changes nothing."""
    if sum(each.numel() for each in build_empty(config, torch.float32, None, causal=True).parameters()) > _MOST_WEIGHTS:
        raise ValueError("its widths have other names")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.randint_like(weight, -1, 2) / 16 if weight.ndim > 1 else weight.bfloat16())
        if not model(torch.arange(8)[None]).logits.isfinite().all():
            raise ValueError("it does not run at this size")
    return model


def _tiny_model(config: Any, recipe: Recipe) -> Any:
    """Of the recipe's own architecture if that can be made small, and else of a common one."""
    sharding = recipe.sharding
    if config is not None and type(text := config.get_text_config()) in MODEL_FOR_CAUSAL_LM_MAPPING:
        with contextlib.suppress(Exception):  # the finding names the architecture that ran
            return _random_model(_narrowed(text, sharding))
    balanced = recipe.model.config.get("output_router_logits", False)
    mixture = balanced or sharding.expert_parallel > 1 or (recipe.lora or {}).get("target_parameters")
    if config is not None:
        balanced, mixture = getattr(config.get_text_config(), "output_router_logits", False), has_experts(config)
    common = Qwen3MoeConfig(output_router_logits=balanced) if mixture else LlamaConfig()
    return _random_model(_narrowed(common, sharding))


def _tokenizer() -> PreTrainedTokenizerFast:
    words = [*_SPECIAL, *map(str, range(_WORDS))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(list(_SPECIAL))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=_TEMPLATE)


def _rows(count: int, *, pairs: bool) -> list[dict[str, str]]:
    draw = random.Random(0)

    def words() -> str:
        return " ".join(str(draw.randrange(_WORDS)) for _ in range(draw.randint(8, _TOKENS // 2 - 4)))

    keys = ("prompt", "chosen", "rejected") if pairs else ("prompt", "completion")
    distinct = [{key: words() for key in keys} for _ in range(DISTINCT_ROWS)]
    return [distinct[index % DISTINCT_ROWS] for index in range(count)]


def _adapters(recipe: Recipe, model: Any) -> dict[str, Any] | None:
    """With the default targets, if the recipe's name modules that the tiny model lacks."""
    if recipe.lora is None:
        return {} if Path(recipe.model.name, "adapter_config.json").is_file() else None
    kept = {key: value for key, value in recipe.lora.items() if key not in _DROPPED_LORA}
    try:
        lora.add_adapters(copy.deepcopy(model), replace(recipe, lora=kept).peft_config())
    except UserError:
        return {key: value for key, value in kept.items() if not key.startswith(("target_", "exclude_", "modules_"))}
    return kept


def write_miniature(recipe: Recipe, config: Any, folder: Path, world_size: int) -> Recipe:
    """A tiny model and its rows in `folder`. `config` is the real model's, if that is at hand.

    `sharding` and `objective` are carried over whole, so a new option needs no line here.
    """
    model, batch_size = _tiny_model(config, recipe), 4 * world_size + 1
    model.save_pretrained(folder / "model")
    _tokenizer().save_pretrained(folder / "model")
    rows = _rows(STEPS * batch_size, pairs=recipe.objective.pairs)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    parts, classes = set(parts_of(model).values()), {type(module).__name__ for module in model.modules()}
    freeze = [] if "language" in recipe.model.freeze else [part for part in recipe.model.freeze if part in parts]
    sharding = replace(
        recipe.sharding,
        blocks=[name for name in recipe.sharding.blocks or () if name in classes] or None,
        mlp_chunk_tokens=recipe.sharding.mlp_chunk_tokens and _TOKENS // 3,
    )
    training = {key: value for key, value in recipe.training.items() if key.startswith(_KEPT_TRAINING)}
    training |= {"max_steps": STEPS, "save_steps": SAVED_STEP, "logging_steps": 1, "disable_tqdm": True}
    # Updates that are well above bf16's rounding, and smooth in the gradient.
    training |= {"learning_rate": 2e-2, "adam_epsilon": 1e-4, "lr_scheduler_type": "constant", "report_to": "none"}
    return replace(
        recipe,
        model=ModelConfig(str(folder / "model"), freeze=freeze),
        lora=_adapters(recipe, model),
        objective=replace(recipe.objective, reference=None),
        data=DataConfig(
            str(folder / "rows.jsonl"),
            max_length=_TOKENS,
            batch_size=batch_size,
            shuffle=False,
            cache_dir=str(folder / "cache"),
        ),
        sharding=sharding,
        training=training | {"output_dir": str(folder / "run")},
        save_every_minutes=None,
        profile=False,
        early_stopping=None,
    )
