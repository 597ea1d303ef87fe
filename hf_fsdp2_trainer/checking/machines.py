"""What each rank has been given: packages, a device, file handles and shared memory."""

import os
import platform
import resource
from collections import Counter
from importlib.metadata import distributions

import torch

from ..recipe.sharding_config import ShardingConfig
from ..runtime import devices, host_memory, ranks
from ..runtime.console import size
from ..runtime.launch import usable_cores
from .findings import Cluster, Finding, counted

_PACKAGES = ("hf-fsdp2-trainer", "torch", "transformers", "accelerate", "peft", "tokenizers", "datasets", "torchao")
_MOST_TAKEN = 0.1
"""Of a GPU's memory, before anything is allocated. A context takes less."""
_SHARED_BYTES = 2**29
"""For each rank of a node. The batches in flight of a rank that trains on images take about that."""


def _versions(cluster: Cluster) -> dict[str, str | None]:
    found: dict[str, str | None] = {"Python": platform.python_version()}
    found |= {name: next((each.version for each in distributions(name=name)), None) for name in _PACKAGES}
    if cluster.device.type == "cuda":
        found |= {"CUDA": torch.version.cuda, "NCCL": ".".join(map(str, torch.cuda.nccl.version()))}
    return found


def versions(cluster: Cluster) -> Finding:
    first, *others = ranks.gather(_versions(cluster))
    for name in first:
        if differing := [rank for rank, theirs in enumerate(others, 1) if theirs.get(name) != first[name]]:
            shown = [theirs.get(name) or "not installed" for theirs in (first, *others)]
            return Finding(
                "failed",
                f"{name} is {shown[0]} on rank 0, and differs on {cluster.named(differing, shown)}. "
                "Install the same packages on every node.",
            )
    listed = ", ".join(f"{name} {version}" for name, version in first.items() if version)
    return Finding("passed", f"{listed}; {platform.platform()}")


def _own_device(cluster: Cluster) -> tuple[str, str | None, float]:
    """Its name, its identity, and the share of its memory that is in use."""
    if not cluster.has_gpus:
        return "CPU", None, 0
    free, total = devices.free_memory(cluster.device)
    uuid = torch.get_device_module(cluster.device).get_device_properties(cluster.device).uuid
    return f"{devices.device_name(cluster.device)} with {size(total)}", str(uuid), 1 - free / total


def devices_of(cluster: Cluster, sharding: ShardingConfig, *, wants_cpu: bool) -> Finding:
    names, identities, taken = zip(*ranks.gather(_own_device(cluster)), strict=True)
    everyone, usual = range(len(names)), Counter(names).most_common(1)[0][0]
    users = Counter(zip(cluster.hosts, identities, strict=True))
    # The slices of one card have its identity.
    sharing = [rank for rank in everyone if identities[rank] and users[cluster.hosts[rank], identities[rank]] > 1]
    if sharing and "MIG" not in usual:
        return Finding("failed", f"{cluster.named(sharing)} share a GPU. Start one rank for each GPU.")
    if odd := [rank for rank in everyone if names[rank] != usual]:
        return Finding("warning", f"most ranks have {usual}, but not {cluster.named(odd, names)}.")
    if busy := [rank for rank in everyone if taken[rank] > _MOST_TAKEN]:
        shares = [f"{share:.0%}" for share in taken]
        return Finding("warning", f"GPU memory is already in use on {cluster.named(busy, shares)}. See nvidia-smi.")
    threads = min(ranks.gather(min(torch.get_num_threads(), usable_cores())))
    found = f"{counted(len(names), 'rank')} on {counted(len(cluster.nodes), 'node')}, each with "
    found += f"one {usual} and " * cluster.has_gpus + counted(threads, "CPU thread")
    if not cluster.has_gpus and not wants_cpu:
        return Finding("warning", f"{found}. No GPU is visible, so training would run on the CPU.")
    if sharding.cpu_offload and cluster.has_gpus and threads == 1:
        return Finding("warning", f"{found}. sharding.cpu_offload updates the weights there: raise OMP_NUM_THREADS.")
    return Finding("passed", found)


def open_files(cluster: Cluster) -> Finding:
    """After `devices.start`, which has raised the limit as far as it may."""
    limits = ranks.gather(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    needed = files_needed(len(limits))
    if short := [rank for rank, limit in enumerate(limits) if 0 <= limit < needed]:
        return Finding(
            "failed",
            f"this many ranks need {needed:,} open files each, and the limit is lower on "
            f"{cluster.named(short, limits)}. Raise it with `ulimit -n`, or Docker's `--ulimit nofile`.",
        )
    lowest = min((limit for limit in limits if limit >= 0), default=None)
    return Finding("passed", f"the limit is {f'{lowest:,}' if lowest else 'off'}, and {needed:,} are needed")


def files_needed(world_size: int) -> int:
    """On rank 0. It serves the store, to which a rank has two sockets, and is the hub of up to three gloo groups."""
    return 512 + 5 * world_size


def shared_memory(cluster: Cluster) -> Finding:
    folder = host_memory.SHARED_MEMORY
    if not any(ranks.gather(platform.system() == "Linux")):
        return Finding("skipped", f"only Linux has {folder}")
    free = ranks.gather(host_memory.free_shared_bytes() if os.access(folder, os.W_OK) else 0)
    remedy = "Raise it, in Docker with `--shm-size=16g` or `--ipc=host`."
    if full := [node[0] for node in cluster.nodes if not free[node[0]]]:
        return Finding("failed", f"{folder} is full, or can't be written, on {cluster.named(full)}. {remedy}")
    if small := [node[0] for node in cluster.nodes if free[node[0]] < _SHARED_BYTES * len(node)]:
        return Finding(
            "warning",
            f"{folder} has little room on {cluster.named(small, list(map(size, free)))}. NCCL may fail, and large "
            f"batches take a slower way from the loader's workers. {remedy}",
        )
    return Finding("passed", f"{folder} has {size(min(free))} free")
