"""What it costs to cast the two sides of each product to float8."""

from collections.abc import Callable, Sequence

import torch

from .timeline import GATHERED, Allocation, Work


class Casts:
    """Eager casts are counted kernel by kernel, as they are traced.

    In a compiled block's forward or backward pass, a tensor is read once to be scaled, however many products take it,
    and once more if its largest value is looked for. Each product's two sides are then written in the layout that it
    needs.
    """

    def __init__(self, allocation_of: Callable[[torch.Tensor], Allocation | None], *, compiled: bool) -> None:
        self._allocation_of, self._compiled = allocation_of, compiled
        self._made: set[Allocation | None] = set()
        self._of_weights: set[Allocation | None] = set()
        self._read: set[tuple[Allocation | None, int, bool]] = set()
        self._origin: tuple[Allocation | None, int] = (None, 0)  # of the last tensor that a cast started from

    def begin(self) -> None:
        """Another graph starts."""
        for known in (self._made, self._of_weights, self._read):
            known.clear()

    def count(self, work: Work, name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """One operation of a cast."""
        source = next((tensor for tensor in inputs if tensor.ndim), [*inputs, *outputs][0])
        allocation, of_weights = self._allocation_of(source), self._is_weight(source)
        made = {self._allocation_of(tensor) for tensor in outputs}
        self._made |= made
        self._of_weights |= made if of_weights else set()
        if not self._compiled:
            work.add(_field(of_weights), sum(tensor.nbytes for tensor in [*inputs, *outputs]))
            work.launches += 1
            return
        if is_origin := source.ndim and allocation not in self._made:
            self._origin = allocation, int(source.storage_offset())
        # `abs` is fused into the `max` that follows. Where that was saved, neither runs.
        searches = name == "max"
        if (searches or (is_origin and name != "abs")) and (*self._origin, searches) not in self._read:
            self._read.add((*self._origin, searches))
            work.add(_field(of_weights), source.nbytes)
            work.launches += 2 if searches else 1

    def writes(self, sides: Sequence[torch.Tensor]) -> list[tuple[str, float]]:
        """For one product: what its sides add to which field of `Work`."""
        return [(_field(self._is_weight(side)), side.nbytes) for side in sides if self._compiled]

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        allocation = self._allocation_of(tensor)
        return allocation is not None and (allocation.kind == GATHERED or allocation in self._of_weights)


def _field(of_weights: bool) -> str:
    return "weight_bytes" if of_weights else "unfused_bytes"
