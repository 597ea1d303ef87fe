"""Tensors that are read and written a few rows at a time, so that none has to be whole in memory."""

import errno
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import _TYPES

from ..runtime import activity
from ..runtime.errors import UserError
from ..runtime.region import Box, Region

BLOCK_BYTES = 32 * 2**20
_DTYPES: dict[str, Any] = _TYPES | {"F8_E8M0": torch.float8_e8m0fnu}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that is somewhere else: in a file, on other ranks, or still to be computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], torch.Tensor]
    """Rows `start` to `stop`, on the host. A scalar has one row."""

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> torch.Tensor:
        return self.read(0, self.rows).reshape(self.shape)

    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[torch.Tensor]:
        step, stop = max(1, BLOCK_BYTES * self.rows // max(self.nbytes, 1)), self.rows if stop is None else stop
        for top in range(start, stop, step):
            yield self.read(top, min(top + step, stop))

    def box(self, box: Box) -> "Stored":
        shape, top = tuple(side.stop - side.start for side in box), box[0].start

        def read(start: int, stop: int) -> torch.Tensor:
            if shape[1:] == self.shape[1:]:
                return self.read(top + start, top + stop)
            return torch.cat([rows[:, *box[1:]].clone() for rows in self.blocks(top + start, top + stop)])

        return Stored(shape, self.dtype, read) if self.shape else self

    def part(self, region: Region) -> torch.Tensor:
        """The local tensor of the rank that holds `region`."""
        boxes = [(corner(own), self.box(whole)) for whole, own in region.boxes()]
        if not math.prod(region.shape):
            return torch.empty(region.shape, dtype=self.dtype, device="cpu")
        return joined(boxes).read(0, region.shape[0])

    def to(self, dtype: torch.dtype | None) -> "Stored":
        """In another floating-point type. Integers stay as they are."""
        if dtype is None or dtype == self.dtype or not (self.dtype.is_floating_point and dtype.is_floating_point):
            return self
        return Stored(self.shape, dtype, lambda start, stop: self.read(start, stop).to(dtype))


def held(tensor: torch.Tensor) -> Stored:
    rows = torch.atleast_1d(tensor.detach())
    return Stored(tuple(tensor.shape), tensor.dtype, lambda start, stop: rows[start:stop].cpu())


def corner(box: Box) -> tuple[int, ...]:
    return tuple(side.start for side in box)


def joined(boxes: Sequence[tuple[Sequence[int], Stored]]) -> Stored:
    """One tensor from boxes that fill it, each given with the index of its first element."""
    first = boxes[0][1]
    if len(boxes) == 1:
        return first
    shape = tuple(max(at[dim] + box.shape[dim] for at, box in boxes) for dim in range(len(first.shape)))

    def read(start: int, stop: int) -> torch.Tensor:
        rows = torch.empty(stop - start, *shape[1:], dtype=first.dtype, device="cpu")
        for (top, *rest), box in boxes:
            if (low := max(start, top)) < (high := min(stop, top + box.rows)):
                values = box.read(low - top, high - top)
                if values.shape == rows.shape:
                    return values
                sides = (slice(at, at + size) for at, size in zip(rest, box.shape[1:], strict=True))
                rows[low - start : high - start, *sides] = values
        return rows

    return Stored(shape, first.dtype, read)


def computed(
    outputs: Mapping[Any, torch.Tensor], compute: Callable[[], Mapping[Any, torch.Tensor]], latest: dict
) -> dict[Any, Stored]:
    """Tensors that come out of one computation, shaped like `outputs`.

    Computations that share `latest` keep only the newest result between them.
    """

    def stored(name: Any) -> Stored:
        def read(start: int, stop: int) -> torch.Tensor:
            if compute not in latest:
                latest.clear()
                latest[compute] = compute()
            return torch.atleast_1d(latest[compute][name])[start:stop].to(outputs[name].dtype)

        return Stored(tuple(outputs[name].shape), outputs[name].dtype, read)

    return {name: stored(name) for name in outputs}


def as_bytes(tensor: torch.Tensor) -> Any:
    """A host tensor's memory. A contiguous tensor is not copied."""
    if not tensor.numel():
        return bytearray()
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def open_safetensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors and metadata.

    Rows are read with plain reads: a memory map is slow on cluster file systems, and its pages count
    against the job.
    """
    try:
        with safe_open(path, "pt"):  # checks the header against the file
            pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} can't be read as safetensors: {error}") from None
    metadata = header.pop("__metadata__", None) or {}

    def stored(name: str, entry: dict[str, Any]) -> Stored:
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} is quantized ({entry['dtype']}). Use the unquantized model.")
        shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]

        def read(start: int, stop: int) -> torch.Tensor:
            rows = torch.empty(stop - start, *shape[1:], dtype=dtype, device="cpu")
            with path.open("rb") as file:
                file.seek(8 + length + entry["data_offsets"][0] + start * math.prod(shape[1:]) * dtype.itemsize)
                if file.readinto(as_bytes(rows)) != rows.nbytes:
                    raise UserError(f"{path} ends in the middle of {name}.")
            activity.note()
            return rows

        return Stored(shape, dtype, read)

    return {name: stored(name, entry) for name, entry in header.items()}, metadata


def write_safetensors(
    path: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Write a file block by block and flush it to disk. Returns its size and checksum.

    The safetensors library wants all of a file's tensors in memory at once.
    """
    # Wide types first, as the library does, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Any]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            yield from map(as_bytes, tensor.blocks())

    return write_file(path, chunks())


def write_file(path: Path, chunks: Iterator[Any] | Sequence[bytes]) -> dict[str, Any]:
    """Write a file and flush it to disk. Returns its size and checksum."""
    digest = xxhash.xxh3_64()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
            activity.note()
        file.flush()
        os.fsync(file.fileno())
        return {"size": file.tell(), "xxh3_64": digest.hexdigest()}


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(2**20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            activity.note()
    return digest.hexdigest()


def flush_folder(folder: Path) -> None:
    """Make a folder's new names survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts can't
            raise
    finally:
        os.close(descriptor)
