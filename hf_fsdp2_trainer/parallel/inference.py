"""Sharding a model that is only run, and never trained."""

from dataclasses import replace

from peft import LoraConfig
from transformers import PreTrainedConfig

from ..models.source import Source
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig
from .assembly import assemble, resolve_precision
from .layout import Layout
from .sharded_model import ShardedModel


def for_inference(sharding: ShardingConfig) -> ShardingConfig:
    # Both compute in bf16, and with no updates to make, fp32 shards would only take memory.
    precision = "bf16" if sharding.precision == "mixed" else sharding.precision
    return replace(
        sharding,
        precision=precision,
        activation_checkpointing="none",
        checkpointed_blocks=None,
        compile=False,
        fp8=False,
    )


def for_other_model(sharding: ShardingConfig, own: PreTrainedConfig, other: PreTrainedConfig) -> ShardingConfig:
    """`sharding.blocks` names classes of the run's `own` model, which one of another type does not have."""
    return sharding if other.model_type == own.model_type else replace(sharding, blocks=None)


def blank_adapter(sharding: ShardingConfig, source: Source) -> LoraConfig | None:
    """Quantising needs an adapter. A new one adds zero."""
    return LoraConfig(r=1) if sharding.quantize and source.adapter is None else None


def assemble_for_inference(
    model: ModelConfig, source: Source, sharding: ShardingConfig, layout: Layout
) -> ShardedModel:
    """The model as it is. What a recipe would add or freeze for training has no bearing here."""
    sharding, blank = for_inference(resolve_precision(sharding, layout.device)), blank_adapter(sharding, source)
    return assemble(replace(model, freeze=[]), sharding, layout, peft_config=blank, packed=True, source=source)
