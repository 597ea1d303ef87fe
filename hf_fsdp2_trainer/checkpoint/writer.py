"""Writing a checkpoint through torch.distributed.checkpoint, while training goes on.

The planner and the writer are ours. The stock ones use pickle, or copy a rank's whole file in memory once
more, and neither computes checksums.
"""

import contextlib
import errno
import json
import math
import shutil
import socket
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.futures import Future

from ..runtime import ranks
from ..runtime.console import size, warn
from ..runtime.errors import Failure
from ..runtime.host_memory import available_bytes
from ..runtime.region import Region, local
from ..weights.model_files import Files, to_json
from ..weights.stored import corner, flush_folder, held, write_file, write_safetensors
from .format import FORMAT_VERSION, MANIFEST, OFFSETS, SHARDING_INFO


class Piece:
    """This rank's part of one tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.values, self.region, self.shape = local(tensor), Region.of(tensor), tensor.shape


def own_pieces(tensors: Mapping[str, torch.Tensor]) -> dict[str, Piece]:
    """This rank's share. Replicas take turns."""
    pieces = enumerate((name, Piece(tensors[name])) for name in sorted(tensors))
    return {name: piece for turn, (name, piece) in pieces if turn % piece.region.replicas == piece.region.replica}


class _Planner(dcp.SavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.pieces: dict[str, Piece] = state_dict

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, piece in self.pieces.items():
            for number, (whole, own) in enumerate(piece.region.boxes()):
                dims = len(piece.shape)
                offsets, sizes = torch.Size(corner(whole)[:dims]), piece.values[own].shape[:dims]
                chunk = dcp.ChunkStorageMetadata(offsets, sizes)
                data = TensorWriteData(chunk, TensorProperties(piece.values.dtype), piece.shape)
                items.append(dcp.WriteItem(MetadataIndex(name, offsets, number), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[Any]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        """Checks that each element is written once. The stock check takes the square of the ranks."""
        written: Counter[tuple[str, int]] = Counter()
        for item in (item for plan in all_plans for item in plan.items):
            written[item.index.fqn, math.prod(item.tensor_data.size)] += math.prod(item.tensor_data.chunk.sizes)
        for (name, whole), count in written.items():
            if count != whole:
                raise Failure(f"the ranks disagree on {name}: they hold {count} of its {whole} elements")
        return all_plans, dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: Any) -> torch.Tensor:
        piece = self.pieces[write_item.index.fqn]
        _, own = list(piece.region.boxes())[write_item.index.index]
        return piece.values[own if piece.shape else 0]


class _Storage(dcp.StorageWriter):
    """Each rank writes safetensors. Rank 0 then adds the small files and the manifest, and commits.

    A file holds one box of each tensor, so a rank whose region is several boxes writes several files.
    """

    def __init__(
        self, folder: Path, files: Callable[[], Files], commit: Callable[[], None], guard: Callable[[], None]
    ) -> None:
        self.folder, self.files, self.commit, self.guard = folder, files, commit, guard

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self.guard()
        if is_coordinator:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future:
        self.guard()
        written = []
        for number in sorted({0, *(item.index.index or 0 for item in plan.items)}):
            name = f"shard-{ranks.rank():05}{f'-{number}' if number else ''}.safetensors"
            items = [item for item in plan.items if item.index.index == number]
            tensors = {item.index.fqn: held(planner.resolve_data(item)) for item in items}
            places = json.dumps({item.index.fqn: {OFFSETS: item.index.offset} for item in items})
            written.append((name, write_safetensors(self.folder / name, tensors, {SHARDING_INFO: places})))
        done: Future = Future()
        done.set_result(written)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        self.guard()
        files = dict(entry for theirs in results for entry in theirs)
        files |= {name: write_file(self.folder / name, [text]) for name, text in self.files().items()}
        write_file(self.folder / MANIFEST, [to_json({"format_version": FORMAT_VERSION, "files": files})])
        for folder in {(self.folder / name).parent for name in files}:
            flush_folder(folder)
        self.commit()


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
        storage = _Storage(folder, files, commit, guard)
        self._thread = threading.Thread(target=self._write, args=(pieces, storage), daemon=True)
        self._thread.start()

    def _write(self, pieces: dict[str, Piece], writer: _Storage) -> None:
        try:
            dcp.save(pieces, storage_writer=writer, planner=_Planner(), process_group=self._group)
        except dcp.CheckpointException as failed:
            self._problem = _reason(next(iter(failed.failures.values()))[0])
        except Exception as error:
            self._problem = _reason(error)
        finally:
            for piece in pieces.values():
                del piece.values  # at once, whoever still refers to the pieces
        if self._problem and ranks.rank() == 0:
            with contextlib.suppress(Failure):
                writer.guard()
                shutil.rmtree(writer.folder, ignore_errors=True)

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


def _reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({error.strerror})"
    return str(error)
