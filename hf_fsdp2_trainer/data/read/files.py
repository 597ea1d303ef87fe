"""Files to raw rows, streamed. A reader yields (position, row); a row that it can't read is a BadRow."""

import itertools
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import zstandard

from ...runtime import activity
from ...runtime.errors import UserError
from .csv_rows import read_csv
from .json_rows import can_seek, read_json, read_lines_after
from .text import COMPRESSIONS, read_text, refuse_rows

T = TypeVar("T")

KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "txt",
    ".text": "text",
    ".md": "text",
}


def kind_of_file(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return KINDS.get(path.suffix.lower())


def read_file(
    path: Path, kind: str, *, name: str, encoding: str | None, header_names: frozenset[str], max_length: int = 0
) -> Iterator[tuple[int, Any]]:
    with _reading(name):
        if kind == "json":
            yield from read_json(path, encoding)
        elif kind in ("csv", "tsv"):
            yield from read_csv(path, encoding, "," if kind == "csv" else "\t", header_names)
        elif kind in ("text", "txt"):
            if kind == "txt":
                refuse_rows(path, encoding, header_names)
            yield from read_text(path, encoding, max_length)
        else:
            from .arrow_rows import read_table

            yield from enumerate(read_table(path, kind), 1)


def read_file_after(
    mark: Any, path: Path, kind: str, name: str, encoding: str | None, header_names: frozenset[str], max_length: int
) -> Iterator[tuple[int, Any, Any]]:
    """Each row comes with the mark that goes on after it. None is the start."""
    with _reading(name):
        if kind in ("parquet", "arrow"):
            from .arrow_rows import read_table

            yield from ((at, row, at) for at, row in enumerate(read_table(path, kind, mark or 0), (mark or 0) + 1))
            return
        if kind == "json" and can_seek(path, encoding):
            yield from ((at, row, (at, end)) for at, row, end in read_lines_after(path, encoding, *(mark or (0, 0))))
            return
    rows = read_file(path, kind, name=name, encoding=encoding, header_names=header_names, max_length=max_length)
    yield from ((*row, done) for done, row in skipping(enumerate(rows, 1), mark or 0))


def skipping(rows: Iterator[T], count: int) -> Iterator[T]:
    """To read past them may take long, and is no stall."""
    for _ in itertools.islice(rows, count):
        activity.note()
    yield from rows


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}{'' if str(error).startswith(',') else ': '}{error}") from None
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(f"{name} can't be read: {error}. Is it whole, and what its name says?") from None
