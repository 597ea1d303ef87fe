"""One source's shuffle buffer, on rank 0.

It is filled, shuffled and emptied whole. So a checkpoint needs only where the filling began, and holds no row.
"""

import collections
import pickle
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...recipe.data_config import DataConfig
from ...runtime import activity, console
from ...runtime.errors import Failure
from ..read.row_sources import RawRow
from ..read.streamed import Place, StreamedRows
from ..read.values import size_of
from ..types import BadRow

_UNSHUFFLED_ROWS = 256
_ROW_BYTES, _LEAST_BYTES = 25 * 2**10, 256 * 2**20
"""A buffer is also full at so many bytes for each row that it may hold, but at no fewer in all."""


class Cursor(NamedTuple):
    """Where a row is in the stream."""

    pass_: int = 0
    start: Place = Place()
    """Where the filling of its buffer began."""
    offset: int = 0


class DrawnRow(NamedTuple):
    cursor: Cursor
    row: RawRow
    """Its value is pickled."""


Drawn = DrawnRow | Failure | None
"""None is the end of the source. Nothing comes after it, or after a failure."""


class ShuffleBuffer:
    def __init__(self, source: StreamedRows, config: DataConfig, seed: list[int], first: Cursor, repeats: bool) -> None:
        self._source, self._config, self._seed, self._repeats = source, config, seed, repeats
        self._closed = threading.Event()
        self._held: collections.deque[Drawn] = collections.deque()
        self._fillings = self._fillings_from(first)
        self._thread: threading.Thread | None = None
        self._fill_ahead()

    def take(self, count: int) -> list[Drawn]:
        taken: list[Drawn] = []
        while len(taken) < count and (self._held or self._refill()):
            taken.append(self._held.popleft())
        return taken

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(5)  # it may be waiting for the network, and does not keep the process alive
        if self._thread is None or not self._thread.is_alive():
            self._fillings.close()
        self._held.clear()

    def _refill(self) -> bool:
        self._held.extend(next(self._fillings, ()) if self._thread is None else self._next.result())
        self._fill_ahead()
        return bool(self._held)

    def _fill_ahead(self) -> None:
        if not self._source.is_users_code:
            self._next: Future[list[Drawn]] = Future()
            self._thread = threading.Thread(target=self._fill, args=(self._next,), name="stream", daemon=True)
            self._thread.start()

    def _fill(self, future: Future[list[Drawn]]) -> None:
        try:
            future.set_result(next(self._fillings, []))
        except BaseException as error:
            future.set_exception(error)

    def _order(self, count: int, *key: int) -> list[int]:
        # NumPy promises that this generator's stream never changes.
        order = np.random.RandomState([*self._seed, *key]).permutation(count) if self._config.shuffle else range(count)
        return list(map(int, order))

    def _fillings_from(self, first: Cursor) -> Generator[list[Drawn], None, None]:
        (pass_, start, skip), source = first, self._source
        while True:
            shards = range(source.shards) if source.max_rows else self._order(source.shards, pass_)
            with closing(source.read(shards, start, self._config.max_length)) as rows:
                while True:
                    filling, end, failure = self._filling(rows, start)
                    order = self._order(len(filling), pass_, *divmod(start.rows, 2**32))
                    drawn = [DrawnRow(Cursor(pass_, start, at), filling[row]) for at, row in enumerate(order)][skip:]
                    if failure is not None:  # Shuffled, part of a filling is not the start of the whole one.
                        yield [*(() if self._config.shuffle else drawn), failure]
                        return
                    if not filling:
                        break
                    if drawn:
                        yield [*drawn]
                    start, skip = end, 0
            if not (self._repeats and start.rows) or self._closed.is_set():
                yield [None]
                return
            if not pass_:
                console.say(f"{source.name} has {start.rows:,} rows. After those, it starts again.")
            pass_, start = pass_ + 1, Place()

    def _filling(self, rows: Iterator[tuple[RawRow, Place]], end: Place) -> tuple[list[RawRow], Place, Failure | None]:
        most = self._config.shuffle_buffer if self._config.shuffle else _UNSHUFFLED_ROWS
        filling: list[RawRow] = []
        room = max(most * _ROW_BYTES, _LEAST_BYTES)
        try:
            while len(filling) < most and room > 0 and not self._closed.is_set() and (found := next(rows, None)):
                row, end = found
                filling.append(_pickled(row))
                room -= size_of(row.value)
                activity.note()
        except Failure as failure:
            return filling, end, failure
        return filling, end, None


def _pickled(row: RawRow) -> RawRow:
    """At once, since a generator may change the same dict and yield it again."""
    try:
        return row._replace(value=pickle.dumps(row.value))
    except Exception as error:  # Pickling raises several kinds.
        return row._replace(
            value=pickle.dumps(BadRow(f"the row can't be sent to the rank that tokenises it: {error}."))
        )
