"""One job for each output folder.

The lock is a file that its owner rewrites every few seconds. File locks would not do: some cluster file
systems lack them, and others keep those of a node that has died.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from ..runtime.console import say
from ..runtime.errors import Failure, UserError

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0
"""A job on another node is dead once its lock has not changed for this long."""


def _process_table() -> str:
    """The same for two processes only if they can see each other's pid."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _started(pid: int) -> int | None:
    """When a living process began, counted from boot, which tells it from a later one with the same pid."""
    try:
        process = psutil.Process(pid)
        dead = process.status() == psutil.STATUS_ZOMBIE
        return None if dead else round(process.create_time() - psutil.boot_time())
    except psutil.Error:
        return None


def read_owner(path: Path) -> dict[str, Any] | None:
    """None if there is no lock. Empty if it was caught half written."""
    try:
        owner = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return {}
    return owner if isinstance(owner, dict) else {}


class Lock:
    """Held by rank 0."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.token = secrets.token_hex(8)
        self._owner = {
            "token": self.token,
            "host": socket.gethostname(),
            "table": _process_table(),
            "pid": os.getpid(),
            "started": _started(os.getpid()),
        }
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> None:
        # A lock that was copied along with its folder names a living job that is not writing here.
        self._owner["table"] = f"{self._owner['table']} {self.path.parent.stat().st_ino}"
        while True:
            try:
                with self.path.open("x") as file:
                    json.dump(self._owner, file)
                break
            except FileExistsError:
                owner = read_owner(self.path)
            if owner is not None and self._is_alive(owner):
                raise UserError(
                    f"another job is writing to {self.path.parent} (process {owner.get('pid', '?')} on "
                    f"{owner.get('host', '?')}).\nStop it, or choose another training.output_dir."
                )
            if read_owner(self.path) == owner:
                self.path.unlink(missing_ok=True)
        self._heart.start()

    def _is_alive(self, owner: dict[str, Any]) -> bool:
        if owner.get("table") == self._owner["table"]:
            started = _started(owner["pid"])
            return started is not None and abs(started - owner["started"]) <= 1
        say(f"{self.path.parent} is locked from {owner.get('host', 'elsewhere')}; seeing if that job lives.")
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            if (now := read_owner(self.path)) != owner:
                return now is not None
        return False

    def _is_ours(self) -> bool:
        return (read_owner(self.path) or {}).get("token") == self.token

    def _beat(self) -> None:
        count = 0
        while not self._released.wait(BEAT_SECONDS):
            count += 1
            # In place and at one length: a full disk does not stop it, and no reader finds it cut short.
            with contextlib.suppress(OSError):
                if self._is_ours():
                    with self.path.open("r+") as file:
                        file.write(json.dumps(self._owner | {"beat": f"{count:012}"}))

    def check(self) -> None:
        """A job that was frozen for a while may have been taken for dead."""
        if (read_owner(self.path) or {}).get("token", self.token) != self.token:
            raise Failure(f"another job has taken over {self.path.parent}")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(OSError):
            if self._is_ours():
                self.path.unlink()
