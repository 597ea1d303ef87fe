"""Sends prepared examples from rank 0 to the nodes that can't see its cache."""

import functools
import os
import shutil
import socket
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
    def blocks_of(size: int) -> list[int]:
        return [min(_BLOCK, size - start) for start in range(0, size, _BLOCK)]

    def next_block() -> torch.Tensor:
        tensor = torch.empty(next(sizes), dtype=torch.uint8, device="cpu")
        dist.recv(tensor, 0, group=ranks.host_group())
        return tensor

    sizes = iter([block for _, size in files for block in blocks_of(size)])
    scratch = None
    try:
        scratch = entries.scratch_folder(root)
        for relative, size in files:
            path = scratch / Path(relative).name
            with path.open("wb") as file:
                for _ in blocks_of(size):
                    file.write(next_block().numpy().data)
            if Path(relative).parts[0] != name:
                (root / relative).parent.mkdir(parents=True, exist_ok=True)
                path.replace(root / relative)
        entries.publish(scratch, root / name)
    except OSError as error:
        for size in sizes:  # Rank 0 is still sending, and would wait for ever.
            dist.recv(torch.empty(size, dtype=torch.uint8, device="cpu"), 0, group=ranks.host_group())
        raise UserError(
            f"The data cache {root} can't be written on {socket.gethostname()}: {error.strerror}. "
            "Set data.cache_dir to another folder."
        ) from None
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
