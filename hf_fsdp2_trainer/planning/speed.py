"""Step time on paper, from a trace's counts and a GPU's data sheet."""

from dataclasses import dataclass

from ..recipe.hardware_config import Hardware
from ..runtime.gpus import Gpu
from .timeline import ALL_TO_ALL, Span, Transfer, Work

HOP_SECONDS = 5e-6
"""For one rank to pass a piece on to the next, in a ring."""
HOST_MEMORY_RATE = 200e9
"""Bytes a second that the cores of a node stream, for all its ranks together."""
PAGEABLE_RATE = 4e9
"""Bytes a second for one rank's copy into host memory that is new and not pinned, so that every page faults."""
LAUNCH_SECONDS = 10e-6
"""For the host to launch one kernel. It runs ahead of the GPU, so this counts only where kernels are shorter."""
KERNEL_SECONDS = 2e-6
"""What each kernel costs the GPU, beside its work."""
COMPILED_SHARE = 1 / 3
"""What fusing leaves of a block's elementwise kernels, and of their reads and writes."""


@dataclass(frozen=True)
class Batch:
    """One optimizer step."""

    tokens: int
    """Over all ranks."""
    passes: int
    """Micro-batches on each rank."""
    fill: float
    """The tokens of one of them, over the tokens that were traced."""

    def runs(self, span: Span) -> float:
        """How often a step goes through a span."""
        return span.repeats * {"load": 0, "first": self.passes - 1, "last": 1, "update": 1}[span.phase]


@dataclass(frozen=True)
class Speed:
    step_seconds: float
    tokens_per_second: float
    waiting_share: float
    """Of the step, spent waiting for other GPUs or the host."""


def estimate(spans: list[Span], batch: Batch, hardware: Hardware, gpu: Gpu, *, compiled: bool) -> Speed:
    """Within a block, FSDP's transfers and the host's launches run beside the arithmetic. The slowest sets the pace.

    Exchanges of activations do not: the block waits for each.
    """
    total = busy = 0.0
    for span in spans:
        work, left = span.work, COMPILED_SHARE if compiled and span.in_block else 1
        launches = work.launches + work.elementwise_launches * left
        computing = _computing(work, gpu, batch.fill, left) + launches * KERNEL_SECONDS
        seconds = {each: sent / _rate(each, hardware, gpu) for each, sent in work.sent.items()}
        exchanging = batch.fill * sum(taken for each, taken in seconds.items() if each.blocking)
        exchanging += work.awaited_hops * HOP_SECONDS
        sending = work.hops * HOP_SECONDS + sum(taken for each, taken in seconds.items() if not each.blocking)
        copying = work.link_bytes / (gpu.host_rate * gpu.transfer_share)
        # While the host steps the optimizer, it launches no kernel.
        on_host = work.host_bytes * hardware.ranks_per_node / HOST_MEMORY_RATE
        total += batch.runs(span) * (max(computing + exchanging, sending, copying, launches * LAUNCH_SECONDS) + on_host)
        busy += batch.runs(span) * computing
        # Every micro-batch but the first adds its gradients to the others'. A sum reads two and writes one.
        sums = span.repeats * (batch.passes - 1)
        if work.summed_on_host:
            # FSDP then waits for the reduce-scatter and for the copy, with nothing queued on the GPU.
            reducing = sum(taken for each, taken in seconds.items() if each.name != "all_gather" and not each.blocking)
            adding = 3 * work.summed_bytes * hardware.ranks_per_node / HOST_MEMORY_RATE
            total += sums * (reducing + work.summed_bytes / PAGEABLE_RATE + adding)
        else:
            adding = sums * 3 * work.summed_bytes / (gpu.memory_rate * gpu.transfer_share)
            total, busy = total + adding, busy + adding
    return Speed(total, batch.tokens / total, 1 - busy / total)


def _computing(work: Work, gpu: Gpu, fill: float, elementwise_share: float) -> float:
    """Seconds that the GPU's kernels take."""
    memory_rate = gpu.memory_rate * gpu.transfer_share
    products = (
        work.matmul_flops / gpu.flops + work.fp8_flops / (gpu.fp8_flops or gpu.flops) + work.fp32_flops / gpu.fp32_flops
    )
    return work.weight_bytes / memory_rate + fill * (
        products / gpu.matmul_share
        + work.attention_flops / (gpu.flops * gpu.attention_share)
        + (work.memory_bytes * elementwise_share + work.unfused_bytes) / memory_rate
    )


def _rate(transfer: Transfer, hardware: Hardware, gpu: Gpu) -> float:
    """Bytes a second from one rank. A group's members on one node share the work of leaving it."""
    rate = gpu.link_rate
    if (transfer.ranks - 1) * transfer.stride >= hardware.gpus_per_node:
        neighbours = max(1, hardware.gpus_per_node // transfer.stride)
        # An all-to-all has no ring: each rank sends its own rows to the other nodes.
        gain = (transfer.ranks - 1) / (transfer.ranks - neighbours) if transfer.name == ALL_TO_ALL else neighbours
        rate = min(rate, gain * (hardware.network or gpu.network) * 1e9 / 8)
    return rate * gpu.transfer_share
