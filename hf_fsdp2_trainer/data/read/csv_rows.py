"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ...runtime.errors import UserError
from ..types import BadRow
from .text import lines_of, open_text, undecoded
from .values import MAX_ROW_CHARACTERS, TOO_LONG, key_of

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 30
_QUOTING = 'Put a cell that has a separator, a quote or a line break in quotes, and write each " in it as "".'


class _Header(NamedTuple):
    separator: str
    cells: list[str]
    last_line: int
    known: int
    """How many of its names we know."""


def read_csv(path: Path, encoding: str | None, usual: str, known: frozenset[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding) as file:
        header = _find_header(file.read(2**18), usual, known)
    if header is None:
        return
    names = [_name(cell) for cell in header.cells]
    if bad := undecoded("".join(names)):
        raise UserError(f", line {header.last_line}: {bad}")
    keys = [key_of(name) for name in names]
    if twice := next((key for key in keys if key in known and keys.count(key) > 1), None):
        raise UserError(f', line {header.last_line}: two columns are named "{twice}". Rename one.')
    # Typed as `a, b`, so that the space is part of the separator.
    padded = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    with open_text(path, encoding) as file:
        lines, again = itertools.tee(itertools.islice(_lines(file), header.last_line, None))
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=padded, strict=True)
        while True:
            line = header.last_line + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if header.last_line + reader.line_num > line:
                    # Skipping would lose every row that the open quote swallowed.
                    raise UserError(f", line {line}: a quote opens here and is not closed. {_QUOTING}") from None
                next(again, None)
                yield line, BadRow(f"the row's quotes don't pair up ({error}). {_QUOTING}")
                continue
            own = list(itertools.islice(again, header.last_line + reader.line_num + 1 - line))
            if header.separator == "\t" and _are_rows(own, len(names)):
                raise UserError(
                    f", line {line}: a quote opens here and closes on line {line + len(own) - 1}, but the "
                    f"lines look like rows of their own. {_QUOTING} "
                    "If they are one row, save the data as CSV or JSON."
                )
            is_header_again = len(cells) == len(keys) > 1 and [key_of(_name(cell)) for cell in cells] == keys
            if any(cell.strip(" \t\x1a") for cell in cells) and not is_header_again:
                yield line, _row(names, cells)


def _are_rows(lines: list[str], width: int) -> bool:
    """Many programs write TSV with no quoting, so a cell that starts with a quote can swallow rows."""
    rows = [line.split("\t") for line in lines if line.strip()]
    return width > 1 and len(rows) > 1 and all(len(cells) == width and cells[0].strip() for cells in rows)


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(lines_of(file), 1):
        if line is None:
            raise UserError(f", line {number}: {TOO_LONG}")
        yield line


def _name(cell: str) -> str:
    return cell.strip(' \t\n\xa0\ufeff"')


def _row(names: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if bad := undecoded("".join(cells)):
        return bad
    width = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return BadRow(f"the header has {width} columns, but the row has {len(cells)}. {_QUOTING}")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _find_header(head: str, usual: str, known: frozenset[str]) -> _Header | None:
    """The separator and line that show the most column names that we know."""
    if head.lstrip().startswith("```"):
        raise UserError("the table is inside a Markdown code fence. Remove the two lines that start with ```.")
    stated = re.match(r'"?sep=(.)"?[,;\t]*\n', head, re.IGNORECASE)
    separators = stated[1] if stated else usual + _SEPARATORS.replace(usual, "")
    headers = [_header_with(separator, head, known, bool(stated)) for separator in separators]
    found = [header for header in headers if header is not None]
    return max(found, key=lambda header: (header.known, _filled(header.cells)), default=None)


def _header_with(separator: str, head: str, known: frozenset[str], skip_first: bool) -> _Header | None:
    reader = csv.reader(io.StringIO(head), delimiter=separator)
    best = None
    for cells in itertools.islice((cells for cells in reader if _filled(cells)), skip_first, _TITLE_ROWS):
        count = len({key_of(_name(cell)) for cell in cells} & known)
        if count >= 2:
            return _Header(separator, cells, reader.line_num, count)
        # One known name could be a word in the data, so it counts only below rows that look like titles.
        under_titles = best is not None and _filled(best.cells) == 1
        wider = best is not None and _filled(cells) > _filled(best.cells)
        if best is None or (not best.known and (under_titles or wider) and (count or (under_titles and wider))):
            best = _Header(separator, cells, reader.line_num, count)
        elif best.known and not (under_titles and wider):
            break
    return best


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if _name(cell))
