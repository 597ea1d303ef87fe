"""Sends prepared examples from rank 0 to the nodes that can't see its cache."""

import functools
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from ...runtime import ranks
from ...runtime.errors import UserError
from . import entries

_BLOCK = 32 * 2**20


def share(root: Path, name: str) -> None:
    """Afterwards every rank has the folder `name` under its own `root`."""
    lacking = ranks.gather(None if entries.is_whole(root / name) else (socket.gethostname(), str(root)))
    receivers = sorted({lacking.index(place) for place in lacking if place is not None})
    if receivers:
        files = ranks.on_main(lambda: _listing(root, name))
        ranks.together(functools.partial(_copy, root, name, files, receivers))


def _listing(root: Path, name: str) -> list[tuple[str, int]]:
    downloads = {Path(path) for path in entries.media_files(root / name) if path.startswith(f"{root}{os.sep}")}
    paths = [*sorted(filter(Path.is_file, downloads)), *(root / name).iterdir()]
    return [(str(path.relative_to(root)), path.stat().st_size) for path in paths]


def _copy(root: Path, name: str, files: list[tuple[str, int]], receivers: list[int]) -> None:
    if ranks.rank() == 0:
        for relative, _ in files:
            with (root / relative).open("rb") as file:
                while block := file.read(_BLOCK):
                    tensor = torch.frombuffer(bytearray(block), dtype=torch.uint8)
                    for sent in [dist.isend(tensor, rank, group=ranks.host_group()) for rank in receivers]:
                        assert sent is not None
                        sent.wait()
    elif ranks.rank() in receivers:
        _receive(root, name, files)


def _receive(root: Path, name: str, files: list[tuple[str, int]]) -> None:
    def blocks() -> Iterator[torch.Tensor]:
        for length in (min(_BLOCK, size - start) for _, size in files for start in range(0, size, _BLOCK)):
            dist.recv(block := torch.empty(length, dtype=torch.uint8, device="cpu"), 0, group=ranks.host_group())
            yield block

    incoming = blocks()
    try:
        with entries.scratch_folder(root) as scratch:
            for relative, size in files:
                with (path := scratch / Path(relative).name).open("wb") as file:
                    while file.tell() < size:
                        file.write(next(incoming).numpy().data)
                if Path(relative).parts[0] != name:
                    (root / relative).parent.mkdir(parents=True, exist_ok=True)
                    path.replace(root / relative)
            entries.publish(scratch, root / name)
    except OSError as error:
        for _ in incoming:  # Rank 0 is still sending, and would wait for ever.
            pass
        raise UserError(
            f"The data cache {root} can't be written on {socket.gethostname()}: {error.strerror}. "
            "Set data.cache_dir to another folder."
        ) from None
