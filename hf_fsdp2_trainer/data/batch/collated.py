"""The loader for a user's own dataset and collator.

Every rank walks the batches that one process would make, and takes its part of each. The last one is not
filled up with repeats, so no example counts twice and the numbers don't depend on the number of ranks.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin, SeedableRandomSampler
from accelerate.state import GradientState
from accelerate.utils import gather, recursively_apply, send_to_device
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Sampler

from ...runtime import activity, ranks
from ...runtime.errors import UserError
from .handover import Handover


@dataclass(frozen=True)
class Share:
    """How many of a global batch's rows this rank has. With none, it holds a stand-in that must not count."""

    mine: int
    total: int
    is_short: bool = False
    """The global batch is not full, so the ranks may have different numbers of rows."""

    @property
    def fraction(self) -> float:
        return self.mine / self.total


@dataclass(frozen=True)
class _TakeShare:
    """Collates this rank's part of a global batch. For a dataset with an index, it fetches only that part."""

    collate: Callable[[list[Any]], Any]
    indexed: Any
    start: int
    size: int
    total_size: int
    fill: bool = False

    def __call__(self, items: list[Any]) -> tuple[Any, Share]:
        own = items[self.start : self.start + self.size]
        rows = own or items[:1]
        if self.fill:
            rows = list(itertools.islice(itertools.cycle(items), self.start, self.start + self.size))
        if hasattr(self.indexed, "__getitems__"):
            rows = self.indexed.__getitems__(rows)
        elif self.indexed is not None:
            rows = [self.indexed[index] for index in rows]
        return self.collate(rows), Share(len(own), len(items), len(items) < self.total_size)

    __getitem__ = __call__  # as a dataset whose keys are global batches


class CollatedLoader(DataLoaderStateMixin):
    """Yields this rank's batches. `share` describes the one yielded last.

    With `fill`, the last batch is filled up as accelerate's loaders do, for `gather_for_metrics` to trim.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Sampler | None,
        collate: Callable[[list[Any]], Any],
        *,
        batch_size: int,
        data_rank: int,
        data_size: int,
        drop_last: bool,
        seed: int,
        device: torch.device,
        fill: bool,
        **options: Any,
    ) -> None:
        self.dataset, self.collate_fn, self.batch_size, self.fill = dataset, collate, batch_size, fill
        self.total_batch_size = batch_size * data_size
        self._first_row = data_rank * batch_size
        self.gradient_state = GradientState()
        self.share = Share(1, 1)
        self.rows_seen = 0
        self.before_fetch: Callable[[], None] = lambda: None
        """For checkpoints, which need the random state that the batch ahead was made with."""
        self._streams = isinstance(dataset, IterableDataset)
        if type(sampler) is RandomSampler:  # as accelerate does, so that the order is the stock Trainer's
            sampler = SeedableRandomSampler(
                sampler.data_source, sampler.replacement, sampler.num_samples, data_seed=seed
            )
        self.sampler: Any = sampler if sampler is not None or self._streams else range(len(dataset))
        self._drop_last, self._seed, self._device, self._options = drop_last, seed, device, options
        self._epoch = self._skip = 0
        self._order: list[list[int]] = []
        """The global batches of the coming pass, as indices."""
        self._loaders: dict[bool, DataLoader] = {}

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset if self._streams else self.sampler)

    def __len__(self) -> int:
        whole, rest = divmod(self.total_dataset_length, self.total_batch_size)
        return whole + bool(rest and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in (self.sampler, self.dataset):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def skipping(self, count: int) -> "CollatedLoader":
        """Start the next pass, and only that one, at this batch."""
        self._skip = count
        return self

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        self.rows_seen = 0
        try:
            # One batch ahead, since accelerate and `batch_eval_metrics` ask whether this is the last.
            for (batch, share), following in itertools.pairwise(self._fetched()):  # type: ignore[misc]
                self.share, self.end_of_dataloader = share, following is None
                self.remainder = share.total % self.total_batch_size
                self.rows_seen += share.total
                yield send_to_device(batch, self._device, non_blocking=True) if self.fill else batch
        finally:
            self.end()

    def gather_rows(self, data: Any, *, as_objects: bool) -> Any:
        """Every rank's rows of the batch yielded last, in the dataset's order, each once."""

        def rows_in(values: Any) -> int:
            # The stock loop repeats the loss to the full batch size. Other sizes are not a row for each row.
            return self.share.mine if not self.share.mine or len(values) == self.batch_size else len(values)

        def of_tensor(tensor: torch.Tensor) -> torch.Tensor:
            tensor = torch.atleast_1d(tensor)
            return gather_uneven(tensor[: rows_in(tensor)])

        if as_objects and isinstance(data, list):
            return [row for theirs in ranks.gather(data[: rows_in(data)]) for row in theirs]
        return recursively_apply(of_tensor, data)

    def _fetched(self) -> Iterator[tuple[Any, Share] | None]:
        """The pass, and then None."""
        batches = self._pass()
        while True:
            self.before_fetch()
            yield (item := next(batches, None))
            if item is None:
                return

    def _pass(self) -> Iterator[tuple[Any, Share]]:
        skip, self._skip = self._skip, 0
        if self._streams:
            batches = self._batches()
            for _ in itertools.islice(batches, skip):
                activity.note()  # a resume reads the stream up to its place, which may take hours
            return _in_step(batches)
        # A sampler that draws from the global generator must draw the same on every rank, and after a resume.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed + self._epoch)
            indices = list(self.sampler)
        self._order[:] = itertools.islice(BatchSampler(indices, self.total_batch_size, self._drop_last), skip, None)
        return self._batches()

    def _batches(self) -> Iterator[tuple[Any, Share]]:
        loader: Any = self._loader()
        return map(loader.collate_fn.received, loader)

    def _loader(self) -> DataLoader:
        if self.fill not in self._loaders:
            indexed = None if self._streams else self.dataset
            take = _TakeShare(
                self.collate_fn, indexed, self._first_row, self.batch_size, self.total_batch_size, self.fill
            )
            if self._streams:
                source = {"dataset": self.dataset, "batch_size": self.total_batch_size, "drop_last": self._drop_last}
            else:
                source = {"dataset": take, "batch_size": None, "sampler": self._order}
            handover = Handover(take if self._streams else None, self._options)
            self._loaders[self.fill] = DataLoader(**source, collate_fn=handover, **self._options)
        return self._loaders[self.fill]


def gather_uneven(rows: torch.Tensor) -> torch.Tensor:
    """Every rank's rows, however many each has."""
    counts = ranks.gather(len(rows))
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    parts = gather(padded).chunk(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _in_step(batches: Iterator[tuple[Any, Share]]) -> Iterator[tuple[Any, Share]]:
    """A stream that ends sooner on one rank would leave the others waiting for ever."""
    while True:
        item = next(batches, None)
        rows = 0 if item is None else item[1].total
        most, negated_fewest = ranks.largest([rows, -rows])
        if most != -negated_fewest:
            raise UserError(
                "The IterableDataset is longer on some ranks than on others.\n"
                "It must give every rank the same rows in the same order; the trainer splits them."
            )
        if item is None:
            return
        yield item
