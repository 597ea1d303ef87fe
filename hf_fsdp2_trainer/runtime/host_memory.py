"""How much more host memory this process may take."""

import shutil
from pathlib import Path

import psutil

SHARED_MEMORY = Path("/dev/shm")

# For each version of cgroups: the controller's name, the file with the limit, and the counts of memory
# that the kernel can't take back.
_CGROUPS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def free_shared_bytes() -> int:
    """Docker gives a container 64 MB of it by default. Where there is no such folder, only memory is the limit."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else available_bytes()


def available_bytes(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Slurm and containers allow a job less than the machine has, and kill it when it takes more."""
    free = psutil.virtual_memory().available
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, limit_file, counts in _CGROUPS:
        own = Path(groups.get(controller, "").lstrip("/"))
        for group in (own, *own.parents):
            folder = root / controller / group
            try:
                limit = int((folder / limit_file).read_text())
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # no such group, or its limit is "max"
                continue
            free = min(free, limit - sum(int(used.get(count, 0)) for count in counts))
    return free
