"""A rank's piece of a micro-batch that its group shares. Every rank of the group joins the same row, and cuts it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch.nn.functional import pad

from ..data.batch.loader import MicroBatch, Step
from ..data.batch.prefixes import SharedPrefixes
from ..models.families import family_of
from ..models.families.base import Family
from ..parallel.context import shares
from ..parallel.sharded_model import ShardedModel
from ..parallel.towers import ROUTES
from .image_attention import with_image_spans

_LEAST_TOKENS = 2
"""For each rank. A model takes no empty row, and a row of one token would be compiled apart."""


@dataclass(frozen=True)
class Cutter:
    """Positions and labels were worked out on whole examples, so a cut may fall anywhere. Loader workers get a copy."""

    rank: int
    size: int
    family: Family | None
    tensor: int = 1
    """Neighbours that join their pieces for attention. Those must be equal, and each needs the positions of all."""

    @classmethod
    def of(cls, sharded: ShardedModel) -> Self:
        layout = sharded.layout
        return cls(layout.context.rank, layout.context.size, family_of(sharded.model.config), layout.tensor.size)

    def __call__(self, step: Step) -> Step:
        return replace(step, micro_batches=list(map(self.piece, step.micro_batches)))

    def piece(self, batch: MicroBatch) -> MicroBatch:
        """`lengths` and `prefixes` stay those of the whole row, which attention sees."""
        if self.family is not None and self.family.bidirectional and "pixel_values" in batch.inputs:
            batch = with_image_spans(batch, self.family.config.image_token_id)
        if self.size == 1:
            return batch
        tokens = max(batch.inputs["input_ids"].shape[1], _LEAST_TOKENS * self.size)
        batch = _lengthened(batch, tokens + (-tokens % self.size if self.tensor > 1 else 0))
        ids, position_ids = batch.inputs["input_ids"], batch.inputs["position_ids"]
        sizes = shares(ids.shape[1], self.size)
        start = sum(sizes[: self.rank])
        end = start + sizes[self.rank]
        inputs: dict[str, Any] = {}
        if self.family is not None and any(key in batch.inputs for key in self.family.pixel_keys):
            ids = self.family.as_images(ids)
            wanted = [int((piece == self.family.config.image_token_id).sum()) for piece in ids.split(sizes, dim=1)]
            inputs = self._own_frames(self.family, batch.inputs, wanted)
        first = start - self.rank % self.tensor * (end - start)
        joined = position_ids[..., first : first + self.tensor * (end - start)]
        inputs |= {"input_ids": ids[:, start:end].clone(), "position_ids": joined.clone()}
        own = ((batch.positions >= start) & (batch.positions < end)).nonzero().squeeze(1)
        positions, owners = batch.positions[own] - start, None if batch.owners is None else batch.owners[own]
        return replace(batch, inputs=inputs, positions=positions, targets=batch.targets[own], owners=owners)

    def _own_frames(self, family: Family, inputs: dict[str, Any], wanted: list[int]) -> dict[str, Any]:
        """Frames are dealt in the row's order and in equal shares, wherever their tokens lie.

        `wanted` counts the tokens in each rank's piece that the tower's features replace.
        """
        frames = family.frames(inputs)
        made, own, start, total = [0] * self.size, [], 0, sum(wanted)
        for frame in frames:
            maker = start * self.size // total
            made[maker] += frame.tokens
            start += frame.tokens
            if maker == self.rank:
                own.append(frame.inputs)
        joined = {key: torch.cat([each[key] for each in own], family.frame_axis) for key in (own[0] if own else ())}
        return joined | {ROUTES: (_overlaps(made, self.rank, wanted), _overlaps(wanted, self.rank, made))}


def _overlaps(sizes: Sequence[int], index: int, others: Sequence[int]) -> tuple[int, ...]:
    """One run is cut in two ways. How much one part of the first has in common with each part of the second."""
    start, end = sum(sizes[:index]), sum(sizes[: index + 1])
    return tuple(max(0, min(end, high) - max(start, low)) for low, high in pairwise([0, *accumulate(others)]))


def _lengthened(batch: MicroBatch, least: int) -> MicroBatch:
    """A row of fewer tokens gets examples of one token, which teach nothing."""
    tokens = batch.inputs["input_ids"].shape[1]
    if (missing := least - tokens) <= 0:
        return batch
    longer = {key: pad(batch.inputs[key], (0, missing)) for key in ("input_ids", "position_ids")}
    if prefixes := batch.prefixes:
        new = torch.arange(missing)
        kept, spread = torch.cat([prefixes.kept, new + sum(batch.lengths)]), torch.cat([prefixes.spread, new + tokens])
        prefixes = SharedPrefixes(kept, spread)
    return replace(batch, inputs=batch.inputs | longer, lengths=batch.lengths + (1,) * missing, prefixes=prefixes)
