"""Examples on disk, as flat arrays that are appended to while preparing and memory-mapped while training."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from ..read.values import shared_length
from ..types import IGNORE, Example, Media, Prompt

if TYPE_CHECKING:
    from .encode import EncodedExample

INDEX = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("labels", "<i4"),
        ("patches", "<i8"),
        ("extra_start", "<i8"),
        ("extra_length", "<i8"),
        ("row", "<i8"),
        ("file", "<i4"),
        ("position", "<i8"),
        ("digest", "<u8"),
        ("highest_token", "<i4"),
        ("highest_label", "<i4"),
    ]
)
ARRAYS: dict[str, Any] = {"index": INDEX, "ids": np.dtype("<i4"), "learned": np.uint8, "extras": np.uint8}


@dataclass
class ExampleBlock:
    """Some examples as they are written, with offsets that count from the block's start."""

    entries: list[tuple[int, ...]] = field(default_factory=list)
    ids: bytearray = field(default_factory=bytearray)
    learned: bytearray = field(default_factory=bytearray)
    extras: bytearray = field(default_factory=bytearray)

    def add(self, example: "EncodedExample", row: int, file: int, position: int, root: Path) -> None:
        extra = _pack(example, root) if example.media or example.question else b""
        ids = np.array(example.ids, ARRAYS["ids"])
        digest = xxhash.xxh3_64(ids.tobytes() + example.learned)
        for media in example.media:
            for source in media.files:
                digest.update(source if isinstance(source, bytes) else _sample_of(source))
        counts = len(example.ids), example.learned.count(1), example.patches
        place = len(self.extras), len(extra), row, file, position
        highest = ids.max(), ids[np.frombuffer(example.learned, bool)].max()
        self.entries.append((len(self.learned), *counts, *place, digest.intdigest(), *highest))
        self.ids += ids.tobytes()
        self.learned += example.learned
        self.extras += extra

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "index": np.array(self.entries, INDEX),
            "ids": np.frombuffer(self.ids, ARRAYS["ids"]),
            "learned": np.frombuffer(self.learned, np.uint8),
            "extras": np.frombuffer(self.extras, np.uint8),
        }


def _sample_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return b"%d " % os.fstat(file.fileno()).st_size + file.read(2**16)


def _pack(example: "EncodedExample", root: Path) -> bytes:
    """A line of JSON, then the embedded files. Downloads are named from the cache's root, which can move."""
    blobs = bytearray()

    def source_entry(source: str | bytes) -> Any:
        if isinstance(source, str):
            return source.removeprefix(f"{root}{os.sep}")
        blobs.extend(source)
        return [len(blobs) - len(source), len(blobs)]

    question = example.question
    media = max(example.media, question.media if question else (), key=len)  # One starts with the other.
    head: dict[str, Any] = {
        "media": [
            [one.kind, one.name, isinstance(one.source, tuple), [source_entry(s) for s in one.files]] for one in media
        ],
        "shown": len(example.media),
    }
    if question:
        shared = shared_length(question.ids, example.ids)
        head["question"] = [
            shared,
            question.ids[shared:],
            len(question.media),
            question.text,
            question.references,
            question.openers,
            question.reasoning_tokens,
        ]
    return json.dumps(head).encode() + b"\n" + blobs


@dataclass(frozen=True)
class CachedSource:
    """The examples of one source."""

    folder: Path
    places: tuple[str, ...]
    first_row: int = 0

    def array(self, name: str) -> np.ndarray:
        path = self.folder / f"{name}.bin"
        if not path.stat().st_size:
            return np.empty(0, ARRAYS[name])
        return np.memmap(path, ARRAYS[name], "r").view(np.ndarray)


@dataclass(frozen=True)
class Holdout:
    fraction: float
    seed: int
    held: bool
    """Which side of the split this is."""

    def choose(self, total: int) -> np.ndarray:
        count = min(max(round(total * self.fraction), 1), total - 1)
        # RandomState, because NumPy promises that its stream never changes.
        order = np.random.RandomState(self.seed % 2**32).permutation(total)
        return np.sort(order[:count] if self.held else order[count:])


class StoredExamples:
    """The `Examples` of several sources, one after another."""

    def __init__(self, parts: Sequence[CachedSource], holdout: Holdout | None = None) -> None:
        self._parts = tuple(parts)
        self._holdout = holdout
        self._arrays = [{name: part.array(name) for name in ARRAYS} for part in parts]
        self._starts = np.cumsum([0, *(len(arrays["index"]) for arrays in self._arrays)])
        self._chosen = holdout.choose(int(self._starts[-1])) if holdout else None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredExamples, (self._parts, self._holdout)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._chosen is None else len(self._chosen)

    def _column(self, name: str, dtype: Any = np.int64) -> np.ndarray:
        column = np.concatenate([arrays["index"][name] for arrays in self._arrays], dtype=dtype)
        return column if self._chosen is None else column[self._chosen]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return self._column("length")

    @functools.cached_property
    def label_counts(self) -> np.ndarray:
        return self._column("labels")

    @functools.cached_property
    def patches(self) -> np.ndarray:
        return self._column("patches")

    @property
    def highest_tokens(self) -> np.ndarray:
        return self._column("highest_token")

    @property
    def highest_labels(self) -> np.ndarray:
        return self._column("highest_label")

    @functools.cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._column("digest", "<u8").tobytes())

    def _find(self, index: int) -> tuple[CachedSource, dict[str, np.ndarray], Any]:
        index = range(len(self))[index]
        if self._chosen is not None:
            index = int(self._chosen[index])
        at = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._parts[at], self._arrays[at], self._arrays[at]["index"][index - self._starts[at]]

    def row(self, index: int) -> int:
        """Which row of the data the example is from, counting from 0 through all sources."""
        part, _, entry = self._find(index)
        return part.first_row + int(entry["row"])

    def __getitem__(self, index: int) -> Example:
        part, arrays, entry = self._find(index)
        tokens = slice(entry["start"], entry["start"] + entry["length"])
        ids = arrays["ids"][tokens].astype(np.int64)
        head, media = _unpack(part, arrays, entry)
        return Example(
            ids,
            np.where(arrays["learned"][tokens], ids, IGNORE),
            media[: head.get("shown")],
            _where(part, entry),
        )

    def prompt(self, index: int) -> Prompt | None:
        part, arrays, entry = self._find(index)
        head, media = _unpack(part, arrays, entry)
        if "question" not in head:
            return None
        shared, rest, count, question, references, openers, reasoning = head["question"]
        ids = np.concatenate([arrays["ids"][entry["start"] : entry["start"] + shared], np.array(rest, np.int64)])
        return Prompt(ids, media[:count], _where(part, entry), question, tuple(references), tuple(openers), reasoning)


def _where(part: CachedSource, entry: Any) -> str:
    return f"{part.places[entry['file']]} {entry['position']}"


def _unpack(part: CachedSource, arrays: dict[str, np.ndarray], entry: Any) -> tuple[dict[str, Any], tuple[Media, ...]]:
    if not entry["extra_length"]:
        return {}, ()
    extra = arrays["extras"][entry["extra_start"] : entry["extra_start"] + entry["extra_length"]].tobytes()
    line, _, blobs = extra.partition(b"\n")
    head = json.loads(line)
    media = []
    for kind, name, is_frames, entries in head["media"]:
        sources = tuple(
            os.path.join(part.folder.parent, one) if isinstance(one, str) else blobs[one[0] : one[1]] for one in entries
        )
        media.append(Media(kind, sources if is_frames else sources[0], name))
    return head, tuple(media)
