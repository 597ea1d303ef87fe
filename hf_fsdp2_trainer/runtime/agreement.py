"""Refusing a job whose ranks were not given the same things."""

import json
import socket
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import ranks
from .errors import UserError

_MOST_SHOWN = 8


class Content(NamedTuple):
    """A path, and a digest of what is there. Rank 0 reads for a rank that can't see it, which has None."""

    name: str
    digest: str | None


def require_same(describe: Callable[[], Mapping[str, Any]], remedy: str, *, only_shared: bool = False) -> None:
    """Compare each rank's facts with rank 0's, which are the only ones that travel. Collective.

    With `only_shared`, a fact that one of the two lacks is no difference.
    """
    if ranks.world_size() == 1:
        return
    own = ranks.together(describe)
    first = ranks.on_main(lambda: own)
    keys = [key for key in {**first, **own} if not only_shared or (key in own and key in first)]
    lines = [line for key in keys if (line := _difference(key, own.get(key), first.get(key)))]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
    reports = ranks.gather((socket.gethostname(), lines))
    if differing := [rank for rank, (_, theirs) in enumerate(reports) if theirs]:
        host, lines = reports[differing[0]]
        listed = "".join(f"\n  {line}" for line in lines)
        others = ", ".join(map(str, differing[1:_MOST_SHOWN])) + ", ..." * (len(differing) > _MOST_SHOWN)
        also = f"Other ranks that differ: {others}. " if others else ""
        raise UserError(f"rank {differing[0]}, on {host}, differs from rank 0:{listed}\n{also}{remedy}")


def _difference(key: str, own: Any, first: Any) -> str | None:
    if isinstance(own, Content) and isinstance(first, Content):
        if own.digest and first.digest:
            other = "" if own.name == first.name else f" than {first.name}"
            return None if own.digest == first.digest else f"{key}: {own.name} has other contents there{other}"
        own, first = own.name, first.name
    if shown(own) == shown(first):
        return None
    return f"{key} is {shown(own)} there, and {shown(first)} on rank 0"


def shown(value: Any) -> str:
    value = value.name if isinstance(value, Content) else value
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
