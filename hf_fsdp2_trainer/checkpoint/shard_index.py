"""`shards.json`: which file holds which rows, so that a rank opens only the files that it reads.

Tensors that are cut alike share one entry. So the index, and what each rank sends for it, grow with the kinds of
tensor and not with their number.
"""

import functools
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..runtime.errors import Failure
from ..runtime.region import Region
from ..weights.stored import Stored, corner, joined, open_safetensors

INDEX = "shards.json"

Shape = tuple[int, ...]
Place = tuple[str, Shape, Shape]
"""A box of a tensor: its file, its first element and its shape."""


class CutAlike(NamedTuple):
    """Tensors of which one rank holds the same boxes."""

    names: bytes
    """Compressed JSON. Most ranks send the same, which is then read once."""
    shape: Shape
    dtype: str
    boxes: list[Place]


def shard_name(rank: int, number: int) -> str:
    """The file with a rank's first box of each tensor, or its second, and so on."""
    return f"shard-{rank:05}{f'-{number}' if number else ''}.safetensors"


def groups_of(pieces: Mapping[str, tuple[Shape, torch.dtype, Region]], rank: int) -> list[CutAlike]:
    alike = defaultdict(list)
    for name, kind in pieces.items():
        alike[kind].append(name)
    groups = []
    for (shape, dtype, region), names in alike.items():
        boxes = [
            (shard_name(rank, number), corner(whole), tuple(side.stop - side.start for side in whole))
            for number, (whole, _) in enumerate(region.boxes())
        ]
        groups.append(CutAlike(zlib.compress(json.dumps(names).encode()), shape, str(dtype).partition(".")[2], boxes))
    return groups


def merged(groups: list[CutAlike]) -> bytes:
    """The index, from the groups of all ranks. They must add up to each tensor."""
    boxes: dict[tuple[bytes, Shape, str], list[Place]] = defaultdict(list)
    for group in groups:
        boxes[group[:3]] += group.boxes
    entries = []
    written: Counter[tuple[str, Shape]] = Counter()
    for (packed, shape, dtype), places in boxes.items():
        names, count = json.loads(zlib.decompress(packed)), sum(math.prod(sides) for _, _, sides in places)
        written.update({(name, shape): count for name in names})
        entries.append({"tensors": names, "shape": shape, "dtype": dtype, "boxes": places})
    for (name, shape), count in written.items():
        if count != math.prod(shape):
            raise Failure(f"the ranks disagree on {name}: they hold {count} of its {math.prod(shape)} elements")
    return json.dumps([entry for entry in entries if entry["boxes"]], separators=(",", ":")).encode()


def indexed_tensors(folder: Path) -> dict[str, Stored]:
    """A file's header is read when its first row is."""
    opened = functools.cache(lambda file: open_safetensors(folder / file)[0])
    entries = json.loads((folder / INDEX).read_bytes())
    entries_of = defaultdict(list)
    for number, entry in enumerate(entries):
        for name in entry["tensors"]:
            entries_of[name].append(number)

    @functools.lru_cache(maxsize=1024)
    def overlapping(number: int, start: int, stop: int) -> list[Place]:
        return [box for box in entries[number]["boxes"] if box[1][0] < stop and start < box[1][0] + box[2][0]]

    def reader(name: str, first: dict[str, Any]) -> Callable[[int, int], torch.Tensor]:
        def read(start: int, stop: int) -> torch.Tensor:
            boxes = [box for number in entries_of[name] for box in overlapping(number, start, stop)]
            if not boxes:
                return torch.empty(0, *first["shape"][1:], dtype=getattr(torch, first["dtype"]), device="cpu")
            top = min(at[0] for _, at, _ in boxes)
            rows = joined([((at[0] - top, *at[1:]), opened(file)[name]) for file, at, _ in boxes])
            return rows.read(start - top, stop - top)

        return read

    firsts = {name: entries[numbers[0]] for name, numbers in entries_of.items()}
    return {
        name: Stored(tuple(first["shape"]), getattr(torch, first["dtype"]), reader(name, first))
        for name, first in firsts.items()
    }
