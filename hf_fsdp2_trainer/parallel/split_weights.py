"""Weights that are split among the ranks of an `Axis`, each of which computes with its own part.

Such a weight is a DTensor, which tells FSDP and `Region` where the part lies. The arithmetic is on plain tensors.
DTensor would work out each operation's placements anew for every length of a row, and a packed row has any length.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from .blocks import Forward


class Split(ParallelStyle):
    """For `parallelize_module`: cut a module's own parameters, by name, along these dimensions."""

    def __init__(self, dims: Mapping[str, int]) -> None:
        self.dims = dims

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, weight in list(module.named_parameters(recurse=False)):
            if name in self.dims:
                part = distribute_tensor(weight.detach(), device_mesh, [Shard(self.dims[name])], src_data_rank=None)
                module.register_parameter(name, nn.Parameter(part, weight.requires_grad))
        return module


class _StandIn:
    """A module with other values for some attributes. The module itself is left as it is."""

    def __init__(self, module: nn.Module, values: dict[str, Tensor]) -> None:
        self.stands_for, self.values_instead = module, values

    def __getattr__(self, name: str) -> Any:
        return self.values_instead[name] if name in self.values_instead else getattr(self.stands_for, name)


def on_parts(forward: Forward, split: tuple[str, ...], summed: tuple[str, ...] = (), ranks: int = 1) -> Forward:
    """For `wrap_forward`. The forward pass sees this rank's part of the parameters that are `split`.

    Where the outputs of so many `ranks` will be added up, it sees an equal share of each one that is `summed`.
    """

    @functools.wraps(forward)
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = {name: getattr(self, name).to_local() for name in split if getattr(self, name) is not None}
        values |= {name: getattr(self, name) / ranks for name in summed if getattr(self, name) is not None}
        return forward(_StandIn(self, values), *args, **kwargs)

    return run
