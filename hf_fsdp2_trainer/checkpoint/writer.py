"""Writing a checkpoint while training goes on.

torch.distributed.checkpoint reads the files. Its own writers use pickle, or copy a rank's whole file in memory
once more, and neither computes checksums.
"""

import contextlib
import errno
import json
import shutil
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import ranks
from ..runtime.console import size, warn
from ..runtime.errors import Failure
from ..runtime.host_memory import available_bytes
from ..runtime.region import Region, local
from ..weights.model_files import Files, to_json
from ..weights.stored import Stored, corner, flush_folder, held, write_file, write_safetensors
from .format import FORMAT_VERSION, MANIFEST, OFFSETS, RUN, SHARDING_INFO
from .shard_index import INDEX, CutAlike, groups_of, merged, shard_name


class Piece:
    """This rank's part of one tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.values, self.region, self.shape = local(tensor), Region.of(tensor), tensor.shape


def own_pieces(tensors: Mapping[str, torch.Tensor]) -> dict[str, Piece]:
    """This rank's share. Replicas take turns, but for scalars, which a resume would then seek in every file."""
    pieces = enumerate((name, Piece(tensors[name])) for name in sorted(tensors))
    return {
        name: piece
        for turn, (name, piece) in pieces
        if (turn % piece.region.replicas if piece.shape else 0) == piece.region.replica
    }


def _write_shards(folder: Path, pieces: Mapping[str, Piece]) -> tuple[dict[str, Any], list[CutAlike], int]:
    """The manifest's entries, the index's, and the oldest format that has such pieces.

    A file holds one box of each tensor, so a rank whose region is several boxes writes several files.
    """
    tensors: dict[str, dict[str, Stored]] = defaultdict(dict, {shard_name(ranks.rank(), 0): {}})
    places: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, piece in pieces.items():
        for number, (whole, own) in enumerate(piece.region.boxes()):
            file = shard_name(ranks.rank(), number)
            tensors[file][name] = held(piece.values[own if piece.shape else 0])
            places[file][name] = {OFFSETS: corner(whole) if piece.shape else ()}
    entries = {
        file: write_safetensors(folder / file, boxes, {SHARDING_INFO: json.dumps(places[file])})
        for file, boxes in tensors.items()
    }
    held_here = {name: (tuple(piece.shape), piece.values.dtype, piece.region) for name, piece in pieces.items()}
    # A reader of format 1 would take a box for whole rows.
    in_rows = all(parts == 1 for piece in pieces.values() for parts in piece.region.parts[1:])
    return entries, groups_of(held_here, ranks.rank()), 1 if in_rows else FORMAT_VERSION


def _write_rest(folder: Path, shards: list[Any], files: Files) -> None:
    """The small files and the manifest, once each element is known to be in one shard."""
    entries = {file: entry for theirs, *_ in shards for file, entry in theirs.items()}
    files = files | {INDEX: merged([group for _, groups, _ in shards for group in groups])}
    if (version := max(version for *_, version in shards)) > 1:
        files[RUN] = to_json(json.loads(files[RUN]) | {"format_version": version})
    entries |= {name: write_file(folder / name, [text]) for name, text in files.items()}
    write_file(folder / MANIFEST, [to_json({"format_version": version, "files": entries})])
    for parent in {(folder / name).parent for name in entries}:
        flush_folder(parent)


class CheckpointWriter:
    """Runs one save at a time on a thread. Making one is collective."""

    def __init__(self, timeout: float) -> None:
        # Collectives of two threads on one group would interleave differently on each rank.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._thread: threading.Thread | None = None
        self._problem: str | None = None
        self._warned = False

    def can_copy(self, pieces: Mapping[str, Piece], *, wanted: bool) -> bool:
        """Whether all ranks want a copy to write from, and every host has room for it. Collective."""
        mine = sum(piece.values.nbytes for piece in pieces.values())
        reports = ranks.gather((socket.gethostname(), mine, available_bytes(), wanted))
        if not all(report[3] for report in reports):
            return False
        needs: Counter[str] = Counter()
        for host, need, _, _ in reports:
            needs[host] += need
        for host, _, free, _ in reports:
            if needs[host] > 0.8 * free:
                if not self._warned:
                    warn(
                        f"training waits for each save: a copy to write in the background takes "
                        f"{size(needs[host])}, and {host} has {size(free)} of memory free."
                    )
                self._warned = True
                return False
        return True

    def start(
        self,
        folder: Path,
        pieces: dict[str, Piece],
        files: Callable[[], Files],
        commit: Callable[[], None],
        *,
        copy: bool,
        guard: Callable[[], None] = lambda: None,
    ) -> None:
        """Write to `folder`, then `commit` on rank 0. Without `copy`, `wait` before the next step.

        `guard` raises a `Failure` once the folder is no longer this job's to touch.
        """
        assert self._thread is None
        if copy:
            for piece in pieces.values():
                piece.values = piece.values.to("cpu", copy=True)

        def prepare(_: object) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

        def write_own() -> Any:
            guard()
            return _write_shards(folder, pieces)

        def finish(shards: list[Any]) -> None:
            guard()
            _write_rest(folder, shards, files())
            commit()

        def write() -> None:
            self._problem = self._stage(guard, prepare) or self._stage(write_own, finish)
            for piece in pieces.values():
                del piece.values  # at once, whoever still refers to the pieces
            if self._problem and ranks.rank() == 0:
                with contextlib.suppress(Failure):
                    guard()
                    shutil.rmtree(folder, ignore_errors=True)

        self._thread = threading.Thread(target=write, daemon=True)
        self._thread.start()

    def _stage(self, on_each: Callable[[], Any], then_on_main: Callable[[list[Any]], None]) -> str | None:
        """Rank 0 goes on with every rank's result. Returns the first problem, on all ranks."""
        outcomes: Any = [None] * ranks.world_size() if ranks.rank() == 0 else None

        def talk() -> str | None:
            dist.gather_object(_attempt(on_each), outcomes, dst=0, group=self._group)
            problem = [next((theirs for _, theirs in outcomes or () if theirs), None)]
            if outcomes and not problem[0]:
                problem[0] = _attempt(lambda: then_on_main([result for result, _ in outcomes]))[1]
            dist.broadcast_object_list(problem, src=0, group=self._group)
            return problem[0]

        theirs, lost_peer = _attempt(talk)
        return theirs or lost_peer

    @property
    def failed(self) -> bool:
        return self._problem is not None

    def wait(self) -> str | None:
        """Until the save has ended. Returns why it failed, which all ranks learn."""
        if self._thread is not None:
            self._thread.join()
        problem, self._problem, self._thread = self._problem, None, None
        return problem

    def close(self) -> None:
        if self._thread is None and dist.is_initialized():
            dist.destroy_process_group(self._group)


def _attempt(work: Callable[[], Any]) -> tuple[Any, str | None]:
    """The result, or why there is none."""
    try:
        return work(), None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return None, f"the disk is full ({error.strerror})"
        return None, str(error) or type(error).__name__
