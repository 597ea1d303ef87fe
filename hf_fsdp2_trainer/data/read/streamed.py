"""Sources that are read while training: in shards, each of which can go on after any of its rows."""

import copy
import itertools
import json
import sys
import traceback
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from ...runtime import console
from ...runtime.errors import Failure, UserError
from .columns import header_names
from .files import read_file_after, skipping
from .row_sources import DatasetRows, FileRows, FirstRows, PythonRows, RawRow, RowSource, python_row
from .values import size_of

FIRST_ROWS, _FIRST_BYTES = 256, 4 * 2**20
_SHARD_ROWS = 1000

Marked = Iterator[tuple[RawRow, Any]]
"""Each row, with a JSON value from which its shard can go on after it."""


class Place(NamedTuple):
    """Just after a row."""

    shard: int = 0
    """How many shards came before its own."""
    mark: Any = None
    rows: int = 0


class StreamedRows(RowSource):
    shards = 1
    max_rows: int | None = None
    is_users_code = False
    """If so, it is read on the user's thread."""

    def __init__(self, source: RowSource) -> None:
        self.name, self.columns, self.places, self.folders = source.origin

    @abstractmethod
    def _shard(self, index: int, mark: Any, max_length: int) -> Marked: ...

    def digest(self) -> None:
        return None

    def rows(self, max_length: int) -> Iterator[RawRow]:
        return (row for row, _ in self.read(range(self.shards), Place(), max_length))

    def read(self, order: Sequence[int], after: Place, max_length: int) -> Generator[tuple[RawRow, Place], None, None]:
        """The shards in this order. Whatever goes wrong is a `Failure`."""
        shard, mark, rows = after
        try:
            while shard < len(order) and rows != self.max_rows:
                for row, its_mark in self._shard(order[shard], mark, max_length):
                    yield row, Place(shard, its_mark, rows := rows + 1)
                    if rows == self.max_rows:
                        return
                shard, mark = shard + 1, None
        except Failure:
            raise
        except Exception as error:  # The network's, a library's or the user's own.
            raise Failure(f"{self.name} can't be read after {rows:,} rows: {self._cause(error)}") from None

    def _cause(self, error: Exception) -> str:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f" ({last.filename}, line {last.lineno})" if self.is_users_code else ""
        return f"{type(error).__name__}: {str(error).strip()[:400]}{where}"


class StreamStart(FirstRows):
    """A stream's first rows. They are checked before any weight is read, and stand for the rest."""

    def __init__(self, whole: StreamedRows) -> None:
        super().__init__(whole, FIRST_ROWS)
        self.weight = whole.weight

    def rows(self, max_length: int) -> Iterator[RawRow]:
        size = 0
        for row in super().rows(max_length):
            yield row
            if (size := size + size_of(row.value)) > _FIRST_BYTES:
                return


class StreamedFiles(StreamedRows):
    def __init__(self, source: FileRows) -> None:
        super().__init__(source)
        self._source, self.shards = source, len(source.files)

    def _shard(self, index: int, mark: Any, max_length: int) -> Marked:
        file, options = self._source.files[index], (self._source.encoding, header_names(self.columns), max_length)
        for position, value, after in read_file_after(mark, file.path, file.kind, file.name, *options):
            yield RawRow(index, position, value), after


class StreamedByIndex(StreamedRows):
    """A list, a `datasets.Dataset`, or anything else with a length and numbered rows."""

    def __init__(self, source: PythonRows) -> None:
        super().__init__(source)
        self._source, self.shards = source, -(-len(source.source) // _SHARD_ROWS)
        self.is_users_code = not isinstance(source, DatasetRows)

    def _shard(self, index: int, mark: Any, max_length: int) -> Marked:
        rows = self._source.source
        if not (span := range(mark or index * _SHARD_ROWS, min((index + 1) * _SHARD_ROWS, len(rows)))):
            return
        part = rows.select(span) if isinstance(self._source, DatasetRows) else map(rows.__getitem__, span)
        for at, row in zip(span, type(self._source)(self.name, self.columns, part).rows(max_length), strict=True):
            yield row._replace(position=at), at + 1


class StreamedIterable(StreamedRows):
    """It can't seek, so going on means reading it again from its start."""

    is_users_code = True

    def __init__(self, source: PythonRows) -> None:
        super().__init__(source)
        self._rows = source.source
        self._readings, self._begun = 0, iter(self._rows)
        self._first: list[Any] = []

    def _shard(self, index: int, mark: Any, max_length: int) -> Marked:
        """Training goes on with the reading that gave the first rows, since there may be no other."""
        self._readings += 1
        if self._readings == 1:
            rows: Iterator[Any] = map(self._kept, self._begun)
        elif self._readings == 2:
            rows = itertools.chain(self._first, self._begun)
        elif (rows := iter(self._rows)) is self._begun:
            raise UserError(f"{self.name} is an iterator that has been used. Build a new trainer with a new one.")
        return _counted(self.name, rows, mark or 0)

    def _kept(self, row: Any) -> Any:
        self._first.append(copy.deepcopy(row))  # it may be changed and yielded again
        return row


class StreamedWithState(StreamedRows):
    """A user's `datasets.IterableDataset`. Its shards keep their order, on which its `take` or `skip` may depend."""

    def __init__(self, source: PythonRows) -> None:
        super().__init__(source)
        self._rows = source.source

    def _opened(self, state: dict[str, Any] | None) -> Any:
        rows = self._rows.with_format(None)  # a copy
        rows.set_epoch(self._rows.epoch)
        if state is not None:
            rows.load_state_dict(state)
        return rows

    def _shard(self, index: int, mark: Any, max_length: int) -> Marked:
        done, state, digest = mark or (0, None, None)
        rows = iter(dataset := self._opened(state))
        found: Marked
        # The state is from before the last row. That of a `shuffle` leaves out its buffer, and leads to another row.
        if state is not None and _digest_of(next(rows, None)) == digest:
            found = ((RawRow(0, at, python_row(row)), at + 1) for at, row in enumerate(rows, done))
            state = dataset.state_dict()
        else:
            found, state = _counted(self.name, iter(dataset := self._opened(None)), done), None
        for row, done in found:
            yield row, (done, state, _digest_of(row.value))
            state = dataset.state_dict()


class StreamedFromHub(StreamedRows):
    """What `datasets.load_dataset(streaming=True)` gives. It is read as Arrow, so that images stay encoded."""

    def __init__(self, source: PythonRows) -> None:
        super().__init__(source)
        self._rows, self.shards = source.source, source.source.num_shards
        if self.shards > 1:
            self.places = [f"{self.name}, file {number + 1}, index" for number in range(self.shards)]
            self.folders = self.folders * self.shards

    def _shard(self, index: int, mark: Any, max_length: int) -> Marked:
        from datasets import Features
        from datasets.table import embed_table_storage

        from .arrow_rows import BATCH_ROWS, rows_of

        state, first, done = mark or (None, 0, 0)
        shard = self._rows.shard(self.shards, index).with_format("arrow")
        if state is not None:
            shard.load_state_dict(state)
        for batch in shard.iter(BATCH_ROWS):
            features = Features.from_arrow_schema(batch.schema).to_dict()
            for at, row in enumerate(rows_of([embed_table_storage(batch.slice(done - first))], features), done):
                yield RawRow(index, at, row), (state, first, at + 1)
            state, first = shard.state_dict(), first + batch.num_rows
            done = first


def _counted(name: str, rows: Iterator[Any], done: int) -> Marked:
    if done:
        console.say(f"{name} can't seek, so its first {done:,} rows are read again. They are not tokenised.")
    for at, row in skipping(enumerate(rows), done):
        yield RawRow(0, at, python_row(row)), at + 1


def _digest_of(row: Any) -> str:
    def other(value: Any) -> str:
        return xxhash.xxh3_64_hexdigest(value if isinstance(value, bytes) else b"")

    return xxhash.xxh3_64_hexdigest(json.dumps(row, default=other, skipkeys=True).encode())


def streamed(source: RowSource) -> StreamedRows:
    whole = source.whole if isinstance(source, FirstRows) else source
    found = whole if isinstance(whole, StreamedRows) else _streamed(whole)
    found.weight, found.max_rows = source.weight, source.most if isinstance(source, FirstRows) else None
    return found


def _streamed(source: RowSource) -> StreamedRows:
    if isinstance(source, FileRows):
        return StreamedFiles(source)
    assert isinstance(source, PythonRows)
    if (datasets := sys.modules.get("datasets")) and isinstance(source.source, datasets.IterableDataset):
        return StreamedWithState(source)
    is_numbered = isinstance(source, DatasetRows) or isinstance(source.source, Sequence)
    return (
        StreamedByIndex(source) if is_numbered or not hasattr(source.source, "__iter__") else StreamedIterable(source)
    )
