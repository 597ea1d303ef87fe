"""Step time on paper, from a trace's counts and a GPU's data sheet."""

from dataclasses import dataclass

from ..recipe.hardware_config import Hardware
from ..runtime.gpus import Gpu
from .timeline import ALL_TO_ALL, Span, Transfer

HOP_SECONDS = 5e-6
"""For one rank to pass a piece on to the next, in a ring."""
HOST_MEMORY_RATE = 200e9
"""Bytes a second that the cores of a node stream, for all its ranks together."""
COMPILED_SHARE = 1 / 3
"""What fusing leaves of a block's elementwise reads and writes."""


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
    """Within a block, transfers run beside the arithmetic, and the slowest of them sets the pace.

    Attention's exchanges do not: the block waits for each.
    """
    total = busy = 0.0
    for span in spans:
        work = span.work
        memory_rate = gpu.memory_rate * gpu.transfer_share
        computing = work.weight_bytes / memory_rate + batch.fill * (
            work.matmul_flops / (gpu.flops * gpu.matmul_share)
            + work.fp32_flops / (gpu.fp32_flops * gpu.matmul_share)
            + work.attention_flops / (gpu.flops * gpu.attention_share)
            + work.memory_bytes * (COMPILED_SHARE if compiled and span.in_block else 1) / memory_rate
        )
        seconds = {each: sent / _rate(each, hardware, gpu) for each, sent in work.sent.items()}
        exchanging = batch.fill * sum(taken for each, taken in seconds.items() if each.name == ALL_TO_ALL)
        sending = work.hops * HOP_SECONDS + sum(taken for each, taken in seconds.items() if each.name != ALL_TO_ALL)
        copying = work.link_bytes / (gpu.host_rate * gpu.transfer_share)
        # While the host adds gradients or steps the optimizer, it launches no kernel.
        on_host = work.host_bytes * hardware.ranks_per_node / HOST_MEMORY_RATE
        total += batch.runs(span) * (max(computing + exchanging, sending, copying) + on_host)
        busy += batch.runs(span) * computing
    return Speed(total, batch.tokens / total, 1 - busy / total)


def _rate(transfer: Transfer, hardware: Hardware, gpu: Gpu) -> float:
    """Bytes a second from one rank. A group's members on one node share the work of leaving it."""
    rate = gpu.link_rate
    if (transfer.ranks - 1) * transfer.stride >= hardware.gpus_per_node:
        neighbours = max(1, hardware.gpus_per_node // transfer.stride)
        # An all-to-all has no ring: each rank sends its own rows to the other nodes.
        gain = (transfer.ranks - 1) / (transfer.ranks - neighbours) if transfer.name == ALL_TO_ALL else neighbours
        rate = min(rate, gain * (hardware.network or gpu.network) * 1e9 / 8)
    return rate * gpu.transfer_share
