"""Each kind of parallelism, in the order in which it is applied."""

from typing import Any

from torch import nn

from ..models.names import unwrap
from ..models.parts import part_of_module
from ..models.routers import leave_balancing_to_the_step
from ..recipe.sharding_config import ShardingConfig
from .activation_checkpointing import apply_activation_checkpointing
from .blocks import Stack, find_stacks
from .compilation import apply_compile, compiles
from .expert import apply_expert_parallel
from .fp8 import apply_fp8
from .fsdp import Compute, apply_autocast, apply_fsdp
from .grouped_experts import apply_grouped_experts
from .layout import Layout
from .mlp_chunks import apply_mlp_chunks
from .tensor import apply_tensor_parallel


def parallelize(
    model: nn.Module,
    layout: Layout,
    sharding: ShardingConfig,
    compute: Compute,
    *,
    packed: bool,
    compile_options: dict[str, Any],
) -> list[Stack]:
    """Change a model that is still on the meta device. Each step goes round those before it."""
    stacks = find_stacks(model, sharding.blocks)
    blocks = [block for stack in stacks for block in stack]
    names = {module: name for name, module in model.named_modules()}
    language = [block for block in blocks if part_of_module(model, names[block]) == "language"]
    # First, since it swaps layers for others.
    if sharding.fp8:
        apply_fp8(model, language, layout.device)
    apply_grouped_experts(model, blocks)
    if packed:
        leave_balancing_to_the_step(model)
    # Before the MLP is cut into chunks, so that only one chunk's tokens are gathered at a time.
    if sharding.tensor_parallel > 1:
        apply_tensor_parallel(model, layout, fp8=sharding.fp8)
    if sharding.expert_parallel > 1:
        apply_expert_parallel(model, layout, chunk_tokens=sharding.mlp_chunk_tokens)
    if sharding.mlp_chunk_tokens:
        apply_mlp_chunks(model, blocks, sharding.mlp_chunk_tokens, packed=packed)
    if sharding.activation_checkpointing != "none":
        # The last blocks keep their activations, which the backward pass frees before any gradients pile up.
        spared = [] if sharding.checkpointed_blocks is None else language[sharding.checkpointed_blocks :]
        apply_activation_checkpointing(
            [each for each in blocks if each not in spared], sharding.activation_checkpointing
        )
    # After checkpointing, so that the compiler sees what is computed again.
    if compiles(sharding, layout.device):
        apply_compile(blocks, compile_options)
    if compute.autocast:
        apply_autocast(blocks, layout.device.type)
    # Last, so that its collectives are neither compiled nor run a second time. Only our own step is sure never to
    # read the embedding or the head from outside.
    apply_fsdp(
        model,
        stacks,
        _ends(model) if packed else [],
        layout,
        compute,
        cpu_offload=sharding.cpu_offload,
        reshard_after_forward=sharding.reshard_after_forward,
    )
    return stacks


def _ends(model: Any) -> list[nn.Module]:
    """The embedding and the head, unless they share weights. Apart, neither is gathered while the other is."""
    plain = unwrap(model)
    ends: list[Any] = [plain.get_input_embeddings(), plain.get_output_embeddings()]  # type: ignore[operator]
    if any(end is None for end in ends) or set(ends[0].parameters()) & set(ends[1].parameters()):
        return []
    return ends
