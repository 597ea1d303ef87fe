"""One job for each output folder.

The lock is a lease: a file that its owner touches every few seconds. File locks would not do: some cluster
file systems lack them, and others keep those of a node that has died.
"""

import contextlib
import json
import socket
import time
from pathlib import Path

import psutil
from filelock import OwnerRecord, SoftFileLease, Timeout

from ..runtime.console import say
from ..runtime.errors import UserError

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""A job on another node is dead once its lock has not changed for this long."""


def acquire(path: Path) -> SoftFileLease:
    """Take the lock, from a dead job if need be. A living job's folder is refused."""
    lease = SoftFileLease(path, lease_duration=SILENCE_SECONDS, heartbeat_interval=BEAT_SECONDS, thread_local=False)
    owner = lease.owner
    if owner is None:
        _outwait_other_lock(path)
    elif held := _held_on_this_host(owner, path.name):
        if held.stat().st_ino == path.stat().st_ino:
            raise _busy(path, owner.pid, owner.hostname)
        lease.force_break()  # it was copied along with its folder
    with contextlib.suppress(Timeout):
        lease.acquire(timeout=BEAT_SECONDS / 10)
        return lease
    _announce(path, owner and owner.hostname)
    before = _last_beat(path)
    try:
        lease.acquire(timeout=2 * SILENCE_SECONDS, cancel_check=lambda: _last_beat(path) not in (before, None))
    except Timeout:
        owner = lease.owner
        raise _busy(path, owner and owner.pid, owner and owner.hostname) from None
    return lease


def has_token(path: Path, token: str) -> bool:
    """Whether the lock is still that of the lease with this token. Any rank can ask."""
    try:
        return token.encode() in path.read_bytes()
    except FileNotFoundError:
        return False


def _held_on_this_host(owner: OwnerRecord, name: str) -> Path | None:
    """The lock file that `owner` has open, if it is a process that we can see. It may be suspended."""
    with contextlib.suppress(psutil.Error, OSError):
        files = (Path(file.path) for file in psutil.Process(owner.pid).open_files())
        return next((file for file in files if file.name == name and has_token(file, str(owner.token))), None)
    return None


def _last_beat(path: Path) -> int | None:
    try:
        with path.open("rb"):  # makes NFS look again
            return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _outwait_other_lock(path: Path) -> None:
    """A file that is no lease: the JSON of release 0.1.0, or one that a crash left empty.

    filelock would take the first from a living job between two beats, and never take the second.
    """
    if (before := _last_beat(path)) is None:
        return
    pid = host = None
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        owner = json.loads(path.read_bytes())
        pid, host = int(owner["pid"]), str(owner["host"])
    if pid is None or host != socket.gethostname() or psutil.pid_exists(pid):
        _announce(path, host)
        deadline = time.monotonic() + SILENCE_SECONDS
        while _last_beat(path) == before and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
    if _last_beat(path) not in (before, None):
        raise _busy(path, pid, host)
    path.unlink(missing_ok=True)


def _announce(path: Path, host: str | None) -> None:
    say(f"{path.parent} is locked from {_shown(host)}; seeing if that job lives.")


def _busy(path: Path, pid: int | None, host: str | None) -> UserError:
    return UserError(
        f"another job is writing to {path.parent} (process {pid or '?'} on {_shown(host)}).\n"
        "Stop it, or choose another training.output_dir."
    )


def _shown(host: str | None) -> str:
    """Without the process namespace that filelock appends in a container."""
    return host.partition("?pidns")[0] if host else "an unknown host"
