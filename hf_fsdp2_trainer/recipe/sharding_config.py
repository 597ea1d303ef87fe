"""The `sharding` section of a recipe."""

from typing import Annotated, Any, Literal

from pydantic import ValidationError, WrapValidator
from pydantic.dataclasses import dataclass

from .constraints import STRICT_KEYS, Count, CountOrZero


def _switch_or_auto(value: Any, validate: Any) -> Any:
    try:
        return validate(value.lower() if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("Input should be true, false or auto") from None


@dataclass(config=STRICT_KEYS)
class ShardingConfig:
    """How the model is spread over the ranks, and what is traded for memory."""

    precision: Literal["auto", "mixed", "bf16", "fp32"] = "auto"
    """`mixed` keeps trainable shards in fp32 and computes in bf16. `bf16` keeps everything in bf16 and
    rounds updates stochastically. `auto` is `mixed` on a GPU with bf16, else `fp32`."""
    quantize: Literal["nf4"] | None = None
    """4-bit frozen weights, under LoRA."""
    activation_checkpointing: Literal["none", "selective", "full"] = "full"
    """What a block computes again in the backward pass, in place of keeping it."""
    activation_offload: bool = False
    """Keep what the backward pass needs in host memory."""
    cpu_offload: bool = False
    """Keep shards, gradients and the optimizer step on the host."""
    reshard_after_forward: bool = True
    """False keeps every block gathered until its backward pass: less traffic, far more memory."""
    replicas: Count = 1
    """More than 1 is HSDP: a (replicate, shard) mesh."""
    compile: Annotated[bool | Literal["auto"], WrapValidator(_switch_or_auto)] = False
    """`torch.compile`, block by block. `auto` compiles on a GPU, where a compiler is found."""
    blocks: list[str] | None = None
    """Class names to shard by. None finds them."""
    context_parallel: Count = 1
    """Ranks that share the tokens of one micro-batch, so that an example need not fit one of them."""
    mlp_chunk_tokens: Count | None = None
    """Run a block's MLP on this many tokens at a time, forward and backward."""
    checkpointed_blocks: CountOrZero | None = None
    """How many decoder blocks use activation checkpointing, from the first. None, or more than there are, is all."""
    fp8: bool = False
    """Float8 matrix products in the decoder blocks. The weights keep their dtype."""
    tensor_parallel: Count = 1
    """Ranks of one node that share each matrix of a block, and the tokens of one micro-batch."""
    expert_parallel: Count = 1
    """Ranks among which a block's experts are divided. Tokens travel to them."""

    def __post_init__(self) -> None:
        if self.checkpointed_blocks and self.activation_checkpointing == "none":
            raise ValueError(
                "checkpointed_blocks counts the blocks that use activation_checkpointing, which is none. "
                "Set checkpointed_blocks to null, or activation_checkpointing to full."
            )
        if self.fp8 and self.quantize:
            raise ValueError("fp8 would round the 4-bit weights of quantize a second time. Keep one of them.")
        if self.quantize and self.tensor_parallel > 1:
            raise ValueError(
                "quantize packs whole rows of a matrix, and tensor_parallel cuts through them. Keep one of them. "
                "context_parallel works with 4-bit weights."
            )

    @property
    def group_size(self) -> int:
        """Ranks that share one micro-batch."""
        return self.context_parallel * self.tensor_parallel

    @property
    def group_key(self) -> str:
        """For a message: the setting that makes them share it."""
        return "tensor_parallel" if self.tensor_parallel > 1 else "context_parallel"
