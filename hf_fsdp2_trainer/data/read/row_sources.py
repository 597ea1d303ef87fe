"""The three places that raw rows come from: files, a `datasets.Dataset`, and Python."""

import functools
import itertools
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...runtime.errors import UserError
from ..types import BadRow
from .columns import header_names
from .files import read_file
from .values import check_nesting


class RawRow(NamedTuple):
    file: int
    position: int
    value: Any
    """A `BadRow` if it could not be read."""


class Origin(NamedTuple):
    """What tokenising needs of a `RowSource`, beside its rows."""

    name: str
    columns: dict[str, str]
    places: list[str]
    folders: list[Path | None]


class RowSource(ABC):
    """One entry of `data.train` or `data.eval`."""

    name: str
    columns: dict[str, str]
    places: list[str]
    """For each file, what goes before a position in a message: `train.jsonl, line`."""
    folders: list[Path | None]
    """For each file, where its images are looked for first."""
    count: int | None = None
    """The number of rows, if it is known after `digest`."""
    weight: float | None = None

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.columns, self.places, self.folders)

    @abstractmethod
    def digest(self) -> str | None:
        """Changes when the rows do. None if they can be read only once."""

    @abstractmethod
    def rows(self, max_length: int) -> Iterator[RawRow]:
        """A very long text file is several rows, each long enough to fill `max_length` tokens."""


class DataFile(NamedTuple):
    path: Path
    kind: str
    name: str


class FileRows(RowSource):
    def __init__(self, files: list[DataFile], columns: dict[str, str], encoding: str | None, split: str | None) -> None:
        self.files, self.columns, self.encoding, self.split = files, columns, encoding, split
        self.name = files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1} more"
        self.places = [f"{file.name}, {'row' if file.kind in ('parquet', 'arrow') else 'line'}" for file in files]
        self.folders = [file.path.absolute().parent for file in files]

    def digest(self) -> str:
        digest = xxhash.xxh3_128(repr((self.encoding, self.split)).encode())
        lines = 0
        for file in self.files:
            try:
                digest.update(f"{file.kind} {file.path.stat().st_size}".encode())
                with file.path.open("rb") as stream:
                    while block := stream.read(2**20):
                        digest.update(block)
                        lines += block.count(b"\n") if file.path.suffix == ".jsonl" else 0
            except OSError as error:
                raise UserError(f"{file.name} can't be read: {error.strerror}.") from None
        if not self.split and all(file.path.suffix == ".jsonl" for file in self.files):
            self.count = lines
        return digest.hexdigest()

    def rows(self, max_length: int) -> Iterator[RawRow]:
        if not self.split or "[" not in self.split:
            yield from self._all_rows(max_length)
            return
        from datasets import ReadInstruction

        total = sum(1 for _ in self._all_rows(max_length))
        try:
            slices = ReadInstruction.from_spec(self.split).to_absolute({self.split.partition("[")[0]: total})
        except ValueError as error:
            raise UserError(f'{self.name}: the split "{self.split}" is not like "train[:10%]": {error}') from None
        for part in slices:
            yield from itertools.islice(self._all_rows(max_length), part.from_, part.to)

    def _all_rows(self, max_length: int) -> Iterator[RawRow]:
        read = functools.partial(read_file, encoding=self.encoding, header_names=header_names(self.columns))
        for index, file in enumerate(self.files):
            for position, value in read(file.path, file.kind, name=file.name, max_length=max_length):
                yield RawRow(index, position, value)


class PythonRows(RowSource):
    def __init__(self, name: str, columns: dict[str, str], source: Any, folder: Path | None = None) -> None:
        self.name, self.columns, self.source = name, columns, source
        self.places, self.folders = [f"{name}, index"], [folder.absolute() if folder else None]

    def digest(self) -> str | None:
        if not isinstance(self.source, Sequence):
            return None
        self.count = len(self.source)
        digest = xxhash.xxh3_128()
        try:
            for row in self.source:
                digest.update(pickle.dumps(row))
        except Exception:  # Whatever is wrong with the row is reported when it is read.
            return None
        return digest.hexdigest()

    def rows(self, max_length: int) -> Iterator[RawRow]:
        by_index = not hasattr(self.source, "__iter__")
        for index, row in enumerate(map(self.source.__getitem__, range(len(self.source))) if by_index else self.source):
            yield RawRow(0, index, python_row(row))


def python_row(row: Any) -> Any:
    try:
        check_nesting(row)
    except BadRow as bad:
        return bad
    return row


class DatasetRows(PythonRows):
    def digest(self) -> str | None:
        self.count = len(self.source)
        if self.source.format["type"] == "custom":
            return None
        return f"{self.source._fingerprint} {self.source.column_names}"

    def rows(self, max_length: int) -> Iterator[RawRow]:
        if self.source.format["type"] == "custom":  # The transform makes the rows.
            yield from super().rows(max_length)
            return
        from .arrow_rows import BATCH_ROWS, rows_of

        # As Arrow, so that images stay encoded.
        batches = self.source.with_format("arrow").iter(BATCH_ROWS)
        for index, row in enumerate(rows_of(batches, self.source.features.to_dict())):
            yield RawRow(0, index, row)


class FirstRows(RowSource):
    """A source, up to its `max_rows`."""

    def __init__(self, whole: RowSource, most: int) -> None:
        self.whole, self.most = whole, min(most, sys.maxsize)
        self.name, self.columns, self.places, self.folders = whole.origin

    def digest(self) -> str | None:
        digest = self.whole.digest()
        self.count = self.whole.count and min(self.whole.count, self.most)
        return digest and f"{digest} {self.most}"

    def rows(self, max_length: int) -> Iterator[RawRow]:
        return itertools.islice(self.whole.rows(max_length), self.most)


def _unpacked(value: Any, *, inside: bool = False) -> Any:
    """A data frame that came from Arrow has arrays for lists, and the objects in them keep Arrow's nulls."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_unpacked(item, inside=True) for item in value]
    if inside and isinstance(value, dict):
        return {key: _unpacked(item, inside=True) for key, item in value.items() if item is not None}
    return value.tolist() if inside and isinstance(value, np.ndarray) and value.ndim == 1 else value


def from_python(rows: Any, name: str, columns: dict[str, str]) -> RowSource:
    if (datasets := sys.modules.get("datasets")) and isinstance(rows, datasets.Dataset):
        return DatasetRows(name, columns, rows)
    if (pandas := sys.modules.get("pandas")) and isinstance(rows, pandas.DataFrame):
        rows = [{name: _unpacked(cell) for name, cell in row.items()} for row in rows.to_dict("records")]
    if isinstance(rows, Mapping):
        raise UserError(f"{name} has the keys {list(rows)[:10]}, not rows. Pass one split, or a list of dicts.")
    if isinstance(rows, (str, Path)):
        raise UserError(f"{name} takes rows. Give a path as DataConfig(train=...) or DataConfig(eval=...).")
    if not hasattr(rows, "__iter__") and not (hasattr(rows, "__getitem__") and hasattr(rows, "__len__")):
        raise UserError(f"{name} must hold rows, but its type is {type(rows).__name__}.")
    return PythonRows(name, columns, rows)
