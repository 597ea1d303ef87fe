"""What a check finds, and how its line names ranks."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch

from ..runtime import ranks

Status = Literal["passed", "warning", "failed", "skipped"]
_MOST_NAMED = 4


class Finding(NamedTuple):
    status: Status
    detail: str


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    """This rank's."""
    hosts: list[str]
    """Of each rank."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """Collective."""
        return cls(device, ranks.gather(socket.gethostname()))

    @property
    def has_gpus(self) -> bool:
        return self.device.type != "cpu"

    @property
    def nodes(self) -> list[list[int]]:
        """The ranks of each."""
        by_host = defaultdict(list)
        for rank, host in enumerate(self.hosts):
            by_host[host].append(rank)
        return list(by_host.values())

    def named(self, some: Iterable[int], values: Sequence[object] | None = None) -> str:
        """Such as `rank 3 on node-a (12 GB/s)`. `values` has one for each rank of the cluster."""
        some = list(some)
        names = [f"rank {rank} on {self.hosts[rank]}" + (f" ({values[rank]})" if values else "") for rank in some]
        more = len(some) - _MOST_NAMED
        return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
