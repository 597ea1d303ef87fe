"""The device, the process group, the allocator and memory readings. Only this module tells devices apart."""

import contextlib
import ctypes
import gc
import os
import resource
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from . import heartbeat, ranks
from .console import warn
from .errors import UserError
from .failures import naming_lost_peers
from .launch import usable_cores

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "xpu": "cpu:gloo,xpu:xccl"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MANY_RANKS = 64
"""From so many on, gloo connects two ranks when they first talk, and not all pairs at the start. Fewer ranks keep
all their sockets, which tell at once when another rank dies."""


def device_type() -> str:
    """`cuda`, `xpu` or `cpu`: where this process trains unless it is told otherwise."""
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes"):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    return "xpu" if torch.xpu.is_available() else "cpu"


def gpu_count() -> int:
    return 0 if device_type() == "cpu" else torch.get_device_module(device_type()).device_count()


def start(kind: str | None = None, timeout: float = 1800) -> torch.device:
    """Join the launcher's process group, or make one of this process alone. Returns this rank's device."""
    kind = kind or device_type()
    if kind not in _BACKENDS:
        raise UserError(f"FSDP2 does not run on {kind}. Use CUDA or XPU, or set use_cpu=True.")
    ranks.check_timeout(timeout)
    ranks.arrival_timeout()  # a wrong one is refused now, and not at the first save
    _tune_allocator(kind)
    if kind == "cuda":
        # SDPA prefers cuDNN on H100 and B200, which builds a plan for each new length: in generation, for each token.
        torch.backends.cuda.enable_cudnn_sdp(False)
    _allow_sockets(int(os.environ.get("WORLD_SIZE", 1)))
    device = torch.device("cpu") if kind == "cpu" else _claim_gpu(kind)
    if not dist.is_initialized():
        with naming_lost_peers():
            _join(_BACKENDS[kind], timedelta(seconds=timeout))
    if not ranks.is_alone():
        heartbeat.start(timeout)
    return device


def _join(backend: str, timeout: timedelta) -> None:
    if "WORLD_SIZE" not in os.environ:
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
        return
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        # torchrun's store outlives a restart, with the addresses of the dead ranks in it.
        if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:  # each node counts restarts for itself
            store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
            store = dist.PrefixStore(f"attempt-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
            dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
            return
        warn("a restart will fail. Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and --rdzv-backend c10d.")
    dist.init_process_group(backend, timeout=timeout)


def _allow_sockets(world_size: int) -> None:
    """Rank 0 has sockets to every rank, so the usual limit of 1,024 open files ends near 256 ranks."""
    if world_size >= _MANY_RANKS:
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + 8 * world_size
    if 0 <= soft < wanted:  # below 0 is no limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _claim_gpu(kind: str) -> torch.device:
    module = torch.get_device_module(kind)
    if "LOCAL_RANK" not in os.environ or module.device_count() == 1:
        return torch.device(kind, module.current_device())
    index = int(os.environ["LOCAL_RANK"])
    if index >= module.device_count():
        raise UserError(
            f"More ranks were started on this machine than it has GPUs ({module.device_count()}). "
            "Start one rank for each GPU."
        )
    module.set_device(index)
    return torch.device(kind, index)


def _tune_allocator(kind: str) -> None:
    # Micro-batches differ in length, and fixed segments fragment under that.
    if kind == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    # glibc hands a pass's activations back to the system, and the next pass faults every page in again.
    if kind == "cpu" and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def loader_workers() -> int:
    """How many processes a rank can spare for decoding images."""
    # The launcher may have bound this rank to its own share of the cores already.
    share = min(usable_cores(), (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return max(1, min(4, share - 1))


def has_bf16(device: torch.device) -> bool:
    """Whether this is a GPU that computes in bf16 natively."""
    if device.type == "cpu":
        return False
    return torch.get_device_module(device.type).is_bf16_supported(including_emulation=False)


def has_flash_attention(device: torch.device) -> bool:
    """Whether torch's variable-length flash attention runs here."""
    return (
        device.type == "cuda"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def why_no_float8(device: torch.device) -> str | None:
    """Why this GPU can't multiply in float8. None for one that can, and for a CPU, which emulates it."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"it is written for NVIDIA GPUs, and this is {device_name(device)}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        return (
            f"{device_name(device)} has compute capability {capability[0]}.{capability[1]}, and float8 needs 8.9 "
            "or later (L40S, RTX 4090, H100 and newer)"
        )
    return None


def device_name(device: torch.device) -> str:
    return "CPU" if device.type == "cpu" else torch.get_device_module(device.type).get_device_name(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def peak_memory(device: torch.device) -> tuple[int, int | None]:
    """The most bytes allocated so far and, on a GPU, the most reserved. On CPU, the resident peak."""
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, None
    module = torch.get_device_module(device.type)
    return module.max_memory_allocated(device), module.max_memory_reserved(device)


def free_memory(device: torch.device) -> tuple[int, int]:
    """A GPU's free and total bytes, as its driver counts them."""
    return torch.get_device_module(device.type).mem_get_info(device)


def release_memory() -> None:
    """Hand what the allocators hold but don't use back to the system."""
    gc.collect()
    if device_type() != "cpu":
        torch.get_device_module(device_type()).empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
