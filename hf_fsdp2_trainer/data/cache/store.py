"""Examples on disk, as flat arrays that are appended to while preparing and memory-mapped while training."""

import functools
import itertools
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..read.shares import Shares
from ..read.values import shared_length
from ..types import IGNORE, Example, Media, Prompt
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
        ("chosen_length", "<i4"),
        ("chosen_labels", "<i4"),
        ("shared_length", "<i4"),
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

    def add(self, example: EncodedExample, row: int, file: int, position: int, root: Path) -> None:
        extra = _pack(example, root) if example.media or example.questions else b""
        ids = np.array(example.ids, ARRAYS["ids"])
        digest = xxhash.xxh3_64(ids.tobytes() + example.learned)
        for media in example.media:
            for source in media.files:
                digest.update(source if isinstance(source, bytes) else _sample_of(source))
        counts = len(example.ids), example.learned.count(1), example.patches
        place = len(self.extras), len(extra), row, file, position
        highest = ids.max(), ids[np.frombuffer(example.learned, bool)].max()
        pair = example.chosen_length, example.learned.count(1, 0, example.chosen_length), example.shared_length
        self.entries.append((len(self.learned), *counts, *place, digest.intdigest(), *highest, *pair))
        self.ids += ids.tobytes()
        self.learned += example.learned
        self.extras += extra


def _sample_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return b"%d " % os.fstat(file.fileno()).st_size + file.read(2**16)


def _pack(example: EncodedExample, root: Path) -> bytes:
    """A line of JSON, then the embedded files. Downloads are named from the cache's root, which can move."""
    blobs = bytearray()

    def source_entry(source: str | bytes) -> Any:
        if isinstance(source, str):
            return source.removeprefix(f"{root}{os.sep}")
        blobs.extend(source)
        return [len(blobs) - len(source), len(blobs)]

    media = max([example.media, *(each.media for each in example.questions)], key=len)  # Each starts with shorter ones.
    head: dict[str, Any] = {
        "media": [
            [one.kind, one.name, isinstance(one.source, tuple), [source_entry(s) for s in one.files]] for one in media
        ],
        "shown": len(example.media),
    }
    for question in example.questions:
        ids = question.input_ids.tolist()
        shared = shared_length(ids, example.ids)
        answer = question.references, question.openers, question.reasoning_tokens, question.turn, question.calls
        head.setdefault("questions", []).append([shared, ids[shared:], len(question.media), question.question, *answer])
    return json.dumps(head).encode() + b"\n" + blobs


@dataclass(eq=False)
class ExampleArrays(ABC):
    """The examples of some rows of one source."""

    places: list[str]
    rows: int
    index: np.ndarray
    ids: np.ndarray
    learned: np.ndarray
    extras: np.ndarray

    @abstractmethod
    def _file(self, name: str) -> str | bytes:
        """For an absolute path, or the name of a download."""

    def unpack(self, entry: Any) -> tuple[dict[str, Any], tuple[Media, ...], str]:
        """What `_pack` wrote, and the example's place in its file."""
        extra = self.extras[entry["extra_start"] : entry["extra_start"] + entry["extra_length"]].tobytes()
        line, _, blobs = extra.partition(b"\n")
        head = json.loads(line) if line else {}
        media = []
        for kind, name, is_frames, files in head.get("media", ()):
            sources = [self._file(one) if isinstance(one, str) else blobs[slice(*one)] for one in files]
            media.append(Media(kind, tuple(sources) if is_frames else sources[0], name))
        return head, tuple(media), f"{self.places[entry['file']]} {entry['position']}"


class CachedSource(ExampleArrays):
    """A whole source, memory-mapped."""

    def __init__(self, folder: Path, places: list[str], rows: int) -> None:
        self.folder = folder
        super().__init__(places, rows, *map(self._mapped, ARRAYS))

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedSource, (self.folder, self.places, self.rows)

    def _mapped(self, name: str) -> np.ndarray:
        path = self.folder / f"{name}.bin"
        return np.memmap(path, ARRAYS[name], "r").view(np.ndarray) if path.stat().st_size else np.empty(0, ARRAYS[name])

    def _file(self, name: str) -> str:
        return str(self.folder.parent / name)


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
    """The tokenised rows of several sources in file order. Cheap to pickle, if they are in the cache."""

    def __init__(
        self, parts: Sequence[ExampleArrays], holdout: Holdout | None = None, shares: Shares | None = None
    ) -> None:
        self._parts = tuple(parts)
        self._holdout = holdout
        self.shares = shares
        """Of the parts in training, if they have weights."""
        self._starts = np.cumsum([0, *(len(part.index) for part in parts)])
        self._chosen = holdout.choose(int(self._starts[-1])) if holdout else None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredExamples, (self._parts, self._holdout, self.shares)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._chosen is None else len(self._chosen)

    @property
    def spans(self) -> list[range]:
        """The examples of each part."""
        edges = self._starts if self._chosen is None else np.searchsorted(self._chosen, self._starts)
        return list(itertools.starmap(range, itertools.pairwise(edges.tolist())))

    @property
    def mean_length(self) -> float:
        """Of an example in a step."""
        if self.shares is None:
            return float(self.lengths.mean())
        means = [self.lengths[span.start : span.stop].mean() for span in self.spans]
        return float(np.dot(means, list(map(float, self.shares.fractions))))

    def column(self, name: str, dtype: Any = np.int64) -> np.ndarray:
        """One field of `INDEX`, for each example."""
        column = np.concatenate([part.index[name] for part in self._parts], dtype=dtype)
        return column if self._chosen is None else column[self._chosen]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return self.column("length")

    @functools.cached_property
    def label_counts(self) -> np.ndarray:
        """Never 0. An example's first position does not count."""
        return self.column("labels")

    @functools.cached_property
    def patches(self) -> np.ndarray:
        """What the vision tower sees of each example."""
        return self.column("patches")

    @functools.cached_property
    def chosen_lengths(self) -> np.ndarray:
        """The part of a pair's length that is its prompt and chosen answer. This and the next two are 0 for others."""
        return self.column("chosen_length")

    @functools.cached_property
    def chosen_labels(self) -> np.ndarray:
        return self.column("chosen_labels")

    @functools.cached_property
    def shared_lengths(self) -> np.ndarray:
        """How far a pair's two sequences start alike."""
        return self.column("shared_length")

    @property
    def are_pairs(self) -> bool:
        return bool(self.chosen_lengths.any())

    @property
    def longest_sequences(self) -> np.ndarray:
        """What `max_length` bounds: an example's length, or that of a pair's prompt with its longer answer."""
        return np.maximum(self.chosen_lengths, self.lengths - self.chosen_lengths)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content: the same on any machine, wherever the files lie."""
        return xxhash.xxh3_128_hexdigest(self.column("digest", "<u8").tobytes())

    def _find(self, index: int) -> tuple[ExampleArrays, Any]:
        index = range(len(self))[index]
        if self._chosen is not None:
            index = int(self._chosen[index])
        at = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._parts[at], self._parts[at].index[index - self._starts[at]]

    def row(self, index: int) -> int:
        """Which row of the data the example is from, counting from 0 through all sources."""
        part, entry = self._find(index)
        return sum(before.rows for before in self._parts[: self._parts.index(part)]) + int(entry["row"])

    def __getitem__(self, index: int) -> Example:
        part, entry = self._find(index)
        head, media, where = part.unpack(entry)
        tokens = slice(entry["start"], entry["start"] + entry["length"])
        ids = part.ids[tokens].astype(np.int64)
        labels = np.where(part.learned[tokens], ids, IGNORE)
        return Example(ids, labels, media[: head.get("shown")], where, int(entry["chosen_length"]))

    def prompts(self, index: int) -> list[Prompt]:
        """For evaluation data, by `data.eval_turns`. A row such as plain text has none."""
        part, entry = self._find(index)
        head, media, where = part.unpack(entry)
        prompts = []
        for shared, rest, count, question, references, openers, *more in head.get("questions", ()):
            ids = np.concatenate([part.ids[entry["start"] : entry["start"] + shared], np.array(rest, np.int64)])
            prompts.append(Prompt(ids, media[:count], where, question, tuple(references), tuple(openers), *more))
        return prompts

    def prompt(self, index: int) -> Prompt | None:
        """The row's last."""
        return next(reversed(self.prompts(index)), None)

    def first_prompts(self, count: int, without: Container[int] = ()) -> list[Prompt]:
        rows = (self.prompts(index) for index in range(len(self)) if index not in without)
        return list(itertools.islice(itertools.chain.from_iterable(rows), count))
