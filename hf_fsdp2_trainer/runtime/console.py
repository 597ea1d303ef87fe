"""What the user reads. It goes to standard error, from the first rank, and is never read as markup."""

import os
import re

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that data can't drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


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
