"""What the user reads. It goes to standard error, from the first rank, and is never read as markup."""

import os
import re
import sys
from contextlib import suppress
from typing import IO, Any, cast

from rich.console import Console

# Control characters, the separators of lines and paragraphs, and all that Unicode lists as Bidi_Control.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


class _LossyStderr:
    """Standard error, less what can't be written. A closed pipe or a full disk must not stop a save."""

    def __getattr__(self, name: str) -> Any:
        # A progress bar puts a proxy in `sys.stderr`, which leads back here.
        return getattr(getattr(sys.stderr, "rich_proxied_file", sys.stderr), name)

    def write(self, text: str) -> None:
        stream = getattr(sys.stderr, "rich_proxied_file", sys.stderr)
        try:
            stream.write(text)
            stream.flush()
        except (OSError, ValueError, AttributeError) as error:  # The last two: it is closed, or None.
            with suppress(OSError, ValueError, AttributeError):
                _discard_pending(stream, for_good=isinstance(error, BrokenPipeError))

    def flush(self) -> None:
        """`write` has done so."""


def _discard_pending(stream: IO[str], *, for_good: bool) -> None:
    """Python would try again as it exits, and turn the exit code into 120. A full disk may get room later."""
    with open(os.devnull, "wb") as null, open(os.dup(stream.fileno()), "wb") as original:
        os.dup2(null.fileno(), stream.fileno())
        stream.flush()
        if not for_good:
            os.dup2(original.fileno(), stream.fileno())


console = Console(file=cast(IO[str], _LossyStderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, so that data can't drive the terminal or reorder what it shows."""
    return _CONTROL.sub(lambda match: _spelled(ord(match[0])), text)


def _spelled(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str, style: str | None = None) -> None:
    if is_main():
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
