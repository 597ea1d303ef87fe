"""The `hardware` section of a recipe."""

import re
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from ..runtime.gpus import GPUS, Gpu, card_name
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


@dataclass(config=STRICT_KEYS, frozen=True)
class CardRates:
    """From the data sheet of a card that we don't know. Bandwidths are in GB/s."""

    tflops: Positive
    """Dense bf16."""
    memory_bandwidth: Positive
    link_bandwidth: Positive = 32
    """One way, to the other GPUs of the node. The default is PCIe 4.0."""
    host_bandwidth: Positive = 32
    fp8_tflops: Positive | None = None
    fp32_tflops: Positive | None = None
    """None is a sixteenth of `tflops`, as on an A100."""

    def as_gpu(self) -> Gpu:
        flops = self.tflops * 1e12
        return Gpu(
            flops=flops,
            fp8_flops=self.fp8_tflops and self.fp8_tflops * 1e12,
            fp32_flops=self.fp32_tflops * 1e12 if self.fp32_tflops else flops / 16,
            memory_rate=self.memory_bandwidth * 1e9,
            link_rate=self.link_bandwidth * 1e9,
            host_rate=self.host_bandwidth * 1e9,
            network=100,
            memory=None,
        )


def _name_or_rates(value: Any) -> Any:
    if value is None or isinstance(value, CardRates):
        return value
    problem = f"Use {', '.join(GPUS)}"
    if isinstance(value, dict):
        try:
            return TypeAdapter(CardRates).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{first['loc'][0]}: {first['msg']}. Name a card"
    elif name := card_name(str(value)):
        return name
    raise ValueError(f"{problem}, or give its rates, such as {{tflops: 121, memory_bandwidth: 300}}")


@dataclass(config=STRICT_KEYS)
class Hardware:
    """What `plan` plans for. Training does not read it."""

    gpus: Count = 8
    memory: Size = "80GiB"
    """Of one GPU. A card sold as 80 GB has about 79GiB to use."""
    gpus_per_node: Count = 8
    host_memory: Size | None = None
    """Of one node. When it is given, a plan that needs more does not fit."""
    gpu: Annotated[str | CardRates | None, BeforeValidator(_name_or_rates)] = None
    """The card to estimate speed for, by its name or its rates. None gives no estimate."""
    network: Positive | None = None
    """Gbit/s for each GPU between nodes. None is what a usual server with that card has."""

    @property
    def card(self) -> Gpu | None:
        if isinstance(self.gpu, CardRates):
            return self.gpu.as_gpu()
        return GPUS[self.gpu] if self.gpu else None

    @property
    def gpu_name(self) -> str | None:
        return f"a card of {self.gpu.tflops:g} TFLOPS" if isinstance(self.gpu, CardRates) else self.gpu

    def has_memory_of(self, card: Gpu | None) -> bool:
        """To within a tenth, since cards are sold by round numbers. True where the card's is not known."""
        return card is None or card.memory is None or abs(self.memory_bytes / card.memory - 1) <= 0.1

    def with_own_memory(self, written: dict[str, Any]) -> "Hardware":
        """With the card's memory, if the recipe's file, as `written`, gives none or gives another card's."""
        card, named = self.card, written.get("gpu")
        stated = "memory" in written and (named is None or card_name(str(named)) == self.gpu)
        if stated or card is None or card.memory is None or self.has_memory_of(card):
            return self
        return replace(self, memory=f"{card.memory // 2**30}GiB")

    @property
    def memory_bytes(self) -> int:
        return parse_size(self.memory)

    @property
    def host_memory_bytes(self) -> int | None:
        return parse_size(self.host_memory) if self.host_memory else None

    @property
    def ranks_per_node(self) -> int:
        return min(self.gpus, self.gpus_per_node)
