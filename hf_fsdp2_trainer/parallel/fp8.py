"""`sharding.fp8`: which layers multiply in float8, and where that is refused."""

import importlib.util

import torch
import torch.distributed as dist
from torch import nn

from ..runtime import devices, ranks
from ..runtime.errors import UserError

ALIGNMENT = 16  # of both sides of a weight, for the float8 kernels
# A router's small errors would send tokens to other experts.
_ROUTERS = frozenset({"gate", "router"})


def apply_fp8(model: nn.Module, blocks: list[nn.Module], device: torch.device) -> None:
    """Swap the linear layers of these blocks. Their weights keep their names, shapes and dtypes."""
    if problem := next(filter(None, ranks.gather(devices.why_no_float8(device))), None):
        raise UserError(f"sharding.fp8 can't be used here: {problem}.\nSet it to false.")
    if importlib.util.find_spec("torchao") is None:
        raise UserError("sharding.fp8 needs torchao.\nInstall it with: pip install 'hf-fsdp2-trainer[fp8]'")
    layers = {layer for block in blocks for name, layer in block.named_modules() if _takes_float8(name, layer)}
    if not layers:
        raise UserError(
            f"sharding.fp8 needs nn.Linear layers whose sides are multiples of {ALIGNMENT}, and this model's "
            "language blocks have none.\nSet it to false."
        )
    from .fp8_linear import convert

    # A CPU's own float8 product is hundreds of times slower than an fp32 one of the same values. A plan's fake ranks
    # stand for GPUs.
    convert(model, layers, emulate=device.type == "cpu" and dist.get_backend() != "fake")


def _takes_float8(name: str, layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.in_features % ALIGNMENT or layer.out_features % ALIGNMENT:
        return False
    # An adapter is too narrow to gain from it.
    return not any(step in _ROUTERS or step.startswith("lora_") for step in name.split("."))


def has_float8(block: nn.Module) -> bool:
    """Told without importing torchao, which may not be installed."""
    return any(hasattr(layer, "linear_mm_config") for layer in block.modules())


def float8_share(blocks: list[nn.Module]) -> float:
    """How much of these blocks' weights is multiplied in float8."""
    from .fp8_linear import Fp8Linear

    layers = [layer for block in blocks for layer in block.modules() if isinstance(layer, Fp8Linear)]
    everything = sum(weight.numel() for block in blocks for weight in block.parameters())
    return sum(layer.weight.numel() for layer in layers) / everything
