"""How the ranks are arranged: who shares weights, and who gets which examples."""

import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..runtime.errors import UserError
from .context import ContextGroup


@dataclass(frozen=True)
class Layout:
    """The only reader of the mesh's axes. Neighbouring ranks shard one replica."""

    device: torch.device
    replicas: int
    shards: int
    rank: int
    mesh: DeviceMesh
    """What FSDP shards over: one `shard` axis, or `(replicate, shard)`."""
    context: ContextGroup
    """Who shares this rank's micro-batches. It has no bearing on the weights."""

    @classmethod
    def of(cls, device: torch.device, replicas: int = 1, context_parallel: int = 1) -> Self:
        """For the process group that this rank has joined. Collective."""
        world_size = dist.get_world_size()
        if world_size % replicas:
            raise UserError(
                f"sharding.replicas={replicas} does not divide the number of ranks, {world_size}.\n"
                "Each replica is sharded over as many ranks as the others. Choose a divisor, such as 1."
            )
        shards = world_size // replicas
        mesh = _mesh(dist.group.WORLD, device.type, replicas, shards)
        return cls(device, replicas, shards, dist.get_rank(), mesh, ContextGroup.of(context_parallel))

    @property
    def world_size(self) -> int:
        return self.replicas * self.shards

    @property
    def data_size(self) -> int:
        """Among how many a step's examples are dealt: ranks, or context groups."""
        return self.token_size // self.context.size

    @property
    def data_rank(self) -> int:
        """Which of them this rank is, or is in. It decides the rank's examples."""
        return self.token_rank // self.context.size

    @property
    def token_size(self) -> int:
        """How many ranks have tokens of their own in a forward pass."""
        return self.world_size

    @property
    def token_rank(self) -> int:
        """Which of them this rank is. It decides the rank's dropout, and the prompts that it answers."""
        return self.rank

    def __str__(self) -> str:
        context = f", context groups of {self.context.size}" * (self.context.size > 1)
        return f"replicate {self.replicas} x " * (self.replicas > 1) + f"shard {self.shards}{context}"

    def set_timeout(self, seconds: float) -> None:
        """The groups of a two-axis mesh, and context groups, don't inherit the job's timeout."""
        setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # its name in 2.11
        groups = self.mesh.get_all_groups() if self.mesh.ndim > 1 else []
        for group in filter(None, [*groups, self.context.group]):
            setter(timedelta(seconds=seconds), group)


@functools.lru_cache(maxsize=4)  # each new mesh would keep communicators, and their buffers, for good
def _mesh(world: Any, kind: str, replicas: int, shards: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(kind, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(kind, (replicas, shards), mesh_dim_names=("replicate", "shard"))
