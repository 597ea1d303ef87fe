"""The GPUs that we know: their data sheets, and the share of each rate that large kernels reach."""

from dataclasses import dataclass, replace

_GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """The three shares are round figures for the type, not fitted to any run."""

    flops: float
    """Dense bf16 operations a second, summed in fp32."""
    fp8_flops: float | None
    """None for a card that has no float8."""
    fp32_flops: float
    memory_rate: float
    """Bytes a second, to and from its own memory."""
    link_rate: float
    """Bytes a second, one way, to the other GPUs of the node."""
    host_rate: float
    """Bytes a second, one way, to host memory."""
    network: float
    """Gbit/s for each GPU between nodes, in a usual server."""
    memory: int | None
    """Bytes that a process can use. None for a card that is known only by its rates."""
    matmul_share: float = 0.65
    attention_share: float = 0.3
    transfer_share: float = 0.8


_A100 = Gpu(312e12, None, 19.5e12, 2.039e12, 300e9, 32e9, 200, 79 * _GIB, matmul_share=0.75, attention_share=0.55)

# A card is the entry with the most words that are all in its name. Bridges join only some PCIe cards of a node, so
# their link is PCIe's. GeForce cards reach each other through host memory, at half of that.
GPUS = {
    "A100": _A100,
    "A100-40GB": replace(_A100, memory_rate=1.555e12, memory=39 * _GIB),
    "A100-PCIE": replace(_A100, memory_rate=1.935e12, link_rate=32e9, network=100),
    "A100-PCIE-40GB": replace(_A100, memory_rate=1.555e12, link_rate=32e9, network=100, memory=39 * _GIB),
    "H100": Gpu(989e12, 1979e12, 67e12, 3.35e12, 450e9, 64e9, 400, 79 * _GIB),
    "H100-PCIE": Gpu(756e12, 1513e12, 51e12, 2e12, 64e9, 64e9, 100, 79 * _GIB),
    "H100-NVL": Gpu(835e12, 1671e12, 60e12, 3.9e12, 64e9, 64e9, 100, 93 * _GIB),
    "H200": Gpu(989e12, 1979e12, 67e12, 4.8e12, 450e9, 64e9, 400, 139 * _GIB),
    "H200-NVL": Gpu(835e12, 1671e12, 60e12, 4.8e12, 64e9, 64e9, 100, 139 * _GIB),
    "GH200": Gpu(989e12, 1979e12, 67e12, 4e12, 450e9, 450e9, 400, 94 * _GIB),
    # Flash attention 2 does not use this card's new instructions.
    "B200": Gpu(2250e12, 4500e12, 75e12, 7.7e12, 900e9, 64e9, 400, 178 * _GIB, attention_share=0.15),
    "L40S": Gpu(362e12, 733e12, 91.6e12, 864e9, 32e9, 32e9, 50, 44 * _GIB),
    "RTX-4090": Gpu(165e12, 330e12, 82.6e12, 1.008e12, 16e9, 32e9, 10, 23 * _GIB, 0.75, 0.55),
    "RTX-5090": Gpu(209.5e12, 419e12, 104.8e12, 1.792e12, 32e9, 64e9, 10, 31 * _GIB, 0.75, 0.55),
}

_LESSER = {"MIG", "LAPTOP", "D"}  # a slice of a card, and slower cards that share its name


def _words(name: str) -> set[str]:
    return set(name.upper().replace("-", " ").replace("_", " ").split())


def card_name(name: str) -> str | None:
    """The entry of `GPUS` for a card as a user or the driver calls it, if we know it."""
    words = _words(name.upper().replace("RTX", "RTX "))
    words |= {"RTX"} if words & {"4090", "5090"} else set()
    found = [] if words & _LESSER else [key for key in GPUS if _words(key) <= words]
    return max(found, key=lambda key: len(_words(key)), default=None)


def peak_flops(device_name: str) -> float | None:
    """Dense bf16 operations a second of the card that the driver calls this, if we know it."""
    return GPUS[name].flops if (name := card_name(device_name)) else None
