"""Writing a checkpoint through torch.distributed.checkpoint, while training goes on.

The planner and the writer are ours. The stock ones use pickle, or copy a rank's whole file in memory once
more, and neither computes checksums.
"""

import errno
import json
import math
import shutil
import socket
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from ..weights.model_files import Files, to_json
from ..weights.shards import local, replica, span
from ..weights.stored import flush_folder, held, write_file, write_safetensors
from .format import FORMAT_VERSION, MANIFEST, OFFSETS, SHARDING_INFO


@dataclass
class Piece:
    """The rows of one tensor that this rank writes."""

    rows: torch.Tensor
    start: int
    shape: torch.Size
    """Of the whole tensor."""


def own_pieces(tensors: Mapping[str, torch.Tensor]) -> dict[str, Piece]:
    """This rank's share. Ranks that hold the same rows take turns."""
    pieces = {}
    for index, name in enumerate(sorted(tensors)):
        tensor = tensors[name]
        (start, stop), (turn, turns) = span(tensor), replica(tensor)
        if index % turns == turn and (stop > start or (start == 0 and ranks.rank() < turns)):
            pieces[name] = Piece(local(tensor) if tensor.ndim else tensor.detach(), start, tensor.shape)
    return pieces


class _Planner(dcp.SavePlanner):
    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        self.pieces: dict[str, Piece] = state_dict

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, piece in self.pieces.items():
            offsets = torch.Size([piece.start if axis == 0 else 0 for axis in range(len(piece.shape))])
            chunk = dcp.ChunkStorageMetadata(offsets, piece.rows.shape)
            data = TensorWriteData(chunk, TensorProperties(piece.rows.dtype), piece.shape)
            items.append(dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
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

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self.pieces[write_item.index.fqn].rows


class _Storage(dcp.StorageWriter):
    """One safetensors file for each rank. Rank 0 then adds the small files and the manifest, and commits."""

    def __init__(self, folder: Path, files: Callable[[], Files], commit: Callable[[], None]) -> None:
        self.folder, self.files, self.commit = folder, files, commit

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if is_coordinator:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future:
        name = f"shard-{ranks.rank():05}.safetensors"
        tensors = {item.index.fqn: held(planner.resolve_data(item)) for item in plan.items}
        places = {item.index.fqn: {OFFSETS: item.index.offset} for item in plan.items}
        done: Future = Future()
        done.set_result([(name, write_safetensors(self.folder / name, tensors, {SHARDING_INFO: json.dumps(places)}))])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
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
        mine = sum(piece.rows.nbytes for piece in pieces.values())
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
    ) -> None:
        """Write to `folder`, then `commit` on rank 0. Without `copy`, `wait` before the next step."""
        assert self._thread is None
        if copy:
            for piece in pieces.values():
                piece.rows = piece.rows.to("cpu", copy=True)
        self._thread = threading.Thread(target=self._write, args=(pieces, _Storage(folder, files, commit)), daemon=True)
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
                del piece.rows  # at once, whoever still refers to the pieces
        if self._problem and ranks.rank() == 0:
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
