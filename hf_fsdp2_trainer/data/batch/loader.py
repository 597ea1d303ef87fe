"""This rank's micro-batches, one optimizer step at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..cache.store import StoredExamples
from ..types import IGNORE, BadRow, Example, MediaCodec
from .handover import Handover
from .packing import Round, busy_and_elapsed, deal
from .prefixes import SharedPrefixes, share_prefixes
from .schedule import Schedule

Decoded = list[tuple[int, Example, dict[str, Any]]]
"""Each example, with its index before it and what the codec made of it after it."""


@dataclass(frozen=True)
class Pairs:
    """The pairs of answers in a micro-batch."""

    indices: tuple[int, ...]
    """Among the examples."""
    mean_chosen_tokens: float = 1.0
    """The labels of a chosen answer, on average over the whole step."""
    reference: Tensor | None = None
    """`[pairs, 2]`, on the host: the reference's log-probabilities."""


class ImageSpan(NamedTuple):
    """Places in the full row: where the example starts, and where the image's tokens start and end."""

    example: int
    start: int
    end: int


@dataclass(frozen=True)
class MicroBatch:
    """Examples joined into one row, with no padding."""

    inputs: dict[str, Any]
    lengths: tuple[int, ...]
    positions: Tensor
    """The places in the row that predict a label."""
    targets: Tensor
    prefixes: SharedPrefixes | None = None
    """With it, `inputs` and `positions` are of the short row, and `lengths` still of whole examples."""
    pairs: Pairs | None = None
    """With it, `lengths` has two entries for each example: the prompt with its chosen and its rejected answer."""
    owners: Tensor | None = None
    """With `pairs`, which entry of `lengths` each target belongs to."""
    images: tuple[ImageSpan, ...] = ()
    """For a model in which the tokens of an image attend to each other in both directions."""
    unpadded: tuple[int, ...] = ()
    """`lengths` without padding, and without the entries at the end that are no example's."""
    any_pixels: bool | None = None
    """Whether the micro-batch of any rank has an image in this round. None has the ranks ask each other."""

    def map(self, move: Any) -> "MicroBatch":
        inputs = {key: move(value) if isinstance(value, Tensor) else value for key, value in self.inputs.items()}
        prefixes = self.prefixes and SharedPrefixes(move(self.prefixes.kept), move(self.prefixes.spread))
        labels = {
            key: move(each) for key in ("positions", "targets", "owners") if (each := getattr(self, key)) is not None
        }
        return replace(self, inputs=inputs, prefixes=prefixes, **labels)


@dataclass(frozen=True)
class Step:
    """One rank's micro-batches, and the counts over all ranks."""

    micro_batches: list[MicroBatch]
    examples: int
    tokens: int
    label_tokens: int
    indices: tuple[int, ...] = ()
    """The examples of all ranks."""
    bad: dict[int, str] = field(default_factory=dict)
    """This rank's examples that could not be decoded, and why. The counts still include them."""
    streamed: StoredExamples | None = None
    """From a stream: the step's own examples, among which its indices count."""

    def pin_memory(self) -> "Step":
        return replace(self, micro_batches=[batch.map(Tensor.pin_memory) for batch in self.micro_batches])


@dataclass(frozen=True)
class Costs:
    """An example's work, in units of one token's way through the blocks."""

    per_token_pair: float = 0.0
    per_label: float = 0.0
    per_patch: float = 0.0
    flops: float = 0.0
    """Operations in one unit."""
    window: int = 0
    windowed_share: float = 0.0
    """Of the blocks, those whose attention sees no further back than `window`."""

    def _token_pairs(self, lengths: np.ndarray) -> np.ndarray:
        return lengths**2 - self.windowed_share * np.maximum(lengths - self.window, 0) ** 2

    def of(self, examples: StoredExamples, indices: np.ndarray) -> list[float]:
        lengths = examples.lengths[indices].astype(np.float64)
        chosen = examples.chosen_lengths[indices].astype(np.float64)  # a pair is two sequences
        attention = self.per_token_pair * (self._token_pairs(chosen) + self._token_pairs(lengths - chosen))
        ends = self.per_label * examples.label_counts[indices] + self.per_patch * examples.patches[indices]
        return (lengths + attention + ends).tolist()


def join(examples: list[Example], extras: dict[str, Any] | None = None) -> MicroBatch:
    """With no examples, two tokens that teach nothing: an idle rank must still run every collective."""
    rows = [example.input_ids for example in examples] or [np.zeros(2)]
    shifted = [np.append(example.labels[1:], IGNORE) for example in examples] or [np.full(2, IGNORE)]

    def joined(arrays: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays).astype(np.int64))

    targets = joined(shifted)
    positions = (targets != IGNORE).nonzero().squeeze(1)
    inputs = {
        "input_ids": joined(rows)[None],
        "position_ids": joined([np.arange(len(row)) for row in rows])[None],
    }
    lengths = tuple(map(len, rows))
    return MicroBatch(
        inputs | (extras or {}), lengths, positions, targets[positions], unpadded=lengths[: len(examples)]
    )


def shortened(batch: MicroBatch, prefixes: SharedPrefixes | None) -> MicroBatch:
    if prefixes is None:
        return batch
    short = {key: batch.inputs[key][..., prefixes.kept] for key in ("input_ids", "position_ids")}
    return replace(batch, inputs=batch.inputs | short, positions=prefixes.spread[batch.positions], prefixes=prefixes)


@dataclass(frozen=True)
class Steps:
    """Makes the step for an `(epoch, step)`. Loader workers get a copy."""

    examples: StoredExamples
    schedule: Schedule
    costs: Costs
    budget: int | None
    """Tokens in a micro-batch. None is one example in each."""
    codec: MediaCodec | None
    data_rank: int
    data_size: int

    def _costs_of(self, indices: np.ndarray) -> list[float]:
        return self.costs.of(self.examples, indices)

    def _deal(self, indices: np.ndarray) -> tuple[list[Round], list[float]]:
        costs = self._costs_of(indices)
        return deal(self.examples.lengths[indices].tolist(), costs, self.data_size, self.budget), costs

    def __getitem__(self, key: tuple[int, int]) -> Step:
        indices = self.schedule.examples_of(*key)
        bad: dict[int, str] = {}
        rounds, _ = self._deal(indices)
        batches = [self._micro_batch(indices[round_[self.data_rank]].tolist(), bad) for round_ in rounds]
        pixels = [self.examples.patches[indices[list(chain.from_iterable(round_))]].any() for round_ in rounds]
        batches = [replace(batch, any_pixels=bool(anyone)) for batch, anyone in zip(batches, pixels, strict=True)]
        tokens, labels = (int(counts[indices].sum()) for counts in (self.examples.lengths, self.examples.label_counts))
        return Step(batches, len(indices), tokens, labels, tuple(indices.tolist()), bad)

    def _micro_batch(self, indices: list[int], bad: dict[int, str]) -> MicroBatch:
        found: Decoded = []
        for index in indices:
            example = self.examples[index]
            try:
                decoded = self.codec.decode(example.sequences[0].input_ids, example.media) if self.codec else {}
                found.append((index, example, decoded))
            except BadRow as error:
                bad[index] = f"{example.where}: {error}"
        return self._joined(found)

    def _joined(self, found: Decoded) -> MicroBatch:
        examples = [example for _, example, _ in found]
        batch = join(examples, self._collated([decoded for _, _, decoded in found]))
        if len(examples) < 2 or any(example.media for example in examples):  # two images have the same tokens
            return batch
        return shortened(batch, share_prefixes([example.input_ids for example in examples]))

    def _collated(self, decoded: list[dict[str, Any]]) -> dict[str, Any] | None:
        return self.codec.collate(decoded, packed=True) if self.codec and decoded else None

    def busy_share(self, sample: int = 50) -> float:
        """The share of the time that the mean rank has work, over the first steps. Large steps vary less."""
        steps = range(min(len(self.schedule), sample, 1 + 50_000 // self.schedule.batch_size))
        times = [busy_and_elapsed(*self._deal(self.schedule.examples_of(0, step))) for step in steps]
        return sum(busy for busy, _ in times) / sum(elapsed for _, elapsed in times)


class StepLoader:
    """What `Trainer` iterates over. `options` go to torch's `DataLoader`."""

    def __init__(self, steps: Steps, **options: Any) -> None:
        self.steps, self.dataset = steps, steps.examples
        self._keys: list[tuple[int, int]] = []
        self._epoch = self._skip = 0
        self._handover = Handover(options.pop("collate_fn", None), options)
        # With a generator of its own, starting an epoch draws nothing from the model's random numbers.
        self._loader: DataLoader[Step] = DataLoader(
            steps,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._keys,
            generator=torch.Generator(),
            collate_fn=self._handover,
            **options,
        )

    def __len__(self) -> int:
        return len(self.steps.schedule)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skipping(self, count: int) -> "StepLoader":
        """Start the next pass, and only that one, at this step."""
        self._skip = count
        return self

    def __iter__(self) -> Iterator[Step]:
        self._keys[:] = [(self._epoch, step) for step in range(self._skip, len(self))]
        self._skip = 0
        return map(self._handover.received, self._loader)
