"""The `hardware` section of a recipe."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic.dataclasses import dataclass

from .constraints import STRICT_KEYS, Count, Positive

_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def parse_size(text: Any) -> int:
    """Bytes in a size such as `80GiB`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Z]+)\s*", text) if isinstance(text, str) else None
    size = int(float(match[1]) * _UNITS.get(match[2].lower(), 0)) if match else 0
    if not size:
        raise ValueError(f"{text!r} is not a size. Write a number and a unit, such as 79GiB or 24GB.")
    return size


Size = Annotated[str, BeforeValidator(lambda text: parse_size(text) and text)]
_ANY_CASE = BeforeValidator(lambda name: name.upper() if isinstance(name, str) else name)


@dataclass(config=STRICT_KEYS)
class Hardware:
    """What `plan` plans for. Training does not read it."""

    gpus: Count = 8
    memory: Size = "80GiB"
    """Of one GPU. A card sold as 80 GB has about 79GiB to use."""
    gpus_per_node: Count = 8
    host_memory: Size | None = None
    """Of one node. When it is given, a plan that needs more does not fit."""
    gpu: Annotated[Literal["A100", "H100", "H200"], _ANY_CASE] | None = None
    """The card to estimate speed for. None gives no estimate."""
    network: Positive | None = None
    """Gbit/s for each GPU between nodes. None is 200 for A100, and 400 for H100 and H200."""

    @property
    def memory_bytes(self) -> int:
        return parse_size(self.memory)

    @property
    def host_memory_bytes(self) -> int | None:
        return parse_size(self.host_memory) if self.host_memory else None

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)
