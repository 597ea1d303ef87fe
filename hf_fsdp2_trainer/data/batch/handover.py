"""How a batch gets from a loader's worker to its rank: through shared memory, or through a pipe if that is short.

torch puts every tensor in `/dev/shm`. When that is full, the worker dies or the rank waits for ever.
"""

import io
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ...runtime import console, host_memory


class _Weigher(pickle.Pickler):
    """Adds up the bytes of the tensors in any object, and copies none."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.bytes = 0

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        self.bytes += value.untyped_storage().nbytes() if value.layout == torch.strided else 0
        return 0


@dataclass(frozen=True)
class _Piped:
    pickled: bytes


class Handover:
    """A loader's `collate_fn`, around its own. `options` are those of the `DataLoader`."""

    def __init__(self, collate: Callable[[Any], Any] | None, options: dict[str, Any]) -> None:
        self._collate, self._ahead, self._warned = collate, options.get("prefetch_factor") or 2, False

    def __call__(self, items: Any) -> Any:
        batch = self._collate(items) if self._collate else items
        if (worker := get_worker_info()) is None:
            return batch
        # Every worker of this machine may send its batches before any of them shows in the free space.
        at_once = self._ahead * worker.num_workers * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        weigher = _Weigher()
        weigher.dump(batch)
        return batch if weigher.bytes * at_once < host_memory.free_shared_bytes() else _Piped(pickle.dumps(batch))

    def received(self, sent: Any) -> Any:
        """In the rank."""
        if not isinstance(sent, _Piped):
            return sent
        if not self._warned:
            self._warned = True
            console.warn(
                f"{host_memory.SHARED_MEMORY} is too small for batches of {console.size(len(sent.pickled))}, so the "
                "loader's workers send them through a pipe, which is slower.\n"
                "Raise it, in Docker with `--shm-size=16g` or `--ipc=host`."
            )
        return pickle.loads(sent.pickled)
