"""What an output folder says about its run, which may still be going on."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..recipe import yaml_file
from ..runtime import console
from ..runtime.errors import UserError
from .predictions_file import LATEST, earlier

Line = dict[str, Any]


@dataclass(frozen=True)
class LoggedRun:
    name: str
    lines: list[Line]
    """Of `metrics.jsonl`."""
    predictions: dict[str, list[Line]]
    """What `evaluate` wrote, by the file's name, oldest first."""
    recipe: dict[str, Any]
    """Empty for a run from Python."""
    record: dict[str, Any]
    """`_run.json`, which every training run has."""

    def curve(self, key: str) -> list[tuple[int, float]]:
        """Steps and values. A value that was not finite is NaN."""
        logged = ((line["step"], line[key]) for line in self.lines if key in line)
        return [(step, value if is_number(value) else math.nan) for step, value in logged]

    @property
    def status(self) -> str:
        if self.record.get("finished"):
            return "finished"
        if not self.record and not self.lines:
            return "not trained"
        # A script that calls `train()` does not mark its end.
        return "not finished" if self.recipe else "unknown"


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def read_runs(names: Sequence[str]) -> list[LoggedRun]:
    folders = list(dict.fromkeys(Path(os.path.abspath(_folder(name))) for name in names))
    above = os.path.commonpath([folder.parent for folder in folders])
    try:
        return [_read(folder, os.path.relpath(folder, above)) for folder in folders]
    except OSError as error:
        raise UserError(f"{error.filename} can't be read: {error.strerror}.") from None


def _is_run(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in ("metrics.jsonl", "_run.json", LATEST))


def _folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if _is_run(folder):
        return folder
    if not os.path.exists(folder):
        raise UserError(f"There is no folder {name}. Name a run's training.output_dir.")
    near = [str(each) for each in (folder.parent, *sorted(folder.glob("*/"))) if _is_run(each)]
    advice = f"Did you mean {' '.join(near[:8])}?" if near else "Name a run's training.output_dir."
    raise UserError(f"{name} is not a run's folder: it has no metrics.jsonl. {advice}")


def _read(folder: Path, name: str) -> LoggedRun:
    files = [*earlier(folder).values(), folder / LATEST]
    predictions = {path.name: list(_lines(path, "prediction", str)) for path in files}
    return LoggedRun(
        name,
        list(_lines(folder / "metrics.jsonl", "step", int)),
        {file: lines for file, lines in predictions.items() if lines},
        yaml_file.read(folder / "recipe.yaml") if (folder / "recipe.yaml").is_file() else {},
        _object((folder / "_run.json").read_bytes()) if (folder / "_run.json").is_file() else {},
    )


def _object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _lines(path: Path, key: str, kind: type) -> Iterator[Line]:
    """Every line has `key`. A run that is going on may have written half of its last line."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if isinstance((line := _object(text)).get(key), kind):
                yield line
            elif not text.endswith(b"\n"):
                console.warn(f"{path}, line {number} is not whole, and is left out.")
            elif text.strip():
                raise UserError(
                    f'{path}, line {number} is not a UTF-8 JSON object with "{key}", as a run writes them.\n'
                    "Remove the line, or name a folder that this trainer wrote."
                )
