"""How the ranks are arranged: who shares weights, and who gets which examples."""

import functools
import math
import os
import socket
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..recipe.sharding_config import ShardingConfig
from ..runtime import ranks
from ..runtime.errors import UserError
from .context import ContextGroup, choices, divisors


@dataclass(frozen=True)
class Axis:
    """Neighbouring ranks of one replica, among which some weights are split. Each computes with its own part."""

    mesh: DeviceMesh
    """This rank's group."""
    fsdp_mesh: DeviceMesh
    """What FSDP shards this rank's part over: one rank of each group."""


@dataclass(frozen=True)
class Layout:
    """The only reader of the mesh's axes. Neighbouring ranks shard one replica."""

    device: torch.device
    replicas: int
    shards: int
    rank: int
    mesh: DeviceMesh
    """What FSDP shards a weight over that no axis splits: one `shard` axis, or `(replicate, shard)`."""
    axes: dict[str, Axis]
    """By name, those of more than one rank."""
    context: ContextGroup
    """Who shares this rank's micro-batches, each with a piece of the tokens. Whole tensor groups."""
    tensor: ContextGroup
    """Those of them that join their pieces for attention and the MLP."""
    ulysses: ContextGroup
    """Those of them that have the same heads, and exchange their tokens around attention."""
    expert: ContextGroup
    """Among whom each layer's experts are divided. They need not share a micro-batch."""

    @classmethod
    def of(cls, device: torch.device, sharding: ShardingConfig | None = None, node_size: int = 0) -> Self:
        """For the process group that this rank has joined. With no `node_size`, the launcher says it. Collective."""
        sharding = sharding or ShardingConfig()
        world_size, replicas, tensor = dist.get_world_size(), sharding.replicas, sharding.tensor_parallel
        if world_size % replicas:
            raise UserError(
                f"sharding.replicas={replicas} does not divide the number of ranks, {world_size}.\n"
                "Each replica is sharded over as many ranks as the others. Choose a divisor, such as 1."
            )
        shards, sizes = world_size // replicas, {"tensor": tensor, "expert": sharding.expert_parallel}
        sizes = {name: size for name, size in sizes.items() if size > 1}
        for name, size in sizes.items():
            _check_axis(name, size, shards, replicas)
        if tensor > 1:
            _check_inside_nodes(tensor, shards, node_size)
        _check_context(sharding.context_parallel, tensor, world_size)
        where = dist.group.WORLD, device.type, replicas, shards
        mesh, axes = _mesh(*where), {name: _axis(*where, name, size) for name, size in sizes.items()}
        groups = ContextGroup.of(sharding.group_size), ContextGroup.of(tensor)
        ulysses = ContextGroup.of(sharding.context_parallel, stride=tensor)
        expert = ContextGroup.of(sharding.expert_parallel)
        return cls(device, replicas, shards, dist.get_rank(), mesh, axes, *groups, ulysses, expert)

    @property
    def world_size(self) -> int:
        return self.replicas * self.shards

    @property
    def data_size(self) -> int:
        """Among how many a step's examples are dealt: ranks, or groups that share a micro-batch."""
        return self.world_size // self.context.size

    @property
    def data_rank(self) -> int:
        """Which of them this rank is, or is in. It decides the rank's examples."""
        return self.rank // self.context.size

    @property
    def prompt_size(self) -> int:
        """Among how many the prompts are dealt. A tensor group answers together."""
        return self.world_size // self.tensor.size

    @property
    def prompt_rank(self) -> int:
        """Which of them this rank is, or is in."""
        return self.rank // self.tensor.size

    def __str__(self) -> str:
        sizes = {name: axis.mesh.size() for name, axis in self.axes.items()} | {"context": self.ulysses.size}
        groups = "".join(f", {name} groups of {size}" for name, size in sizes.items() if size > 1)
        return f"replicate {self.replicas} x " * (self.replicas > 1) + f"shard {self.shards}{groups}"

    def set_timeout(self, seconds: float) -> None:
        """Groups other than the default one don't inherit the job's timeout."""
        setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # its name in 2.11
        meshes = [self.mesh] * (self.mesh.ndim > 1)
        meshes += [mesh for axis in self.axes.values() for mesh in (axis.mesh, axis.fsdp_mesh)]
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        for group in filter(
            None, [*groups, self.context.group, self.tensor.group, self.ulysses.group, self.expert.group]
        ):
            setter(timedelta(seconds=seconds), group)


def _check_axis(name: str, size: int, shards: int, replicas: int) -> None:
    if torch.__version__ < "2.14":
        raise UserError(
            f"sharding.{name}_parallel needs torch 2.14 or newer, and this is {torch.__version__}.\n"
            "Upgrade torch, or set it to 1."
        )
    if shards % size:
        among = "the number of ranks" + " in a replica" * (replicas > 1)
        raise UserError(
            f"sharding.{name}_parallel={size} does not divide {among}, {shards}.\nEach group has that many ranks. "
            f"Set it to {choices(divisors(shards))}, or use a multiple of {size * replicas} ranks."
        )


def _check_inside_nodes(size: int, shards: int, node_size: int) -> None:
    nodes = [node_size] if node_size else _node_sizes()
    if any(node % size for node in nodes):
        raise UserError(
            f"sharding.tensor_parallel={size} does not divide the number of ranks on a node, {choices(nodes)}.\n"
            "Every layer waits for its group, so a group must stay inside a node. "
            f"Set it to {choices(divisors(math.gcd(shards, *nodes)))}."
        )


def _node_sizes() -> list[int]:
    """As the launcher says. Where it does not, as `srun` does not, a node is a host's name."""
    told = ranks.gather((int(os.environ.get("LOCAL_WORLD_SIZE", 0)), socket.gethostname()))
    hosts = Counter(host for _, host in told)
    return sorted({size or hosts[host] for size, host in told})


def _check_context(size: int, tensor: int, world_size: int) -> None:
    if (count := world_size // tensor) % size:
        among = "tensor groups" if tensor > 1 else "ranks"
        raise UserError(
            f"sharding.context_parallel={size} does not divide the number of {among}, {count}.\n"
            f"Each group has that many {among}. Set it to {choices(divisors(count))}, "
            f"or use a multiple of {size * tensor} ranks."
        )


@functools.lru_cache(maxsize=4)  # each new mesh would keep communicators, and their buffers, for good
def _mesh(world: Any, kind: str, replicas: int, shards: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(kind, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(kind, (replicas, shards), mesh_dim_names=("replicate", "shard"))


@functools.lru_cache(maxsize=8)
def _axis(world: Any, kind: str, replicas: int, shards: int, name: str, size: int) -> Axis:
    # DTensor takes meshes with the same ranks and names for one, so the other axes are named after this one.
    outer = ({f"{name}_replicate": replicas} if replicas > 1 else {}) | {f"{name}_shard": shards // size}
    whole = init_device_mesh(kind, (*outer.values(), size), mesh_dim_names=(*outer, name))
    return Axis(whole[name], whole[tuple(outer)])
