"""Sends prepared examples from rank 0 to the nodes that can't see its cache."""

import functools
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import torch

from ...runtime import console, ranks
from ..types import writing_to_cache
from . import entries

_BLOCK = 32 * 2**20


def share(root: Path, name: str) -> None:
    """Afterwards every rank has the folder `name` under its own `root`."""
    folder = root / name
    places, stamps = zip(*ranks.gather(((socket.gethostname(), str(root)), _stamp_of(folder))), strict=True)
    # Rank 0 has checked its copy. Any other is read once, by the first rank that has it.
    is_mine = places.index(places[ranks.rank()]) == ranks.rank() and stamps[ranks.rank()] != stamps[0]
    lacks = is_mine and not entries.is_whole(folder)
    answers = ranks.gather((lacks, lacks and folder.exists()))
    for rank, (_, damaged) in enumerate(answers):
        if damaged:
            console.warn(f"the data cache in {places[rank][1]} on {places[rank][0]} is damaged, so it is sent again.")
    if receivers := [rank for rank, (lacking, _) in enumerate(answers) if lacking]:
        files = ranks.on_main(lambda: _listing(root, name))
        ranks.together(functools.partial(_copy, root, name, files, receivers))


def _stamp_of(folder: Path) -> tuple[int, int] | None:
    """The same on all nodes that see one folder on a shared file system."""
    try:
        stat = (folder / "meta.json").stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns


def _listing(root: Path, name: str) -> list[tuple[str, int]]:
    downloads = {Path(path) for path in entries.media_files(root / name) if path.startswith(f"{root}{os.sep}")}
    paths = [*sorted(filter(Path.is_file, downloads)), *(root / name).iterdir()]
    return [(str(path.relative_to(root)), path.stat().st_size) for path in paths]


def _copy(root: Path, name: str, files: list[tuple[str, int]], receivers: list[int]) -> None:
    if ranks.rank() == 0:
        for relative, _ in files:
            with (root / relative).open("rb") as file:
                while block := file.read(_BLOCK):
                    ranks.send(torch.frombuffer(bytearray(block), dtype=torch.uint8), *receivers)
    elif ranks.rank() in receivers:
        _receive(root, name, files)


def _receive(root: Path, name: str, files: list[tuple[str, int]]) -> None:
    def blocks() -> Iterator[torch.Tensor]:
        for length in (min(_BLOCK, size - start) for _, size in files for start in range(0, size, _BLOCK)):
            ranks.receive(block := torch.empty(length, dtype=torch.uint8, device="cpu"), 0)
            yield block

    incoming = blocks()
    try:
        with writing_to_cache(f"{root} on {socket.gethostname()}"), entries.scratch_folder(root) as scratch:
            for relative, size in files:
                with (path := scratch / Path(relative).name).open("wb") as file:
                    while file.tell() < size:
                        file.write(next(incoming).numpy().data)
                if Path(relative).parts[0] != name:
                    (root / relative).parent.mkdir(parents=True, exist_ok=True)
                    path.replace(root / relative)
            entries.publish(scratch, root / name)
    finally:
        for _ in incoming:  # After a failure rank 0 is still sending, and would wait for ever.
            pass
