"""`predictions.jsonl`, and the earlier ones beside it."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime import console
from ..runtime.errors import Failure, UserError

LATEST = "predictions.jsonl"


def earlier(folder: Path) -> dict[int, Path]:
    """By their number, oldest first."""
    names = (re.fullmatch(r"predictions-([0-9]+)\.jsonl", path.name) for path in folder.glob("predictions-*"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def check_room(folder: Path) -> None:
    """Before the answers are made, which may take hours."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\n")  # A full disk still takes an empty file.
    except OSError as error:
        raise UserError(f"training.output_dir: {folder / LATEST} can't be written ({error.strerror}).") from None


def write(folder: Path, lines: list[dict[str, Any]]) -> None:
    path, text = folder / LATEST, "".join(json.dumps(line) + "\n" for line in lines)
    try:
        path.with_suffix(".new").write_text(text)
        if path.exists():
            kept = path.rename(folder / f"predictions-{max(earlier(folder), default=0) + 1}.jsonl")
            console.say(f"The earlier answers are now in {kept}")
        path.with_suffix(".new").replace(path)
    except OSError as error:
        with suppress(OSError):
            path.with_suffix(".new").unlink()
        console.say(text)
        raise Failure(
            f"{path} can't be written: {error.strerror}. Its lines are printed above, and an earlier file is kept."
        ) from None
    console.say(f"The answers are in {path}")
