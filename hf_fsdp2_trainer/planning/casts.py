"""What it costs to cast the two sides of each product to float8."""

from collections.abc import Callable, Sequence

import torch

from .timeline import GATHERED, Allocation, Work


class Casts:
    """Eager casts are counted kernel by kernel, as they are traced.

    In a compiled block's forward or backward pass, a tensor is read once for its largest value and once more to be
    scaled, however many products take it. Each product's two sides are then written in the layout that it needs.
    """

    def __init__(self, allocation_of: Callable[[torch.Tensor], Allocation | None], *, compiled: bool) -> None:
        self._allocation_of, self._compiled = allocation_of, compiled
        self._made: set[Allocation | None] = set()
        self._of_weights: set[Allocation | None] = set()
        self._read: set[tuple[Allocation | None, int]] = set()

    def begin(self) -> None:
        """Another graph starts."""
        for known in (self._made, self._of_weights, self._read):
            known.clear()

    def count(self, work: Work, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """One operation of a cast."""
        source = next((tensor for tensor in inputs if tensor.ndim), [*inputs, *outputs][0])
        allocation, of_weights = self._allocation_of(source), self._is_weight(source)
        made = {self._allocation_of(tensor) for tensor in outputs}
        self._made |= made
        self._of_weights |= made if of_weights else set()
        if not self._compiled:
            _add(work, sum(tensor.nbytes for tensor in [*inputs, *outputs]), of_weights)
            work.launches += 1
        elif source.ndim and allocation not in self._made and (allocation, source.storage_offset()) not in self._read:
            self._read.add((allocation, int(source.storage_offset())))
            _add(work, 2 * source.nbytes, of_weights)
            work.launches += 3  # the largest value takes two

    def count_product(self, work: Work, sides: Sequence[torch.Tensor]) -> None:
        for side in sides if self._compiled else ():
            _add(work, side.nbytes, self._is_weight(side))

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        allocation = self._allocation_of(tensor)
        return allocation is not None and (allocation.kind == GATHERED or allocation in self._of_weights)


def _add(work: Work, moved: int, of_weights: bool) -> None:
    if of_weights:
        work.weight_bytes += moved
    else:
        work.unfused_bytes += moved
