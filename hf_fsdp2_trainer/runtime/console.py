"""What the user reads. It goes to standard error, from the first rank, and is never read as markup."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console

from .output import LossyStream

# Control characters, the separators of lines and paragraphs, and all that Unicode lists as Bidi_Control.
_CONTROL = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"}
_CONTROL |= {code: f"\\u{code:04x}" for code in [0x61C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A)]}


class _LossyStderr:
    """Standard error as it is at the moment, less what can't be written."""

    @property
    def _stream(self) -> LossyStream:
        # A progress bar puts a proxy in `sys.stderr`, which leads back here.
        return LossyStream(getattr(sys.stderr, "rich_proxied_file", sys.stderr))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(ValueError, AttributeError):  # it is closed, or None
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        """`write` has done so."""


console = Console(file=cast(IO[str], _LossyStderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, so that data can't drive the terminal or reorder what it shows."""
    return text.translate(_CONTROL)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


_held: list[list[str]] = []


@contextmanager
def held_back() -> Iterator[list[str]]:
    """Inside, what would be said goes in this list. Errors are still shown."""
    _held.append([])
    try:
        yield _held[-1]
    finally:
        _held.pop()


def say(text: str, style: str | None = None) -> None:
    if _held:
        _held[-1].append(text)
    elif is_main():
        console.print(printable(text), style=style)


def warn(text: str) -> None:
    say(f"warning: {text}", style="yellow")


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"
