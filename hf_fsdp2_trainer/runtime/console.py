"""What the user reads. It goes to standard error, from the first rank, and is never read as markup."""

import os
import sys
from contextlib import suppress
from typing import IO, Any, cast

from rich.console import Console

# Control characters, the separators of lines and paragraphs, and all that Unicode lists as Bidi_Control.
_CONTROL = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n"}
_CONTROL |= {code: f"\\u{code:04x}" for code in [0x61C, 0x200E, 0x200F, *range(0x2028, 0x202F), *range(0x2066, 0x206A)]}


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
    return text.translate(_CONTROL)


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
