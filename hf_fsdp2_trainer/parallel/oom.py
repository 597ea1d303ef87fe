"""What to tell the user when a real run is out of memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..recipe.data_config import DataConfig
from ..recipe.sharding_config import ShardingConfig
from ..runtime import ranks
from ..runtime.console import size
from ..runtime.errors import Failure
from .context import divisors
from .expert import expert_group_sizes

_CHUNK_TOKENS = 4096


class OutOfMemory(Failure, torch.OutOfMemoryError):
    on_one_rank = True


@contextmanager
def explained(message: Callable[[BaseException], str]) -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(message(error)) from error


def while_loading(model: nn.Module, sharding: ShardingConfig) -> AbstractContextManager[None]:
    """Around what gives the shards memory and values."""
    return explained(lambda error: explain(error, sharding, None, model=model, loading=True))


def explain(
    error: BaseException,
    sharding: ShardingConfig,
    data: DataConfig | None,
    *,
    model: nn.Module | None = None,
    optimizer: Any = None,
    loading: bool = False,
    sequences: int = 1,
) -> str:
    """What was in memory, and what to try next. Call it while the error is being handled."""
    # PyTorch's first two sentences name the device and the request. The rest is advice that we have taken.
    lines = ["out of memory: " + ". ".join(str(error).strip().split("\n")[0].split(". ")[:2]).rstrip(".") + "."]
    held = _held(model, optimizer, sharding)
    if torch.accelerator.is_available():
        allocated, reserved = torch.accelerator.memory_allocated(), torch.accelerator.memory_reserved()
        rest = "activations and gathered blocks" if held and not loading else "tensors"
        held[rest] = max(0, allocated - sum(held.values()))
        held["reserved but not in use"] = reserved - allocated
    if held:
        lines.append("In memory on this rank:")
        lines += [f"  {kind:<32}{size(count):>10}" for kind, count in held.items()]
    lines.append("Settings to try, in this order:")
    remedies = _remedies(sharding, data, model, optimizer, sequences, running=not loading)
    lines += [f"  {setting:<40}  {effect}" for setting, effect in remedies]
    lines.append("`hf-fsdp2 plan RECIPE hardware.gpus=N hardware.memory=SIZE --fit` picks among them, with no GPU.")
    return "\n".join(lines)


def _held(model: nn.Module | None, optimizer: Any, sharding: ShardingConfig) -> dict[str, int]:
    if model is None or sharding.cpu_offload:
        return {}
    # A block that is gathered just now shows whole tensors. The optimizer always has the shards.
    trained = [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]
    shards = {id(param): param for param in [*model.parameters(), *trained] if isinstance(param, DTensor)}
    states = getattr(optimizer, "state", {}).values()
    return {
        "weights": _local_bytes(shards.values()),
        "gradients": _local_bytes(param.grad for param in shards.values()),
        "optimizer": _local_bytes(value for state in states for value in state.values()),
    }


def _local_bytes(tensors: Iterable[Any]) -> int:
    with torch.no_grad():
        return sum(tensor.to_local().nbytes for tensor in tensors if isinstance(tensor, DTensor) and not tensor.is_meta)


def _decoder_blocks(model: nn.Module | None) -> float:
    """Infinite where the model does not say."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None
    return math.inf if getattr(config, "is_encoder_decoder", False) else getattr(text, "num_hidden_layers", math.inf)


def _remedies(
    sharding: ShardingConfig,
    data: DataConfig | None,
    model: nn.Module | None,
    optimizer: Any,
    sequences: int,
    *,
    running: bool,
) -> list[tuple[str, str]]:
    """Until the model is `running`, only what shrinks the weights can help. An example has so many `sequences`."""
    adapters = getattr(model, "peft_config", {}).values()
    lora = bool(adapters)
    dora = any(getattr(adapter, "use_dora", False) for adapter in adapters)
    can_pack = lora and not dora and sharding.tensor_parallel == 1
    eight_bit = getattr(optimizer, "eight_bit", False)
    long = data.max_length if data else 0
    group, count = sharding.context_parallel, ranks.world_size() // sharding.tensor_parallel
    needed = -(-long * sequences // sharding.group_size)
    tokens = (data.micro_batch_tokens or needed) if data else 0
    larger = next((size for size in divisors(count or 1) if size > group), 0) if tokens > _CHUNK_TOKENS else 0
    whole_mlp = tokens > _CHUNK_TOKENS and not sharding.mlp_chunk_tokens
    fewer = (
        f" data.micro_batch_tokens={-(-tokens * group // larger)}"
        if larger and data and data.micro_batch_tokens
        else ""
    )
    shards = ranks.world_size() // sharding.replicas
    sizes = expert_group_sizes(model) if running and model is not None else []
    divided = next((size for size in sizes if size > sharding.expert_parallel and shards % size == 0), 0)
    packing = "sharding.quantize=nf4" + " sharding.fp8=false" * sharding.fp8
    changes = "changes the numbers: "
    kept_gathered, kept_inside = not sharding.reshard_after_forward, sharding.activation_checkpointing != "full"
    some_spared = sharding.checkpointed_blocks is not None and sharding.checkpointed_blocks < _decoder_blocks(model)
    on_device = not sharding.activation_offload
    remedies = [
        (running and kept_gathered, "sharding.reshard_after_forward=true", "frees each block after use"),
        (running and some_spared, "sharding.checkpointed_blocks=null", "checkpoints every block; or raise the number"),
        (running and kept_inside, "sharding.activation_checkpointing=full", "keeps only each block's input"),
        (tokens > needed, f"data.micro_batch_tokens={needed}", "fewer tokens at a time"),
        (whole_mlp, f"sharding.mlp_chunk_tokens={_CHUNK_TOKENS}", "fewer tokens at a time in each MLP"),
        (larger, f"sharding.context_parallel={larger}{fewer}", "spreads an example over more ranks"),
        (divided, f"sharding.expert_parallel={divided}", "gathers fewer of a block's experts"),
        (running and not data, "a smaller per_device_train_batch_size", "with more gradient_accumulation_steps"),
        (sharding.replicas > 1, "sharding.replicas=1", "shards over all ranks"),
        (running and on_device, "sharding.activation_offload=true", "activations wait on the host"),
        (not sharding.cpu_offload, "sharding.cpu_offload=true", "shards and the optimizer live on the host"),
        ((running or lora) and sharding.precision == "fp32", "sharding.precision=mixed", changes + "bf16 arithmetic"),
        (running and not lora and not eight_bit, "training.optim=adamw_torch_8bit", changes + "8-bit states"),
        (not lora and sharding.precision != "bf16", "sharding.precision=bf16", changes + "bf16 weights"),
        (not lora, "lora.r=16", "trains adapters, and freezes the weights"),
        (can_pack and not sharding.quantize, packing, changes + "4-bit frozen weights"),
        (long > 1, f"data.max_length={long // 2}", "cuts long examples"),
        (True, "more GPUs", "smaller shards, and room for larger context groups"),
    ]
    return [(setting, effect) for applies, setting, effect in remedies if applies]
