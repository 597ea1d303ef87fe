"""What `Trainer` iterates over with `data.streaming`."""

import collections
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from transformers import TrainingArguments

from ..data.batch.loader import Step
from ..data.cache.preparation import Prepared
from ..data.cache.store import StoredExamples
from ..data.stream.row_queue import leave_out
from ..data.stream.stream import IN_CHECKPOINT, Stream, StreamPosition, StreamSetup
from ..runtime import ranks
from ..runtime.errors import Failure, SaveFirst
from .feed import data_seed

MakeStep = Callable[[StoredExamples], Callable[[], Step]]
"""Checks a step's examples. What it returns makes this rank's step of them, on any thread."""
NoteBadRows = Callable[[Mapping[int, str]], None]
DropBadRows = Callable[[Step, StoredExamples, NoteBadRows], Step]


class StreamLoader:
    """It has no length, so the stock loop runs `max_steps` steps. It works ahead, and images are decoded on threads."""

    def __init__(
        self,
        setup: StreamSetup,
        args: TrainingArguments,
        make_step: MakeStep,
        drop_bad_rows: DropBadRows,
    ) -> None:
        self._position: StreamPosition | None = None
        """After the step that was handed out last."""
        self._setup, self._args, self._make_step, self._drop_bad_rows = setup, args, make_step, drop_bad_rows
        self._undecodable = 0
        self._stream: Stream | None = None
        self._ahead: collections.deque[tuple[Future[Step], StoredExamples, StreamPosition]] = collections.deque()
        self._failure: Failure | None = None

    def resume(self, checkpoint: str) -> None:
        self._position = StreamPosition.read(checkpoint)
        self._undecodable = self._position.undecodable if self._position else 0

    def checkpoint_files(self) -> dict[str, bytes]:
        return {IN_CHECKPOINT: self._position.to_bytes()} if self._position else {}

    def skipping(self, count: int) -> Self:
        """It starts where the checkpoint says."""
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        self._work_ahead()
        try:
            if not self._ahead:
                assert self._failure is not None
                raise self._failure
            future, examples, position = self._ahead.popleft()
            step = self._drop_bad_rows(future.result(), examples, lambda bad: self._leave_out(bad, position))
        except Failure as failure:
            raise (failure if failure.on_one_rank else SaveFirst(failure)) from None
        self._position = replace(position, undecodable=self._undecodable)
        return step.pin_memory() if self._args.dataloader_pin_memory and self._args.device.type != "cpu" else step

    def close(self) -> None:
        if self._stream is not None:
            self._threads.shutdown(cancel_futures=True)
            self._stream.close()
        self._stream = None
        self._ahead.clear()

    def _work_ahead(self) -> None:
        args = self._args
        if self._stream is None:
            self._depth = int(ranks.largest([args.dataloader_num_workers or 1])[0])
            self._threads = ThreadPoolExecutor(self._depth, "stream")
            self._stream = Stream(self._setup, self._position, data_seed(args), args.dataloader_drop_last)
        while len(self._ahead) <= self._depth and self._failure is None:
            try:
                examples, position = self._stream.next_step()
                Prepared(examples, None, []).check_lengths(self._setup.config)
                self._ahead.append((self._threads.submit(self._make_step(examples)), examples, position))
            except Failure as failure:
                if failure.on_one_rank:
                    raise
                self._failure = failure

    def _leave_out(self, bad: Mapping[int, str], position: StreamPosition) -> None:
        rows = sum(source.rows for source in position.sources)
        for number, index in enumerate(sorted(bad), self._undecodable + 1):
            leave_out(bad[index], number, rows, self._setup.config)
        self._undecodable += len(bad)
