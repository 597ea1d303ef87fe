"""The device mesh."""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..errors import UserError


def check_replicas(replicas: int, world_size: int) -> None:
    if world_size % replicas:
        raise UserError(
            f"sharding.replicas={replicas} does not divide the number of ranks, {world_size}.\n"
            "Each replica is sharded over as many ranks as the others. Choose a divisor, such as 1."
        )


def make_mesh(device: torch.device, replicas: int) -> DeviceMesh:
    """One `shard` axis, or `(replicate, shard)`, in which neighbouring ranks shard a replica."""
    check_replicas(replicas, dist.get_world_size())
    return _mesh(dist.group.WORLD, device.type, replicas)


@functools.lru_cache(maxsize=4)  # each new mesh would keep communicators, and their buffers, for good
def _mesh(world: Any, kind: str, replicas: int) -> DeviceMesh:
    size = dist.get_world_size()
    if replicas == 1:
        return init_device_mesh(kind, (size,), mesh_dim_names=("shard",))
    return init_device_mesh(kind, (replicas, size // replicas), mesh_dim_names=("replicate", "shard"))


def set_timeout(mesh: DeviceMesh, seconds: float) -> None:
    """The groups of a two-axis mesh don't inherit the job's timeout."""
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # its name in 2.11
    for group in mesh.get_all_groups() if mesh.ndim > 1 else ():
        setter(timedelta(seconds=seconds), group)
