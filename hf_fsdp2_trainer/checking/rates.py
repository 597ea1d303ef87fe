"""How fast each rank multiplies and talks, and whether the results are right."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from ..runtime import devices, ranks
from ..runtime.gpus import peak_flops
from .findings import Cluster, Finding

_SECONDS = 0.3
_ATTEMPTS = 5
"""A rank is slow only if it is in each of them."""
_SLOW_GPU, _SLOW_LINK = 0.8, 0.5
"""Shares of the median rank's rate."""
_SLOW_CPU, _SLOW_CPU_LINK = 0.35, 0.1
"""Lower, since cores are shared with whatever else runs."""
_LEAST_OF_PEAK = 0.4
_LEAST_BETWEEN_NODES = 5e9
"""Bytes a second. RDMA gives more, and TCP sockets less."""


def _seconds(work: Callable[[], object], device: torch.device, times: int) -> float:
    """For one call."""
    devices.synchronize(device)
    start = time.perf_counter()
    for _ in range(times):
        work()
    devices.synchronize(device)
    return (time.perf_counter() - start) / times


def _best_rates(measure: Callable[[], float], share: float) -> tuple[list[float], list[int]]:
    """Each rank's rate, and the ranks that stay under this share of the median. A rank with no rate gives 0."""
    best = 0.0
    for _ in range(_ATTEMPTS):
        best = max(best, measure())
        rates = ranks.gather(best)
        least = share * _median(rates)
        if not (slow := [rank for rank, rate in enumerate(rates) if 0 < rate < least]):
            break
    return rates, slow


def _median(rates: Sequence[float]) -> float:
    return statistics.median_high(rate for rate in rates if rate)


def matrix_rate(cluster: Cluster) -> Finding:
    device = cluster.device
    side, dtype = 8192 if cluster.has_gpus else 512, torch.bfloat16 if devices.has_bf16(device) else torch.float32
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    # The product of all three, in both orders, shows a fault in any part of the device.
    vector = torch.randn(side, device=device)
    expected = left.float() @ (right.float() @ vector)
    error = float((torch.mm(left, right).float() @ vector - expected).norm() / expected.norm())
    if wrong := [rank for rank, theirs in enumerate(ranks.gather(error)) if not theirs < 0.01]:
        return Finding("failed", f"a matrix product is wrong on {cluster.named(wrong)}. Have that device replaced.")

    def measure() -> float:
        times = math.ceil(_SECONDS / _seconds(lambda: torch.mm(left, right), device, 2))
        ranks.barrier()
        return 2 * side**3 / _seconds(lambda: torch.mm(left, right), device, times)

    rates, slow = _best_rates(measure, _SLOW_GPU if cluster.has_gpus else _SLOW_CPU)
    unit, name = (1e12, "TFLOP/s") if cluster.has_gpus else (1e9, "GFLOP/s")
    shown, median = [f"{rate / unit:,.1f} {name}" for rate in rates], _median(rates)
    found = f"the median is {median / unit:,.1f} {name} in {str(dtype).removeprefix('torch.')}"
    if slow:
        remedy = "Every step waits for the slowest rank. Look for another process on it, or a heat or power limit."
        return Finding("failed", f"too slow: {cluster.named(slow, shown)}, where {found}. {remedy}")
    peak = ranks.on_main(lambda: peak_flops(devices.device_name(device)))
    if peak and dtype == torch.bfloat16 and median < _LEAST_OF_PEAK * peak:
        return Finding("warning", f"{found}, only {median / peak:.0%} of the data sheet's. Look for a power limit.")
    return Finding("passed", f"{found}; the slowest is {cluster.named([rates.index(min(rates))], shown)}")


def _elements(cluster: Cluster) -> int:
    return 2**26 if cluster.has_gpus else 2**20


def collectives(cluster: Cluster) -> Finding:
    """FSDP's two, over all ranks. The rate is NCCL's bus bandwidth: what one rank sends in a second."""
    device, count, rank = cluster.device, ranks.world_size(), ranks.rank()
    if count == 1:
        return Finding("skipped", "there is one rank")
    own = torch.full((_elements(cluster) // count,), float(rank), device=device)
    whole, summed = own.new_empty(count * len(own)), torch.empty_like(own)
    # FSDP calls these under whichever name the installed torch has.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    rates = []
    for work in (lambda: all_gather(whole, own), lambda: reduce_scatter(summed, whole)):
        _seconds(work, device, 2)  # connects the ranks
        rates.append((count - 1) * own.nbytes / ranks.largest([_seconds(work, device, 8)])[0])
    gathered = whole.view(count, -1) == torch.arange(count, device=device)[:, None]
    right = ranks.gather(bool(gathered.all()) and torch.allclose(summed, own * count))
    if not all(right):
        wrong = [rank for rank in range(count) if not right[rank]]
        return Finding("failed", f"a collective gave wrong values on {cluster.named(wrong)}. Look at their links.")
    found = f"all-gather {rates[0] / 1e9:,.2f} GB/s, reduce-scatter {rates[1] / 1e9:,.2f} GB/s"
    if cluster.has_gpus and len(cluster.nodes) > 1 and min(rates) < _LEAST_BETWEEN_NODES:
        return Finding("warning", f"{found}. NCCL may be using TCP in place of RDMA: NCCL_DEBUG=INFO says which.")
    return Finding("passed", found)


def links(cluster: Cluster) -> Finding:
    """A collective is as slow on every rank as on the slowest. So each also talks to two neighbours, one at a time."""
    nodes, rank = cluster.nodes, ranks.rank()
    own = next(node for node in nodes if rank in node)
    place = own.index(rank)
    rings = {"inside a node": own} if max(map(len, nodes)) > 1 else {}
    rings |= {"between nodes": [node[place] for node in nodes if place < len(node)]} if len(nodes) > 1 else {}
    if not rings:
        return Finding("skipped", "there is one rank")
    found = []
    for where, ring in rings.items():
        share = _SLOW_LINK if cluster.has_gpus else _SLOW_CPU_LINK
        rates, slow = _best_rates(lambda ring=ring: _link_rate(cluster, ring), share)  # type: ignore[misc]
        found.append(f"{_median(rates) / 1e9:,.2f} GB/s {where}")
        if slow:
            named = cluster.named(slow, [f"{rate / 1e9:,.2f} GB/s" for rate in rates])
            return Finding("failed", f"too slow: {named}, where the median is {found[-1]}. Look at their links.")
    return Finding("passed", f"the median is {', and '.join(found)}")


def _link_rate(cluster: Cluster, ring: list[int]) -> float:
    """With the faster neighbour, so that a sound rank is not blamed for a slow one beside it."""
    sent, received = torch.zeros(2, _elements(cluster) // 2, device=cluster.device)
    pairs = list(zip(ring, ring[1:] + ring[:1], strict=True))[: len(ring) if len(ring) > 2 else len(ring) - 1]
    best = 0.0
    # Every rank takes its pairs in one order, so none waits in a circle.
    for pair in pairs[::2] + pairs[1::2]:
        if ranks.rank() in pair:
            other = sum(pair) - ranks.rank()
            both = [dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, received, other)]

            def exchange(both: list[dist.P2POp] = both) -> None:
                for request in dist.batch_isend_irecv(both):
                    request.wait()

            _seconds(exchange, cluster.device, 1)
            best = max(best, sent.nbytes / _seconds(exchange, cluster.device, 4))
    return best
