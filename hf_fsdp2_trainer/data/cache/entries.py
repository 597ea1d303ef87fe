"""Folders of prepared examples. One appears under its name only when it is whole, and then never changes."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from huggingface_hub import constants

from ...runtime import console
from .store import ARRAYS, INDEX, ExampleBlock

_FILES = (*(f"{name}.bin" for name in ARRAYS), "bad.jsonl", "files.jsonl")
_ABANDONED_SECONDS = 24 * 3600


class RowFault(NamedTuple):
    file: int
    position: int
    problem: str


@dataclass
class Tally:
    """What was found in a source."""

    rows: int = 0
    bad: int = 0
    cut_tokens: int = 0
    facts: Counter[str] = field(default_factory=Counter)
    first: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each fact, the file and position of the first row that has it."""

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.bad += other.bad
        self.cut_tokens += other.cut_tokens
        # Rows can each have columns of their own, and the tally must not grow with them.
        has_room = len(self.facts) < 200
        for fact, rows in other.facts.items():
            if fact in self.facts or has_room or not fact.startswith(("unused:", "role:")):
                self.facts[fact] += rows
                self.first.setdefault(fact, other.first[fact])


@dataclass
class EncodedBatch:
    """What some rows of a source gave."""

    tally: Tally
    examples: ExampleBlock = field(default_factory=ExampleBlock)
    bad: list[RowFault] = field(default_factory=list)
    files: list[str] = field(default_factory=list)


def default_root() -> Path:
    return Path(os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE) / "hf-fsdp2-trainer"


@contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """Is removed at the end, unless it has been published."""
    root.mkdir(parents=True, exist_ok=True)
    for old in root.glob("*.partial"):  # Left by a killed run.
        with suppress(OSError, ValueError):
            if time.time() - max(path.stat().st_mtime for path in (old, *old.iterdir())) > _ABANDONED_SECONDS:
                shutil.rmtree(old)
    folder = root / f"{uuid.uuid4().hex}.partial"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(scratch: Path, folder: Path) -> None:
    if folder.exists() and not is_whole(folder):
        discard_damaged(folder)
    try:
        scratch.rename(folder)
    except OSError:
        if not is_whole(folder):  # Else another job has just made the same.
            raise


def discard_damaged(folder: Path) -> None:
    console.warn(f"the data cache in {folder} is damaged, so the data is tokenised again.")
    shutil.rmtree(folder, ignore_errors=True)


def _meta(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "meta.json").read_text())


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]


def is_whole(folder: Path) -> bool:
    """Reads every byte. The folder's name ends in the checksum of `meta.json`, which has those of the rest."""
    try:
        if not folder.name.endswith(checksum_of(folder / "meta.json")):
            return False
        return all(checksum_of(folder / name) == checksum for name, checksum in _meta(folder)["checksums"].items())
    except OSError:
        return False


def find(root: Path, key: str, folders: list[str]) -> Iterator[Path]:
    """`folders` are where media are looked for. They matter only to data that names media files."""
    for folder in sorted(root.glob(f"{key}-*")):
        if not is_whole(folder):
            discard_damaged(folder)
        elif (meta := _meta(folder))["folders"] in (None, folders) and meta["state"] == _state_of(media_files(folder)):
            yield folder


def _state_of(paths: Iterable[str]) -> str:
    state = xxhash.xxh3_64()
    for path in paths:
        try:
            stat = os.stat(path)
            state.update(b"%d %d," % (stat.st_size, stat.st_mtime_ns))
        except (OSError, ValueError):
            state.update(b"none,")
    return state.hexdigest()


def _lines(path: Path) -> Iterator[Any]:
    with path.open() as file:
        yield from map(json.loads, file)


def media_files(folder: Path) -> Iterator[str]:
    return _lines(folder / "files.jsonl")


def bad_rows(folder: Path) -> Iterator[RowFault]:
    return (RowFault(*entry) for entry in _lines(folder / "bad.jsonl"))


def tally_of(folder: Path) -> Tally:
    tally = _meta(folder)["tally"]
    return Tally(**tally | {"facts": Counter(tally["facts"])})


class EntryWriter(ExitStack):
    """Use in a `with` block, which removes whatever `finish` has not published."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.tally = Tally()
        self.scratch = self.enter_context(scratch_folder(root))
        self._files = {name: self.enter_context((self.scratch / name).open("wb", buffering=0)) for name in _FILES}
        self._checksums = {name: xxhash.xxh3_64() for name in _FILES}

    def add(self, batch: EncodedBatch) -> None:
        block = batch.examples
        index = np.array(block.entries, INDEX)
        index["start"] += self._files["learned.bin"].tell()
        index["extra_start"] += self._files["extras.bin"].tell()
        index["row"] += self.tally.rows
        self.tally.add(batch.tally)
        lines = ("".join(json.dumps(one) + "\n" for one in entries).encode() for entries in (batch.bad, batch.files))
        contents: tuple[bytes | bytearray, ...] = (index.tobytes(), block.ids, block.learned, block.extras, *lines)
        for name, content in zip(_FILES, contents, strict=True):
            # With no buffer, a write that fails is not tried again when the file closes.
            left = memoryview(content)
            while left:
                left = left[self._files[name].write(left) :]
            self._checksums[name].update(content)

    def finish(self, key: str, folders: list[str]) -> Path:
        for file in self._files.values():
            os.fsync(file.fileno())
        meta = {
            "checksums": {name: checksum.hexdigest() for name, checksum in self._checksums.items()},
            "tally": vars(self.tally),
            "folders": folders if self._files["files.jsonl"].tell() else None,
            "state": _state_of(media_files(self.scratch)),
        }
        text = json.dumps(meta, sort_keys=True).encode()
        (self.scratch / "meta.json").write_bytes(text)
        folder = self.scratch.parent / f"{key}-{xxhash.xxh3_64_hexdigest(text)}"
        publish(self.scratch, folder)
        return folder
