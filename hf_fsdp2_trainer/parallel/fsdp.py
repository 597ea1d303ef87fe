"""`fully_shard`, unit by unit."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from peft.utils import TrainableTokensWrapper
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from ..models.parameters import set_tensors
from ..runtime.errors import UserError
from .blocks import Stack, wrap_forward
from .layout import Layout


@dataclass(frozen=True)
class Compute:
    """The dtype that weights are gathered in."""

    dtype: torch.dtype | None = None
    """None is each weight's own."""
    autocast: bool = False
    """Give autocast's numbers: only what it would cast is gathered in `dtype`. Left to autocast, the bf16
    copy of every weight would stay on every rank until the backward pass."""


def apply_fsdp(
    model: nn.Module,
    stacks: list[Stack],
    ends: list[nn.Module],
    layout: Layout,
    compute: Compute,
    *,
    cpu_offload: bool,
    reshard_after_forward: bool,
) -> None:
    """Make a unit of each block, of each of `ends` (the embedding and the head), and of the rest but scalars."""
    mesh = layout.mesh
    options: dict[str, Any] = {"mesh": mesh, "ignored_params": {each for each in model.parameters() if not each.ndim}}
    if cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    if layout.axes:
        options["shard_placement_fn"] = _placement_of(layout)

    def unit(module: nn.Module, dtype: torch.dtype | None, *, reshard: bool, cast_inputs: bool = False) -> Any:
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=cast_inputs)
        _check_one_dtype(module)
        sharded = fully_shard(module, mp_policy=policy, reshard_after_forward=reshard, **options)
        if layout.axes:
            _average_over_all_ranks(sharded, layout)
        return sharded

    for stack in stacks:
        groups = []
        for block in stack:
            exact = [unit(module, None, reshard=False) for module in _not_autocast(block) if compute.autocast]
            # Inputs are left as they are: a cast would round rotary tables that the model keeps in fp32.
            # The last block's backward pass comes next, so it is not worth a second gather.
            reshard = reshard_after_forward and block is not stacks[-1][-1]
            groups.append([unit(block, compute.dtype, reshard=reshard), *exact])
        # Never across stacks: a vision tower may not run at all.
        for first, second in pairwise(groups):
            first[0].set_modules_to_forward_prefetch(second)
            if compute.autocast:
                second[0].set_modules_to_backward_prefetch(first[:1])

    outer = None if compute.autocast else compute.dtype
    for end in ends:
        table = end.original_module if isinstance(end, TrainableTokensWrapper) else end
        if isinstance(table, nn.Embedding):
            # A look-up's gradient needs no weight. A norm or a learned scale inside the module does.
            more_than_a_table = len(list(table.parameters())) > 1
            unit(end, outer, reshard=True).set_unshard_in_backward(more_than_a_table)
        else:
            unit(end, outer, reshard=False, cast_inputs=True)
    unit(model, outer, reshard=False, cast_inputs=True)


def _placement_of(layout: Layout) -> Callable[[nn.Parameter], Any]:
    """A weight that an axis splits is sharded across the axis's groups. Any other is sharded over all ranks."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult  # not in torch 2.11
    from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

    meshes: dict[Any, Any] = {axis.mesh: _get_mesh_info(axis.fsdp_mesh) for axis in layout.axes.values()}

    def placement(weight: nn.Parameter) -> Any:
        if not isinstance(weight, DTensor):
            return None
        across, sides = meshes[weight.device_mesh], weight.to_local().shape
        # A rank may have too few experts to go round, and FSDP would pad them to as many as there are shards.
        by_second = len(sides) == 3 and sides[0] % across.shard_mesh_size and not sides[1] % across.shard_mesh_size
        return ShardPlacementResult(Shard(1 if by_second else 0), across)

    return placement


def _average_over_all_ranks(unit: Any, layout: Layout) -> None:
    """A split weight's gradient is already its whole group's, so the mean over its own mesh would be too large."""
    for group in unit._get_fsdp_state()._fsdp_param_groups:
        if group.mesh_info.mesh is not layout.mesh:
            group.gradient_divide_factor = layout.world_size
            # gloo can't scale while it sums. With one shard, FSDP would divide both before and after the sum.
            group.force_sum_reduction_for_comms = group.mesh_info.shard_mesh_size > 1


def apply_autocast(blocks: list[nn.Module], device_type: str) -> None:
    """The root has it already, but `generate` may bypass the root's `forward`."""
    wrap_forward(blocks, lambda forward, _: torch.autocast(device_type, torch.bfloat16)(forward))


def _not_autocast(block: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in block.modules()
        if (isinstance(module, nn.Embedding) or "Norm" in type(module).__name__)
        and any(True for _ in module.parameters(recurse=False))
    ]


def _check_one_dtype(module: nn.Module) -> None:
    own = [weight for weight in module.parameters() if type(weight) is nn.Parameter and weight.ndim]
    dtypes = {str(weight.dtype) for weight in own if weight.requires_grad}
    if len(dtypes) > 1:
        raise UserError(
            f"{type(module).__name__} has trainable weights in {' and '.join(sorted(dtypes))}, and FSDP needs "
            "one dtype in a unit.\nCast them to one, or pass sharding=ShardingConfig(precision='mixed')."
        )


def materialise(model: Any, device: torch.device, *, on_host: bool) -> None:
    """Give memory to this rank's shards. Their values are still to be loaded; buffers keep theirs."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    scalars = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if not weight.ndim}
    model.to_empty(device="cpu" if on_host else device)
    tied = {old: model.get_parameter(name) for name, old in scalars.items()}  # `to_empty` makes one for each name
    set_tensors(model, {name: tied[old] for name, old in scalars.items()})
    set_tensors(model, {name: buffer.to(device) for name, buffer in buffers.items()})
    # FSDP takes the first unit that runs for the root, and `generate` may start with an inner one.
    model._get_fsdp_state()._lazy_init()
