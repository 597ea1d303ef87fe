"""Which examples make up each step of a stream: a function of the data, the seed and the step alone."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...recipe.data_config import DataConfig
from ...runtime import ranks
from ...runtime.errors import UserError
from ..cache.preparation import Prepared
from ..cache.source_report import warn_of_dropped_calls
from ..cache.store import StoredExamples
from ..read.shares import Shares
from ..read.streamed import FIRST_ROWS
from ..read.values import count
from ..types import MediaCodec
from .buffer import Drawn, ShuffleBuffer
from .row_queue import RowQueue, SourcePosition
from .tokenising import HeldExamples, Tokeniser

IN_CHECKPOINT = "stream.json"
_STEPS_AHEAD = 2


@dataclass(frozen=True)
class StreamPosition:
    """After a step."""

    sources: list[SourcePosition]
    steps: int = 0
    undecodable: int = 0

    def to_bytes(self) -> bytes:
        return json.dumps(self, default=vars).encode()

    @classmethod
    def read(cls, checkpoint: str) -> Self | None:
        """None for one from before the first step."""
        if not (path := Path(checkpoint, IN_CHECKPOINT)).exists():
            return None
        values = json.loads(path.read_bytes())
        return cls(**values | {"sources": list(map(SourcePosition.from_json, values["sources"]))})


@dataclass(frozen=True)
class StreamSetup:
    """What a stream is made from, beside the place to start at."""

    config: DataConfig
    prepared: Prepared
    """Its training examples are those of the first rows."""
    processor: Any
    codec: MediaCodec | None
    pairs: bool
    batch_size: int


def stream_lines(config: DataConfig, prepared: Prepared) -> Iterator[str]:
    """For a summary."""
    order = f"shuffled {config.shuffle_buffer:,} rows at a time" if config.shuffle else "in order"
    yield f"Rows are read while training, {order}. Counts here are of each source's first {FIRST_ROWS} rows at most."
    shares = _shares_of(prepared)
    ending = "it starts again when it ends" if prepared.has_weights else "it is read once"
    for name, share in zip(shares.names, shares.fractions, strict=True):
        yield f"{name}: {float(share):.1%} of the examples; {ending}"


def _shares_of(prepared: Prepared) -> Shares:
    assert prepared.train is not None
    names = [report.name for report in prepared.reports["train"]]
    return prepared.train.shares or Shares.of(names, [1] * len(names))


class Stream:
    """Every method but `close` is collective."""

    def __init__(self, setup: StreamSetup, start: StreamPosition | None, seed: int, drop_last: bool) -> None:
        config, prepared, reports = setup.config, setup.prepared, setup.prepared.reports["train"]
        assert prepared.train is not None
        start = start or StreamPosition([SourcePosition()] * len(reports))
        self._size, self._steps, self._drop_last = setup.batch_size, start.steps, drop_last
        self._shares = _shares_of(prepared)
        self._rows_per_example = [
            report.tally.rows / len(span) for report, span in zip(reports, prepared.train.spans, strict=True)
        ]
        origins = ranks.on_main(lambda: [source.origin for source in prepared.streams])
        self._queues = [
            RowQueue(origin, report, config, position)
            for origin, report, position in zip(origins, reports, start.sources, strict=True)
        ]
        self._tokeniser = Tokeniser(config, setup.processor, setup.codec, setup.pairs, origins)
        self._buffers = [
            ShuffleBuffer(source, config, [seed % 2**32, number], start.sources[number].cursor, prepared.has_weights)
            for number, source in enumerate(prepared.streams)
        ]

    def next_step(self) -> tuple[StoredExamples, StreamPosition]:
        """Raises a `Failure` at the first step that the fault would be in."""
        self._collect()
        start = self._steps * self._size
        parts: list[HeldExamples] = []
        wanted = dict(zip(self._queues, map(len, self._shares.between(start, start + self._size)), strict=True))
        missing = self._size
        while missing and wanted:
            taken = {queue: self._take(queue, own) for queue, own in wanted.items()}
            parts += [part for own in taken.values() for part in own]
            missing = self._size - _examples_in(parts)
            # The others make up for a source that has ended.
            live = [queue for queue in wanted if _examples_in(taken[queue]) == wanted[queue]]
            wanted = {queue: (missing + at) // len(live) for at, queue in enumerate(live)}
        if not parts or (missing and self._drop_last):
            raise self._ended()
        self._steps += 1
        self._request([math.ceil(_STEPS_AHEAD * self._size * share) for share in self._shares.fractions])
        return StoredExamples(parts), StreamPosition([queue.position for queue in self._queues], self._steps)

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.close()
        self._tokeniser.close()
        warn_of_dropped_calls(queue.late for queue in self._queues)  # again, now with their count

    def _take(self, queue: RowQueue, wanted: int) -> list[HeldExamples]:
        parts = queue.take(wanted)
        while (missing := wanted - _examples_in(parts)) and not queue.has_ended:
            self._request([missing * (each is queue) for each in self._queues])
            self._collect()
            parts += queue.take(missing)
        return parts

    def _request(self, examples: list[int]) -> None:
        """Start to tokenise enough rows for each queue to hold about so many examples."""

        def draw() -> None:
            for number, (queue, buffer) in enumerate(zip(self._queues, self._buffers, strict=True)):
                lacking = math.ceil((examples[number] - queue.examples) * self._rows_per_example[number])
                rows.extend((number, row) for row in buffer.take(lacking))

        rows: list[tuple[int, Drawn]] = []
        ranks.together(draw if ranks.rank() == 0 else lambda: None)
        self._tokeniser.start(rows)

    def _collect(self) -> None:
        for number, row in self._tokeniser.finish():
            self._queues[number].add(row)

    def _ended(self) -> UserError:
        rows = sum(queue.position.rows for queue in self._queues)
        return UserError(
            f"the stream ends before training.max_steps is reached: {' and '.join(self._shares.names)} gave "
            f"{count(rows, 'row')}, enough for {count(self._steps, 'step')}.\nTo go through a source in data.train "
            "again, give it a weight, as in {path: FILE, weight: 1}. To finish here, lower training.max_steps, and "
            "name the last checkpoint in training.resume_from_checkpoint."
        )


def _examples_in(parts: list[HeldExamples]) -> int:
    return sum(len(part.index) for part in parts)
