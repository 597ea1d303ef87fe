"""The GPUs that we know: their data sheets, and the share of each rate that large kernels reach."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """An SXM card. The three shares are round figures for the type, not fitted to any run."""

    flops: float
    """Dense bf16 operations a second."""
    fp32_flops: float
    memory_rate: float
    """Bytes a second, to and from its own memory."""
    link_rate: float
    """Bytes a second, one way, to the other GPUs of the node."""
    host_rate: float
    """Bytes a second, one way, to host memory."""
    network: float
    """Gbit/s for each GPU between nodes, in the maker's own 8-GPU server."""
    matmul_share: float
    attention_share: float
    transfer_share: float = 0.8


GPUS = {
    "A100": Gpu(312e12, 19.5e12, 2.039e12, 300e9, 32e9, 200, matmul_share=0.75, attention_share=0.55),
    "H100": Gpu(989e12, 67e12, 3.35e12, 450e9, 64e9, 400, matmul_share=0.65, attention_share=0.3),
    "H200": Gpu(989e12, 67e12, 4.8e12, 450e9, 64e9, 400, matmul_share=0.65, attention_share=0.3),
}

# The first entry whose words are all in the device's name counts, so the slower variants come first.
_PEAKS = (
    (("H100", "PCIE"), 756e12),
    (("H100", "NVL"), 835e12),
    (("H200", "NVL"), 835e12),
    (("GH200",), 989e12),
    (("B200",), 2250e12),
    (("L40S",), 362e12),
    *(((name,), gpu.flops) for name, gpu in GPUS.items()),
)


def peak_flops(device_name: str) -> float | None:
    """Dense bf16 operations a second of the card that the driver calls this, if we know it."""
    words = set(device_name.upper().replace("-", " ").split())
    if "MIG" in words:  # a slice of a card
        return None
    return next((flops for needed, flops in _PEAKS if words.issuperset(needed)), None)
