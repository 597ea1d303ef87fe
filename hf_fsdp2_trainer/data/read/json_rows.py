"""JSON Lines, a JSON array, or objects one after another: told apart by content, not by name."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ...runtime.errors import UserError
from ..types import BadRow
from .text import lines_of, open_text, undecoded
from .values import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, excerpt, parse_json

_BLOCK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|examples|items|instances|train)"\s*:\s*(?=\[\s*\{)', re.I)
# Finds where a value ends. The row is then parsed like any other, so that its faults stay its own.
_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def read_json(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        by_line = _is_by_line(file.read(_BLOCK))
    with open_text(path, encoding) as file:
        yield from _read_lines(file) if by_line else _JsonText(file).rows()


def can_seek(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding) as file:
        return file.seekable() and _is_by_line(file.read(_BLOCK))


def read_lines_after(path: Path, encoding: str | None, line: int, offset: int) -> Iterator[tuple[int, Any, int]]:
    """For a file that `can_seek`. Each row comes with the offset that follows it."""
    with open_text(path, encoding) as file:
        file.seek(offset)
        for number, row in _read_lines(file):
            yield line + number, row, file.tell()


def _is_by_line(head: str) -> bool:
    head = head.lstrip()
    lines = list(itertools.islice((line for line in head.split("\n", 200) if line.strip()), 3))
    if not lines:
        return True
    if _is_whole(lines[0]):
        return len(lines) > 1 or not (head.startswith("[") or _WRAPPER.match(head))
    if head.startswith("[") or _WRAPPER.match(head):
        return False
    # An object over several lines, or JSON Lines whose first row is damaged or very long.
    return not head.startswith("{") or len(lines) == 1 or (lines[1].startswith("{") and _is_whole(lines[1]))


def _is_whole(line: str) -> bool:
    try:
        _SCANNER.decode(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str) -> Any:
    try:
        return undecoded(text) or parse_json(text, "the row")
    except BadRow as bad:
        return bad


def _read_lines(file: IO[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines_of(file), 1):
        if line is None:
            yield number, BadRow(TOO_LONG)
        elif text := line.strip().strip("\ufeff\x1a"):  # Joined files have a byte-order mark at each seam.
            yield number, _parse(text.removesuffix(","))


class _JsonText:
    """Reads values one at a time, so that an array of any size takes the memory of one row."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1

    def rows(self) -> Iterator[tuple[int, Any]]:
        self._peek()
        if wrapper := _WRAPPER.match(self._text, self._at):
            self._move(wrapper.end())
            yield from self._array()
            if self._peek() != "}":
                raise self._broken("the object around the rows has more in it. Keep only the list of rows")
            self._move(self._at + 1)
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._move(self._at + 1)
        while (first := self._peek()) != "]":
            if not first:
                raise self._broken('the file ends before the closing "]". Is it whole?')
            yield self._value()
            if self._peek() == ",":
                self._move(self._at + 1)
            elif self._peek() not in ("]", ""):
                raise self._broken('a "," or "]" is missing before this row')
        self._move(self._at + 1)

    def _value(self) -> tuple[int, Any]:
        while True:
            try:
                _, end = _SCANNER.raw_decode(self._text, self._at)
                if end < len(self._text) or not self._read_more():
                    break
            except RecursionError:
                raise self._broken(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if ran_out and self._read_more():
                    continue
                near = excerpt(self._text[max(error.pos - 20, self._at) : error.pos + 20])
                self._move(error.pos)
                raise self._broken(f"this is not valid JSON: {error.msg.removesuffix(' at')}, near {near}") from None
        row = self._line, _parse(self._text[self._at : end])
        self._move(end)
        return row

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise self._broken(TOO_LONG)
        if more := self._file.read(min(max(_BLOCK, held), MAX_ROW_CHARACTERS + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _broken(self, problem: str) -> UserError:
        stop = "" if problem.endswith((".", "?")) else "."
        return UserError(f", line {self._line}: {problem}{stop} The rows after it can't be found.")
