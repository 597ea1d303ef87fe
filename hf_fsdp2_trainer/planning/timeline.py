"""What a trace recorded, and how a trace of a few blocks stands for all of them."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

WEIGHTS, GRADIENTS, OPTIMIZER = "weights", "gradients", "optimizer"
GATHERED, ACTIVATIONS = "gathered_blocks", "activations"
KINDS = (WEIGHTS, GRADIENTS, OPTIMIZER, GATHERED, ACTIVATIONS)
ALL_TO_ALL = "all_to_all"


@dataclass(eq=False)
class Allocation:
    """One storage. What it is for may become known later, and then holds for its whole life."""

    kind: str
    size: int = 0
    on_host: bool = False
    pinned: bool = False
    copies: int = 1
    """More than 1 for the weights and states of a block that stands for many."""
    lasting: bool = False
    """Made in the first step and kept, so there from the start of every later one."""


class Transfer(NamedTuple):
    """A collective, among `ranks` ranks that are `stride` apart."""

    name: str
    ranks: int
    stride: int
    blocking: bool = False
    """It carries activations, and the block waits for it. FSDP's own run beside the arithmetic."""


@dataclass
class Work:
    """Arithmetic and bytes moved, on one rank."""

    matmul_flops: float = 0
    fp8_flops: float = 0
    fp32_flops: float = 0
    attention_flops: float = 0
    memory_bytes: float = 0
    """Read and written by elementwise kernels, which a compiler fuses, in proportion to the tokens."""
    unfused_bytes: float = 0
    """The same for what is counted as it will run: float8's casts, and products too thin to be bound by arithmetic."""
    weight_bytes: float = 0
    """The same for what does not depend on the tokens: FSDP's copies, casts of weights, and the optimizer."""
    summed_bytes: float = 0
    """Of gradient shards that are added to those of the micro-batch before."""
    summed_on_host: bool = False
    launches: float = 0
    """Kernels, but for the elementwise ones."""
    elementwise_launches: float = 0
    link_bytes: float = 0
    """Between the GPU and the host."""
    host_bytes: float = 0
    """Read and written by the host's cores."""
    sent: Counter[Transfer] = field(default_factory=Counter)
    hops: int = 0
    awaited_hops: int = 0
    """Those of a tensor group's rings, which nothing runs beside."""

    def add(self, name: str, amount: float) -> None:
        setattr(self, name, getattr(self, name) + amount)


@dataclass
class Span:
    """A stretch of the step: one block's forward or backward pass, or what lies between stacks."""

    phase: str
    """`load`, `first` or `last` (micro-batch), or `update`."""
    in_block: bool = False
    repeats: float = 1
    changes: list[tuple[Allocation, int, int]] = field(default_factory=list)
    """Each with the size before and after."""
    work: Work = field(default_factory=Work)


def _pinned_size(size: int) -> int:
    """PyTorch's allocator for pinned memory rounds up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def rise(span: Span, kind: str) -> int:
    """How far the device's bytes of one kind get above those at the start of the span."""
    changes = (after - before for each, before, after in span.changes if each.kind == kind and not each.on_host)
    return max(accumulate(changes, initial=0))


def peak(spans: list[Span], *, on_host: bool) -> dict[str, int]:
    """Bytes by kind at the moment when their sum is largest.

    A block in the middle of a stack finds memory as the one before left it, and leaves it likewise. So each
    repeat of its span shifts all that follows by the span's net change.
    """
    now = dict.fromkeys(KINDS, 0)
    changes: list[list[tuple[str, int]]] = [[] for _ in spans]
    for span, kept in zip(spans, changes, strict=True):
        for allocation, before, after in span.changes:
            if allocation.on_host == on_host:
                change = _pinned_size(after) - _pinned_size(before) if allocation.pinned else after - before
                if allocation.lasting:
                    now[allocation.kind] += max(change, 0) * allocation.copies
                else:
                    kept.append((allocation.kind, change * allocation.copies))
    total = most = sum(now.values())
    fullest = dict(now)
    for span, kept in zip(spans, changes, strict=True):
        for kind, change in kept * (int(span.repeats) if span.in_block else 1):
            now[kind] += change
            total += change
            if total > most:
                most, fullest = total, dict(now)
    return fullest
