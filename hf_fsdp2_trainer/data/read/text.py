"""Text files in any compression and Unicode encoding, and `.txt` files as documents."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from ...runtime.errors import UserError
from ..types import BadRow
from .values import MAX_ROW_CHARACTERS, MAX_TEXT_CHARACTERS

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
DOCUMENT_CHARACTERS = 2**20

_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0e-\x19\x1c-\x1f]")
_ASCII = re.compile(r"[ \t\r\n]|^[!-~]{3}|^[!-~]+$")
_NAME_IT = "Save the file as UTF-8, or name its encoding: {{path: FILE, encoding: {}}}."
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"PAR1": "a Parquet file. Give it a name that ends in .parquet",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class _Zstd(io.RawIOBase):
    """`zstandard.open` ends a cut-off file in silence."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._frame = zstandard.ZstdDecompressor().decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            block = (self._frame.unused_data if self._frame.eof else b"") or self._file.read(8192)
            if not block:
                if not self._frame.eof:
                    raise EOFError("the compressed data ends too soon")
                return 0
            if self._frame.eof:
                self._frame = zstandard.ZstdDecompressor().decompressobj()
            self._ready = memoryview(self._frame.decompress(block))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        magic = file.read(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return io.BufferedReader(_Zstd(path))
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if magic.startswith(b"\xfd7zXZ") else path.open("rb")


def _encoding_of(head: bytes, named: str | None) -> str:
    """A byte-order mark wins, then the user's word."""
    found = json.detect_encoding(head)
    if found in ("utf-8-sig", "utf-16", "utf-32"):
        return found
    if named:
        return named
    # With no mark, UTF-16 shows only by a start in ASCII. Any other can decode without an error, as nonsense.
    text = head.decode(found, "replace")
    if 40 * len(_CONTROL.findall(text)) > len(text) or (found != "utf-8" and not _ASCII.search(text)):
        raise UserError(f"this does not read as UTF-8, and has no byte-order mark. {_NAME_IT.format('utf-16-le')}")
    return found


def open_text(path: Path, encoding: str | None) -> IO[str]:
    """Every kind of line end reads as "\\n". Bytes that don't decode are left for `undecoded` to find."""
    with _open_bytes(path) as file:
        head = file.read(4096)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UserError(f"this is {what}.")
    return io.TextIOWrapper(_open_bytes(path), encoding=_encoding_of(head, encoding), errors="surrogateescape")


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return BadRow(
        f"the byte 0x{ord(found.group()) - 0xDC00:02x} is not UTF-8, and we don't guess encodings. "
        + _NAME_IT.format("cp1252")
    )


def lines_of(file: IO[str]) -> Iterator[str | None]:
    """None stands for a line that is over the limit, and is never held whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = file.readline(2**20)


def refuse_rows(path: Path, encoding: str | None, column_names: frozenset[str]) -> None:
    """Spreadsheets and editors save rows under the name `.txt`, and they must not be learned as one document."""
    with open_text(path, encoding) as file:
        head = file.read(4096).strip().lower()
    cells = {cell.strip(' "') for cell in re.split("[,;\t|]", head.partition("\n")[0])}
    if re.match(r'\[?\s*\{\s*"', head) and column_names & set(re.findall(r'"(\w+)"\s*:', head)):
        kind, suffix = "JSON rows", ".jsonl"
    elif len(column_names & cells) > 1:
        kind, suffix = "a table", ".csv"
    else:
        return
    raise UserError(
        f"this looks like {kind}, but a .txt file is learned as one document. Give it a name that ends in "
        f"{suffix}. If it is a document, say so: {{path: text, data_files: FILE}}."
    )


def read_text(path: Path, encoding: str | None, max_length: int) -> Iterator[tuple[int, Any]]:
    """A file is one document. A very long one becomes several, parted at line ends."""
    size = min(max(DOCUMENT_CHARACTERS, 8 * max_length), MAX_TEXT_CHARACTERS - DOCUMENT_CHARACTERS)
    with open_text(path, encoding) as file:
        line = 1
        while text := file.read(size) + file.readline(DOCUMENT_CHARACTERS):
            if found := _UNDECODED.search(text):
                yield line + text.count("\n", 0, found.start()), undecoded(text)
            elif text.strip():
                yield line, {"text": text}
            line += text.count("\n")
