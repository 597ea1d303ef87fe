"""Tells a rank that is busy, for as long as it likes, from one that is lost.

A node that loses its power or its network closes no socket, so a wait for it would never end. Each rank counts
up in the job's store from a thread, and one that waits looks at the others' counts.
"""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from . import activity
from .failures import LostPeer, abort, naming_lost_peers

_BEATS = 20
"""In each `ddp_timeout`."""

_waits = 0
_current: "Heartbeat | None" = None


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for other ranks that has no time limit of its own."""
    global _waits
    _waits += 1
    try:
        with naming_lost_peers():
            yield
    finally:
        _waits -= 1


def start(timeout: float) -> None:
    """From now on, a wait ends this process once another rank has been silent for `timeout` seconds."""
    global _current
    if _current is None or not _current.is_on() or _current.timeout != timeout:
        stop()
        _current = Heartbeat(timeout)


@atexit.register
def stop() -> None:
    if _current is not None:
        _current.stop()


class Heartbeat:
    """Time is counted in beats, so that a job that was suspended as a whole blames nobody."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._rank, self._world = dist.get_rank(), weakref.ref(dist.group.WORLD)
        self._silent_beats = [0] * dist.get_world_size()
        self._stopped = threading.Event()
        # Two threads, since a call to the store does not return while its host is lost.
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._judge, daemon=True).start()

    def is_on(self) -> bool:
        return not self._stopped.is_set() and dist.is_initialized() and dist.group.WORLD is self._world()

    def stop(self) -> None:
        self._stopped.set()
        self._beating.join(1)  # a thread that is inside torch as Python exits aborts the process

    def _ticks(self) -> Iterator[None]:
        while not self._stopped.wait(self.timeout / _BEATS) and self.is_on():
            yield

    def _beat(self) -> None:
        counts, own_work, all_work = [0] * len(self._silent_beats), activity.count(), 0
        store = None
        with contextlib.suppress(RuntimeError, ValueError):  # the store has gone, which matters only in a wait
            for _ in self._ticks():
                if store is None:  # A connection of our own: the main thread holds its own while it waits on it.
                    store = dist.PrefixStore("hf_fsdp2/heartbeat", dist.distributed_c10d._get_default_store().clone())
                store.add(str(self._rank), 1)
                for rank, beats in enumerate(self._silent_beats):
                    if beats > _BEATS // 4 and (count := store.add(str(rank), 0)) != counts[rank]:
                        counts[rank], self._silent_beats[rank] = count, 0
                # To wait for a rank that is getting something done, such as reading a checkpoint, is no stall.
                worked, own_work = int(own_work != activity.count()), activity.count()
                before, all_work = all_work, store.add("work", worked)
                if _waits and all_work > before + worked:
                    activity.note_elsewhere()

    def _judge(self) -> None:
        for _ in self._ticks():
            self._silent_beats[:] = [beats + 1 if _waits else 0 for beats in self._silent_beats]
            lost = [rank for rank, beats in enumerate(self._silent_beats) if beats > _BEATS]
            if lost:
                who = "the first node" if self._rank in lost else f"rank {lost[0]}"  # it serves the store
                abort(LostPeer(f"rank {self._rank} has heard nothing from {who} for {self.timeout:.0f} s"))
