"""From a name or a model to a sharded model. `assemble` has the whole order of things."""

import os
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import PeftConfig
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from . import cache_pytree, console, ranks, runtime
from .checkpoint.export import save_result
from .checkpoint.load import load_adapter, load_from_rank0, load_pretrained
from .checkpoint.shards import model_tensors
from .errors import UserError
from .models import lora
from .models.build import build_empty, load_config, rebuild_buffers
from .models.config import ModelConfig
from .models.hub import locate, source_of_loaded
from .models.names import unwrap
from .models.parts import part_of_module
from .models.source import Source
from .models.tensors import replace_parameters, take_weights
from .planning import oom
from .sharding import nf4
from .sharding.blocks import Stack, find_stacks
from .sharding.config import ShardingConfig
from .sharding.habits import Habits
from .sharding.mesh import make_mesh
from .sharding.parking import refuse_if_parked
from .sharding.recompute import rewrite_blocks
from .sharding.shard import Compute, materialise, reshard, shard
from .sharding.towers import keep_towers_in_step


@dataclass(frozen=True)
class Use:
    """How the model will be run."""

    tuned: bool = False
    """By our own step, as a causal model. Nobody then reads the embedding or the head from outside."""
    stock_numbers: Compute | None = None
    """Keep the model's dtypes and compute like this, whatever `sharding.precision` says."""
    compile_options: dict[str, Any] = field(default_factory=dict)
    device: torch.device | None = None
    """None joins the launcher's process group and takes this rank's device."""


@dataclass
class Sharded:
    """A sharded model. Its shards have memory, and no values until `load`."""

    model: Any
    source: Source | None
    mesh: DeviceMesh
    device: torch.device
    sharding: ShardingConfig
    stacks: list[Stack]
    result_dtype: torch.dtype | None
    """What to save in. None is what the source's files have."""
    renamed: dict[nn.Parameter, str]
    """The name of each parameter of the model that was handed in."""
    given: dict[str, torch.Tensor] | None
    """Values that came with the model, not from its files. None once loaded."""
    habits: Habits = field(init=False)

    def load(self, skip: Collection[str] = ()) -> None:
        """Fill in the weights, except those named, on every rank. Only the first call does anything."""
        if self.given is None:
            return
        given, self.given = self.given, None
        names = ranks.on_main(lambda: set(given))
        tensors = model_tensors(self.model)
        in_hand = {id(tensors[name]) for name in names}
        from_files = {name for name, tensor in tensors.items() if id(tensor) not in in_hand}
        with torch.no_grad(), oom.while_loading(self.model, self.sharding):
            if from_files:
                assert self.source is not None
                load_pretrained(self.model, self.source, skip={*skip, *names})
            if names:
                load_from_rank0(self.model, given, skip={*skip, *from_files})
            if self.source is not None and self.source.adapter is not None:
                if not skip:  # else a checkpoint has a newer adapter
                    load_adapter(self.model, self.source.adapter)
            elif from_files and not skip:
                lora.start_magnitudes(self.model)

    def save(self, folder: str | os.PathLike[str], processor: Any = None) -> None:
        """Write a Hugging Face folder. Every rank takes part."""
        ranks.expect_everyone("Saving the model")
        refuse_if_parked(self.model)
        self.load()
        reshard(self.model)
        save_result(self.model, os.fspath(folder), source=self.source, processor=processor, dtype=self.result_dtype)


def shard_model(model: Any, sharding: ShardingConfig | None = None, *, peft_config: Any = None) -> nn.Module:
    """Shard a model for a training loop of your own. Call it on every rank, before making the optimizer.

    `model` is a name or folder, a `ModelConfig`, a loaded model, a `PeftModel` or a model on the meta device.
    FSDP averages gradients over the ranks, as DDP does.
    """
    if isinstance(model, ModelConfig) and (model.learning_rates or model.chat_template):
        raise UserError("shard_model makes no optimizer and no tokenizer. Leave out learning_rates and chat_template.")
    if sharding is not None and sharding.activation_offload:
        raise UserError("sharding.activation_offload needs the trainer's step. Leave it out for shard_model.")
    sharded = assemble(model, sharding or ShardingConfig(), peft_config=peft_config)
    sharded.load()
    if sharded.sharding.precision == "bf16" and any(p.requires_grad for p in sharded.model.parameters()):
        console.warn("With precision=bf16, your optimizer must round stochastically, or small updates are lost.")
    run = ExitStack()
    run.enter_context(cache_pytree.sharded_run())
    weakref.finalize(sharded.model, run.close)
    return sharded.model


def assemble(
    model: Any,
    sharding: ShardingConfig,
    *,
    peft_config: Any = None,
    use: Use | None = None,
    freeze: Collection[Any] = (),
    source: Source | None = None,
) -> Sharded:
    """`model` may also be a transformers config, for a model that is never loaded."""
    use = use or Use()
    device = use.device or runtime.start()
    mesh = make_mesh(device, sharding.replicas)
    if use.stock_numbers is None:
        sharding = resolve_precision(sharding, device)
    compute = use.stock_numbers or Compute(torch.float32 if sharding.precision == "fp32" else torch.bfloat16)
    if isinstance(model, str | os.PathLike):
        model = ModelConfig(os.fspath(model))
    if isinstance(model, ModelConfig):
        freeze = model.freeze
    original = list(model.parameters()) if isinstance(model, nn.Module) else []
    own_dtypes = {weight.dtype for weight in original if not weight.is_meta}

    model, source = _base_model(model, source, None if use.stock_numbers else compute.dtype, causal=use.tuned)
    model = _with_adapters(model, source, peft_config)
    lora.freeze(model, freeze)
    _check(model, sharding)
    known = set(original)
    renamed = {weight: name for name, weight in model.named_parameters() if weight in known}
    given = take_weights(model)
    if all(name in given for name, _ in model.named_parameters()):
        given |= {name: tensor for name, tensor in model_tensors(model).items() if not tensor.is_meta}
    if ranks.rank() != 0:
        given = {}

    if use.stock_numbers is None:
        _set_dtypes(model, sharding.precision)
    if sharding.quantize:
        nf4.quantize(model, device)
    stacks = find_stacks(model, sharding.blocks)
    class_name = model._get_name()
    blocks = [block for stack in stacks for block in stack]
    compile_options = use.compile_options if sharding.compile else None
    rewrite_blocks(
        blocks, sharding.activation_checkpointing, compile_options, device.type if compute.autocast else None
    )
    shard(model, stacks, _ends(model) if use.tuned else [], mesh, sharding, compute)
    with oom.while_loading(model, sharding):
        materialise(model, device, on_host=sharding.cpu_offload)
    nf4.mark_packed(model)
    keep_towers_in_step(model)

    result_dtype = own_dtypes.pop() if len(own_dtypes) == 1 and unwrap(model) is model else None
    sharded = Sharded(model, source, mesh, device, sharding, stacks, result_dtype, renamed, given)
    sharded.habits = Habits(model, class_name, sharded.load, sharded.save)
    return sharded


def resolve_precision(sharding: ShardingConfig, device: torch.device) -> ShardingConfig:
    if sharding.precision == "auto":
        return replace(sharding, precision="mixed" if runtime.has_bf16(device) else "fp32")
    if sharding.precision != "fp32" and device.type != "cpu" and not runtime.has_bf16(device):
        raise UserError(
            f"sharding.precision={sharding.precision} computes in bf16, which {runtime.device_name(device)} "
            "lacks. Set it to fp32."
        )
    return sharding


def _base_model(model: Any, source: Source | None, dtype: torch.dtype | None, *, causal: bool) -> tuple[Any, Any]:
    if isinstance(model, ModelConfig):
        source = source or locate(model)
        model = load_config(source)
    if isinstance(model, PreTrainedConfig):
        return build_empty(model, dtype or model.dtype or torch.float32, source, causal=causal), source
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a name, a folder, a ModelConfig or a model, not {type(model).__name__}.")
    _refuse_if_placed(model)
    config = getattr(unwrap(model), "config", None)
    if not ranks.on_main(lambda: any(weight.is_meta for weight in model.parameters())):
        return model, ranks.on_main(lambda: source_of_loaded(config))
    if not getattr(config, "name_or_path", ""):
        raise UserError(
            "The model is on the meta device, and its config does not say where its weights are.\n"
            "Make the config with AutoConfig.from_pretrained, or pass a model that has weights."
        )
    rebuild_buffers(unwrap(model))
    unwrap(model).tie_weights()  # type: ignore[operator]
    lora.start_empty_adapters(model)
    return model, locate(ModelConfig(config.name_or_path, getattr(config, "_commit_hash", None)))  # type: ignore[union-attr]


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
    if peft_config is not None and (saved or unwrap(model) is not model):
        raise UserError(
            "The model already has an adapter, and `lora` (peft_config) asks for another.\n"
            "Leave `lora` out to go on training the first, or merge it: hf-fsdp2 export ADAPTER OUT --merge"
        )
    if saved:
        peft_config = PeftConfig.from_pretrained(str(saved))
        peft_config.inference_mode = False
    if peft_config is None:
        return model
    return lora.add_adapters(model, peft_config, source.revision if source else None)


def _check(model: Any, sharding: ShardingConfig) -> None:
    if sharding.quantize and unwrap(model) is model:
        raise UserError("sharding.quantize freezes the weights that it packs, so it needs `lora`.")
    for name, weight in model.named_parameters():
        if not weight.ndim:
            raise UserError(f"FSDP2 can't shard {name}, which is a scalar. Give it the shape (1,) first.")
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise UserError(
                f"{name} has a gradient hook, which would not see the whole gradient once it is sharded.\n"
                "Remove it. To train only some token rows, use LoraConfig(trainable_token_indices=...)."
            )
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or adapter.peft_type == "ADALORA":
            raise UserError(f"{type(adapter).__name__} does not work on a sharded model. Use LoraConfig.")
    config = getattr(unwrap(model), "config", None)
    for key in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):
        if getattr(config, key, 0) and ranks.world_size() > 1:
            raise UserError(
                f"The model's {key} skips other layers on each rank, and all ranks must gather the same ones.\n"
                f"Load it with {key}=0."
            )


def _set_dtypes(model: nn.Module, precision: str) -> None:
    def cast(name: str, weight: nn.Parameter) -> torch.Tensor | None:
        wide = precision == "fp32" or (precision == "mixed" and weight.requires_grad)
        return weight.detach().to(torch.float32 if wide else torch.bfloat16) if weight.is_floating_point() else None

    replace_parameters(model, cast)


def _ends(model: Any) -> list[nn.Module]:
    """The embedding and the head, unless they share weights. Apart, neither is gathered while the other is."""
    plain = unwrap(model)
    ends: list[Any] = [plain.get_input_embeddings(), plain.get_output_embeddings()]  # type: ignore[operator]
    if any(end is None for end in ends) or set(ends[0].parameters()) & set(ends[1].parameters()):
        return []
    return ends


def language_blocks(sharded: Sharded) -> list[Any]:
    """The blocks that run in every forward pass."""
    blocks = {block for stack in sharded.stacks for block in stack}
    named = sharded.model.named_modules()
    return [block for name, block in named if block in blocks and part_of_module(sharded.model, name) == "language"]
