"""A run's output folder: who may write to it, and which checkpoints it keeps.

Every change is one rename, so a kill at any moment leaves nothing to clean up by hand. Names that start with
an underscore are not pushed to the Hub.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from filelock import SoftFileLease

from ..runtime import ranks
from ..runtime.console import size, warn
from ..runtime.errors import Failure, UserError
from ..weights.exporter import holds_model
from ..weights.model_files import to_json
from ..weights.stored import flush_folder, write_file
from . import lock
from .format import MANIFEST, Checkpoint, Damaged, is_stock_checkpoint

VISIBLE_SECONDS = 10.0
"""How long a rank looks for the lock. NFS remembers for a while that a name was not there."""

_LOCK, _RECORD, _SAVING, _DELETING = "_lock", "_run.json", "_saving-", "_deleting"


def look_again(path: Path) -> None:
    """Have NFS forget which names were not in this folder, or on the way to it."""
    for folder in (*reversed(path.absolute().parents), path):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


class RunFolder:
    """Methods are for rank 0 unless they say that they are collective."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.damaged: list[Path] = []
        self._lease: SoftFileLease | None = None
        self._token: str | None = None
        """The lease's, on every rank, while the folder is claimed."""

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def unfinished(self, step: int) -> Path:
        return self.path / f"{_SAVING}{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", each.name) for each in self.path.glob("checkpoint-*/"))
        return sorted(int(name[1]) for name in names if name)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this job. Entering is collective."""
        try:
            self._token = ranks.on_main(self._claim)
            self._check_shared(self._token)
            yield
        finally:
            lease, self._lease, self._token = self._lease, None, None
            if lease is not None:
                with contextlib.suppress(OSError):
                    lease.release()

    @property
    def lost(self) -> bool:
        """Whether another job has taken the folder over. Only rank 0 looks, so it is cheap after every step."""
        return self._lease is not None and self._is_taken()

    def check_lock(self) -> None:
        """Call it before a change to the folder, on any rank. A job that was frozen may have been taken for dead."""
        if self._is_taken():
            error = Failure(
                f"another job has taken over {self.path}, or its {_LOCK} was deleted. This job stops, and writes "
                "nothing more there.\nIf no other job is running, run the same command again."
            )
            error.on_one_rank = True
            raise error

    def _is_taken(self) -> bool:
        try:
            return self._token is not None and not lock.has_token(self.path / _LOCK, self._token)
        except OSError:  # a passing fault of the file system says nothing about the owner
            return False

    def is_ours(self) -> bool:
        """Whether a run of this trainer has written here."""
        manifests = (self.checkpoint(step) / MANIFEST for step in self.steps())
        return (self.path / _RECORD).exists() or any(each.exists() for each in manifests)

    def _claim(self) -> str:
        folders = [self.checkpoint(step) for step in self.steps()]
        if not self.is_ours() and (holds_model(self.path) or any(map(is_stock_checkpoint, folders))):
            raise UserError(
                f"{self.path} holds a model that no run of this trainer wrote, and the result would replace "
                "it.\nChoose another training.output_dir, or empty this one."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lease = lock.acquire(self.path / _LOCK)
        except OSError as error:
            raise UserError(f"training.output_dir: {self.path} can't be written to: {error.strerror}.") from None
        for pattern in (f"{_SAVING}*", _DELETING, "_exporting"):
            for leftover in self.path.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)
        return str(self._lease.token)

    def _check_shared(self, token: str) -> None:
        def sees_lock() -> bool:
            look_again(self.path)
            with contextlib.suppress(OSError):
                return lock.has_token(self.path / _LOCK, token)
            return False

        deadline = time.monotonic() + VISIBLE_SECONDS
        while not (seen := sees_lock()) and time.monotonic() < deadline:
            time.sleep(0.2)
        if not all(everyone := ranks.gather(seen)):
            raise UserError(
                f"training.output_dir: rank {everyone.index(False)} does not see the {self.path} that "
                "rank 0 sees, and each rank writes its part of a checkpoint there.\nUse a shared file system."
            )

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Collective."""
        self.damaged = []
        for step in reversed(ranks.on_main(self.steps)):
            checkpoint = Checkpoint(self.checkpoint(step))
            try:
                checkpoint.verify()
                return checkpoint
            except Damaged as error:
                warn(f"{error} It is passed over, and not deleted.")
                self.damaged.append(checkpoint.folder)
        if self.damaged:
            raise UserError(
                f"every checkpoint in {self.path} is damaged."
                "\nRestore one from a copy, or choose another training.output_dir to start again."
            )
        return None

    def record(self) -> dict[str, Any]:
        """Of the last run here: what it was, which checkpoint was named, whether it ended.

        Empty if it is missing or damaged. The checkpoints then say what the run was.
        """
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            return {}
        except OSError as error:
            raise UserError(f"{self.path / _RECORD} can't be read: {error.strerror}. Delete it.") from None
        match record:
            case {
                "run": {
                    "model": {"class": _, "name": _, "revision": _, "fingerprint": _},
                    "fixed": dict(),
                    "adjustable": dict(),
                    "hints": dict(),
                },
                "named": str() | None,
                "finished": bool(),
            }:
                return record
        return {}

    def write_record(self, record: dict[str, Any]) -> None:
        self.check_lock()
        write_file(self.path / f"{_RECORD}.new", [to_json(record)])
        self.check_lock()
        (self.path / f"{_RECORD}.new").replace(self.path / _RECORD)
        flush_folder(self.path)

    def _leading_to(self, start: Checkpoint | None) -> list[int]:
        if start is None or start.folder.resolve() != self.checkpoint(start.step).resolve():
            return []
        return [step for step in self.steps() if step <= start.step]

    def set_aside(self, start: Checkpoint | None) -> None:
        """Rename the checkpoints that do not lead up to `start`: a restart would take them for ours."""
        moved, leading = [], self._leading_to(start)
        for step in reversed(self.steps()):
            folder = self.checkpoint(step)
            if folder in self.damaged:
                names = (f"_damaged-{folder.name}" + f"-{number}" * (number > 1) for number in count(1))
                aside = next(self.path / name for name in names if not (self.path / name).exists())
            elif step not in leading:
                aside = self.path / f"_superseded-{folder.name}"
                if start is not None and aside.resolve() == start.folder.resolve():  # it is about to be read
                    aside = aside.with_name(f"{aside.name}-2")
                self.delete(aside)
            else:
                continue
            self.check_lock()
            moved.append(folder.rename(aside).name)
        if moved:
            warn(f"this run starts before some checkpoints, which are kept as {', '.join(moved)}.")

    def check_room(
        self, checkpoint_bytes: int, result_bytes: int, saves: int, keep: int | None, start: Checkpoint | None
    ) -> None:
        """`saves` are still to come. An old checkpoint is deleted only after a new one is complete."""
        there = len(self._leading_to(start))
        most = min(there + saves, keep + 1) if keep else there + saves
        at_end = min(most, keep or most)
        need = max((most - there) * checkpoint_bytes, (at_end - there) * checkpoint_bytes + result_bytes)
        if saves:
            need = max(need, checkpoint_bytes)
        if need > (free := shutil.disk_usage(self.path).free):
            raise UserError(
                f"the disk of {self.path} has {size(free)} free, and the run needs {size(need)}: "
                f"up to {most} checkpoints of {size(checkpoint_bytes)} at once, and a result of "
                f"{size(result_bytes)}.\n"
                "Free some space, choose another training.output_dir, or lower training.save_total_limit."
            )

    def commit(self, step: int, keep: int | None, best: str | None) -> None:
        """Make a written checkpoint count."""
        self.delete(self.checkpoint(step))
        self.check_lock()
        self.unfinished(step).rename(self.checkpoint(step))
        flush_folder(self.path)
        self.prune(step, keep, best)

    def prune(self, step: int, keep: int | None, best: str | None) -> None:
        """Delete the oldest checkpoints beyond `keep`, but never that of `step` or the `best`."""
        folders = [self.checkpoint(each) for each in self.steps()]
        spare = [each for each in folders if each != self.checkpoint(step) and each.name != Path(best or "").name]
        for folder in spare[: max(len(folders) - keep, 0) if keep else 0]:
            self.delete(folder)

    def delete(self, folder: Path) -> None:
        self.check_lock()
        if folder.exists():
            shutil.rmtree(self.path / _DELETING, ignore_errors=True)
            shutil.rmtree(folder.rename(self.path / _DELETING), ignore_errors=True)
