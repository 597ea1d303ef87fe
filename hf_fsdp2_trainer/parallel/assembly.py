"""From a name or a model to a sharded model. `assemble` has the whole order of things."""

import os
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from ..models import adapter_settings, lora, nf4, text_only, token_rows
from ..models.build import build_empty, load_config, rebuild_buffers
from ..models.families import is_text_only
from ..models.names import adapters_of, unwrap
from ..models.parameters import replace_parameters, take_weights
from ..models.quantisation import drop_quantisation
from ..models.router_biases import biases_among_parameters
from ..models.source import Source, locate, source_of_loaded
from ..models.tower_attention import attend_over_all_images
from ..models.vocabulary import check_resized
from ..recipe.model_config import ModelConfig, Part
from ..recipe.sharding_config import ShardingConfig
from ..runtime import cache_pytree, console, devices, ranks
from ..runtime.errors import UserError
from ..weights.needed_rows import find_vocabulary
from ..weights.shards import model_tensors
from . import oom
from .fsdp import Compute, materialise
from .layout import Layout
from .loose_gradients import average_scalars_at_once
from .model_hooks import ModelHooks
from .parallelize import parallelize
from .sharded_model import ShardedModel
from .tied_adapters import keep_adapters_tied
from .towers import keep_towers_in_step

_ASSEMBLED = "hf_fsdp2_assembled"


def shard_model(model: Any, sharding: ShardingConfig | None = None, *, peft_config: Any = None) -> nn.Module:
    """Shard a model for a training loop of your own. Call it on every rank, before making the optimizer.

    `model` is a name or folder, a `ModelConfig`, a loaded model, a `PeftModel` or a model on the meta device.
    FSDP averages gradients over the ranks, as DDP does.
    """
    if isinstance(model, ModelConfig) and (model.learning_rates or model.chat_template):
        raise UserError("shard_model makes no optimizer and no tokenizer. Leave out learning_rates and chat_template.")
    if isinstance(model, ModelConfig) and (model.tokenizer or model.add_tokens):
        raise UserError("shard_model makes no tokenizer. For tokenizer and add_tokens, use the trainer.")
    sharding = sharding or ShardingConfig()
    if sharding.activation_offload or sharding.group_size > 1:
        key = "activation_offload" if sharding.activation_offload else sharding.group_key
        raise UserError(f"sharding.{key} needs the trainer's step. Leave it out for shard_model.")
    sharded = assemble(model, sharding, Layout.of(devices.start(), sharding), peft_config=peft_config)
    sharded.load()
    average_scalars_at_once(sharded.model)
    if sharded.sharding.precision == "bf16" and any(p.requires_grad for p in sharded.model.parameters()):
        console.warn("With precision=bf16, your optimizer must round stochastically, or small updates are lost.")
    run = ExitStack()
    run.enter_context(cache_pytree.sharded_run())
    weakref.finalize(sharded.model, run.close)
    return sharded.model


def assemble(
    model: Any,
    sharding: ShardingConfig,
    layout: Layout,
    *,
    peft_config: PeftConfig | None = None,
    source: Source | None = None,
    freeze: Collection[Part] = (),
    packed: bool = False,
    stock_compute: Compute | None = None,
    compile_options: dict[str, Any] | None = None,
) -> ShardedModel:
    """`model` is what `shard_model` takes, or a transformers config for a model that is never loaded.

    A `packed` model is run by our own step, as a causal model. With `stock_compute` the model keeps its dtypes
    and computes like that, whatever `sharding.precision` says.
    """
    if stock_compute is None:
        sharding = resolve_precision(sharding, layout.device)
    compute = stock_compute or Compute(torch.float32 if sharding.precision == "fp32" else torch.bfloat16)
    settings = asdict(sharding) | {"bf16": stock_compute, "data=": packed, "torch_compile": compile_options or {}}
    if earlier := getattr(model, "__dict__", {}).get(_ASSEMBLED):
        return _again(earlier[0], earlier[1], settings, peft_config)
    if isinstance(model, str | os.PathLike):
        model = ModelConfig(os.fspath(model))
    freeze = model.freeze if isinstance(model, ModelConfig) else freeze
    original = list(model.parameters()) if isinstance(model, nn.Module) else []
    own_dtypes = {weight.dtype for weight in original if not weight.is_meta}

    model, source = _base_model(model, source, None if stock_compute else compute.dtype, causal=packed)
    towers_idle = packed and is_text_only(getattr(unwrap(model), "config", None))
    model = _with_adapters(model, source, text_only.outside_towers(peft_config) if towers_idle else peft_config)
    if towers_idle:
        text_only.freeze_towers(model)
    lora.freeze(model, freeze)
    if source and source.vocabulary and source.vocabulary.new:
        token_rows.check_learning(model)
    _check(model, quantize=bool(sharding.quantize))
    checkpointed, several = sharding.activation_checkpointing != "none", layout.world_size > 1
    adapter_settings.check_attached(model, packed=packed, checkpointed=checkpointed, several_ranks=several)
    if compute.dtype == torch.bfloat16:
        _warn_of_rounded_biases(model)
    known = set(original)
    renamed = {weight: name for name, weight in model.named_parameters() if weight in known}
    in_hand = take_weights(model)
    loaded = all(name in in_hand for name, _ in model.named_parameters())
    buffers = {name: tensor for name, tensor in model_tensors(model).items() if not tensor.is_meta}
    in_hand |= {name: buffer for name, buffer in buffers.items() if loaded or ".lora_" in name}
    if ranks.rank() != 0:
        in_hand = {}

    if stock_compute is None:
        _set_dtypes(model, sharding.precision)
    if sharding.quantize:
        nf4.quantize(model, layout.device)
    token_rows.compute_rows_alone(model, layout.device)
    if devices.has_flash_attention(layout.device):
        attend_over_all_images(model)
    class_name = model._get_name()
    stacks = parallelize(model, layout, sharding, compute, packed=packed, compile_options=compile_options or {})
    with oom.while_loading(model, sharding):
        materialise(model, layout.device, on_host=sharding.cpu_offload)
    nf4.mark_packed(model)
    keep_adapters_tied(model)
    if not stacks and (several or checkpointed or sharding.compile):
        console.warn(
            f"{class_name} has no repeated blocks, so each rank gathers it whole, and none of it is checkpointed or "
            "compiled. If it has such layers, name their classes in sharding.blocks."
        )
    keep_towers_in_step(model, layout.context)

    result_dtype = own_dtypes.pop() if len(own_dtypes) == 1 and not adapters_of(model) else None
    sharded = ShardedModel(model, source, layout, sharding, stacks, result_dtype, renamed, in_hand)
    sharded.hooks = ModelHooks(model, class_name, layout.device, sharded.load, sharded.save)
    vars(model)[_ASSEMBLED] = sharded, settings
    return sharded


def _again(sharded: ShardedModel, old: dict[str, Any], new: dict[str, Any], peft_config: Any) -> ShardedModel:
    """A second trainer goes on with the first one's shards."""
    differing = [key for key in old if old[key] != new[key]] + ["peft_config"] * (peft_config is not None)
    if differing:
        raise UserError(
            f"The model is already sharded, so {', '.join(differing)} can't change.\n"
            "Keep the first trainer's settings, or save the model and pass the folder."
        )
    return sharded


def resolve_precision(sharding: ShardingConfig, device: torch.device) -> ShardingConfig:
    if sharding.precision == "auto":
        return replace(sharding, precision="mixed" if devices.has_bf16(device) else "fp32")
    if sharding.precision != "fp32" and device.type != "cpu" and not devices.has_bf16(device):
        raise UserError(
            f"sharding.precision={sharding.precision} computes in bf16, which {devices.device_name(device)} "
            "lacks. Set it to fp32."
        )
    return sharding


def _base_model(
    model: Any, source: Source | None, dtype: torch.dtype | None, *, causal: bool
) -> tuple[Any, Source | None]:
    if isinstance(model, ModelConfig):
        source = source or locate(model)
        model = load_config(source, causal=causal)
    if isinstance(model, PreTrainedConfig):
        return _empty_model(model, source, dtype or model.dtype or torch.float32, causal=causal)
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a name, a folder, a ModelConfig or a model, not {type(model).__name__}.")
    _refuse_if_placed(model)
    config = getattr(unwrap(model), "config", None)
    if not ranks.on_main(lambda: any(weight.is_meta for weight in model.parameters())):
        return model, ranks.on_main(lambda: source_of_loaded(config))
    if not (name := getattr(config, "name_or_path", "")):
        raise UserError(
            "The model is on the meta device, and its config does not say where its weights are.\n"
            "Make the config with AutoConfig.from_pretrained, or pass a model that has weights."
        )
    drop_quantisation(config, name)
    rebuild_buffers(unwrap(model))
    unwrap(model).tie_weights()  # type: ignore[operator]
    lora.start_empty_adapters(model)
    return model, locate(ModelConfig(name, getattr(config, "_commit_hash", None)))


def _empty_model(config: Any, source: Source | None, dtype: torch.dtype, *, causal: bool) -> tuple[Any, Source | None]:
    """With rows for any new tokens, so that nothing has to grow once it is sharded."""
    model = build_empty(config, dtype, source, causal=causal)
    if source is None or not (source.changes_tokenizer or source.adapter):
        return model, source
    vocabulary = ranks.on_main(lambda: find_vocabulary(source, config))
    if vocabulary and vocabulary.size != vocabulary.rows:
        before, model = model, build_empty(vocabulary.applied_to(config), dtype, source, causal=causal)
        check_resized(before, model, vocabulary)
    return model, replace(source, vocabulary=vocabulary)


def _refuse_if_placed(model: nn.Module) -> None:
    plain = unwrap(model)
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        problem = "is already sharded. Pass it as it was before, or save it and pass the folder"
    elif getattr(plain, "is_quantized", False):
        problem = "was loaded quantised. Load it plainly, and pass sharding=ShardingConfig(quantize='nf4')"
    elif len(set(getattr(plain, "hf_device_map", {}).values())) > 1:
        problem = "is spread over devices by device_map. Load it without one; FSDP does the spreading"
    elif hasattr(model, "_orig_mod"):
        problem = "is compiled whole. Pass it plain, with torch_compile=True, to compile it block by block"
    else:
        return
    raise UserError(f"The model {problem}.")


def _with_adapters(model: Any, source: Source | None, peft_config: Any) -> Any:
    saved = source.adapter if source is not None else None
    if peft_config is not None and (saved or adapters_of(model)):
        raise UserError(
            "The model already has an adapter, and `lora` (peft_config) asks for another.\n"
            "Leave `lora` out to go on training the first, or merge it: hf-fsdp2 export ADAPTER OUT --merge"
        )
    if saved:
        peft_config = PeftConfig.from_pretrained(str(saved))
        peft_config.inference_mode = False
    if peft_config is None:
        return model
    if source and source.vocabulary:
        peft_config = token_rows.with_rows(peft_config, model, source.vocabulary.learned)
    return lora.add_adapters(model, peft_config, source.revision if source else None)


def _check(model: Any, *, quantize: bool) -> None:
    if quantize and not adapters_of(model):
        raise UserError("sharding.quantize freezes the weights that it packs, so it needs `lora`.")
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise UserError(
                f"{name} has a gradient hook, which would not see the whole gradient once it is sharded.\n"
                "Remove it. To train only some token rows, use LoraConfig(trainable_token_indices=...)."
            )
    config = getattr(unwrap(model), "config", None)
    if getattr(config, "model_type", None) == "reformer" and any(each.requires_grad for each in model.parameters()):
        raise UserError(
            "Reformer's reversible layers have a backward pass of their own, in which FSDP does not gather them.\n"
            "Train it with transformers' own Trainer."
        )
    for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(config, key, 0) and ranks.world_size() > 1:
            raise UserError(
                f"The model's {key} skips other layers on each rank, and all ranks must gather the same ones.\n"
                f"Load it with {key}=0."
            )


def _warn_of_rounded_biases(model: nn.Module) -> None:
    if name := next((name for name, bias in biases_among_parameters(model).items() if bias.dtype.itemsize > 2), None):
        console.warn(
            f"{name} is a parameter, so it is rounded to bf16, which may send tokens to other experts. "
            "Pass the model's name or folder, and it stays in fp32."
        )


def _set_dtypes(model: nn.Module, precision: str) -> None:
    def cast(name: str, weight: nn.Parameter) -> torch.Tensor | None:
        wide = precision == "fp32" or (precision == "mixed" and weight.requires_grad)
        return weight.detach().to(torch.float32 if wide else torch.bfloat16) if weight.is_floating_point() else None

    replace_parameters(model, cast)
