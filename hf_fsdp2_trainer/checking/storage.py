"""Whether all ranks see one `output_dir`, and whether the checkpoints have room in it."""

import contextlib
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from ..checkpoint import folder as run_folder
from ..runtime import ranks
from ..runtime.console import size
from ..runtime.errors import UserError
from ..weights.stored import flush_folder, write_file
from .findings import Cluster, Finding

_PROBE_BYTES = 2**23


class Scratch:
    """A folder of the check's own inside `output_dir`. A run that is there is left alone."""

    def __init__(self, output_dir: str) -> None:
        self.output_dir = Path(output_dir)
        self.path = self.output_dir
        self._made: list[Path] = []

    def make(self) -> None:
        """Collective."""
        self.path = self.output_dir / ranks.on_main(self._make)

    def _make(self) -> str:
        around = (self.output_dir, *self.output_dir.parents)
        self._made = list(itertools.takewhile(lambda each: not os.path.exists(each), around))
        try:
            self.output_dir.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix="_check-", dir=self.output_dir)).name
        except OSError as error:
            raise UserError(f"training.output_dir: {self.output_dir} can't be written to: {error.strerror}.") from None

    def remove(self) -> None:
        """With any folders that were made for it. Not collective."""
        if self.path != self.output_dir:
            shutil.rmtree(self.path, ignore_errors=True)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _missing(paths: Iterable[Path]) -> list[Path]:
    """Those that stay out of sight for as long as training would wait."""
    deadline, paths = time.monotonic() + run_folder.VISIBLE_SECONDS, list(paths)
    while (paths := [each for each in paths if not os.path.exists(each)]) and time.monotonic() < deadline:
        time.sleep(0.2)
        run_folder.look_again(paths[0].parent)
    return paths


def _write_probe(path: Path) -> str | None:
    """What went wrong."""
    if _missing([path.parent]):
        return "can't see it"
    try:
        write_file(path, [os.urandom(_PROBE_BYTES)])
        flush_folder(path.parent)
    except OSError as error:
        return f"can't write to it: {error.strerror}"
    return None


def shared_folder(cluster: Cluster, scratch: Scratch) -> Finding:
    scratch.make()
    where = ranks.on_main(scratch.output_dir.absolute)
    probes = [scratch.path / f"rank-{rank}" for rank in range(ranks.world_size())]
    problems = ranks.gather(_write_probe(probes[ranks.rank()]))
    if not any(problems):
        unseen = ranks.on_main(lambda: [probes.index(each) for each in _missing(probes)])
        problems = ["writes to another copy of it" if rank in unseen else None for rank in range(len(probes))]
    if apart := [rank for rank, problem in enumerate(problems) if problem]:
        return Finding(
            "failed",
            f"{where} is not shared with {cluster.named(apart, problems)}. Each rank writes its part of a checkpoint "
            "there, so put training.output_dir on a shared file system.",
        )
    return Finding("passed", f"every rank sees {where}, and can write to it")


def room(folder: Path, checkpoint_bytes: int, result_bytes: int, keep: int | None) -> Finding:
    """An old checkpoint is deleted only once a new one is whole. With no limit, one more than is there must fit."""
    free, there = ranks.on_main(lambda: (shutil.disk_usage(folder).free, len(run_folder.RunFolder(folder).steps())))
    new = max((keep or 0) - there, 0)
    need = max((new + 1) * checkpoint_bytes, new * checkpoint_bytes + result_bytes)
    found = (
        f"{size(free)} are free, and the run needs {size(need)}: a checkpoint is {size(checkpoint_bytes)}, and the "
        f"result {size(result_bytes)}"
    )
    if need > free:
        remedy = "Free some space, choose another training.output_dir, or lower training.save_total_limit."
        return Finding("failed", f"{found}. {remedy}")
    if not keep and checkpoint_bytes:
        count = (free - result_bytes) // checkpoint_bytes
        return Finding(
            "warning", f"{found}. All checkpoints are kept, and {count:,} fit. Set training.save_total_limit."
        )
    return Finding("passed", found)
