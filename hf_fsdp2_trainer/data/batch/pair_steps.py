"""Micro-batches of pairs. A pair is two sequences of the row, and their prompt is computed once."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..types import IGNORE, Example
from .loader import Decoded, MicroBatch, Pairs, Steps, join, shortened
from .prefixes import share_prefixes


@dataclass(frozen=True)
class PairSteps(Steps):
    reference: np.ndarray | None = None
    """DPO's `[pairs, 2]`. Infinite for a pair that could not be decoded, which stays out even if it now can be."""

    def _micro_batch(self, indices: list[int], bad: dict[int, str]) -> MicroBatch:
        lost = [index for index in indices if self.reference is not None and np.isinf(self.reference[index, 0])]
        for index in lost:
            bad[index] = f"{self.examples[index].where}: its images or videos could not be read in the reference pass."
        return super()._micro_batch([index for index in indices if index not in lost], bad)

    def _costs_of(self, indices: np.ndarray) -> list[float]:
        spared = 0 if self.budget is None else self.examples.shared_lengths[indices]
        return (np.array(super()._costs_of(indices)) - spared).tolist()

    def _joined(self, found: Decoded) -> MicroBatch:
        packed = self.budget is not None
        sides: list[Example] = []
        decoded: list[dict[str, Any]] = []
        keys: list[np.ndarray] = []
        for index, pair, prompt in found:
            shared = int(self.examples.shared_lengths[index])
            for number, side in enumerate(pair.sequences if packed else _padded(pair)):
                sides.append(side)
                pixels = {} if packed and number else prompt
                decoded.append(pixels | _positions(prompt, shared, len(side.input_ids)))
                # Two images have the same tokens, so a pair that has any shares nothing with other pairs.
                keys.append(np.append(-1 - len(keys) // 2, side.input_ids[1:]) if pair.media else side.input_ids)
        batch = as_pairs(join(sides, self._collated(decoded)), tuple(index for index, _, _ in found))
        if not found:
            return batch
        if packed:
            return shortened(batch, share_prefixes(keys, least_saving=0))
        return as_two_rows(replace(batch, unpadded=tuple(len(side.input_ids) for side in found[0][1].sequences)))


def as_pairs(batch: MicroBatch, indices: tuple[int, ...]) -> MicroBatch:
    """For a full row of each pair's chosen and then its rejected sequence."""
    owners = torch.bucketize(batch.positions, torch.tensor(batch.lengths).cumsum(0), right=True)
    return replace(batch, owners=owners, pairs=Pairs(indices))


def as_two_rows(batch: MicroBatch) -> MicroBatch:
    """One pair of equal lengths, for a model that can't be packed. Padding at the end needs no mask."""
    rows = {key: batch.inputs[key].squeeze(-2).unflatten(-1, (2, -1)) for key in ("input_ids", "position_ids")}
    return replace(batch, inputs=batch.inputs | rows)


def _padded(pair: Example) -> list[Example]:
    length = max(len(side.input_ids) for side in pair.sequences)
    return [
        replace(
            side,
            input_ids=np.pad(side.input_ids, (0, length - len(side.input_ids)), "edge"),
            labels=np.pad(side.labels, (0, length - len(side.labels)), constant_values=IGNORE),
        )
        for side in pair.sequences
    ]


def _positions(prompt: dict[str, Any], shared: int, length: int) -> dict[str, Any]:
    """For a model whose images have positions of their own. An answer is text, which counts on along every axis."""
    if (known := prompt.get("position_ids")) is None:
        return {}
    rest = known[..., shared - 1 : shared] + torch.arange(1, length - shared + 1)
    return {"position_ids": torch.cat([known[..., :shared], rest], dim=-1)}
