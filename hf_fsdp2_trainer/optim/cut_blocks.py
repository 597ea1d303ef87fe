"""8-bit states of a weight whose columns are split among ranks in the middle of a block.

A block shares a scale, and has the same columns in every layout, so that a checkpoint does too. The ranks that
share such rows all update them whole, one weight at a time, and each keeps its own columns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import Replicate

from ..runtime.region import Region, local
from . import rounding
from .update import Tensors


@contextmanager
def in_whole_blocks(param: torch.Tensor, *states: Tensors) -> Iterator[tuple[Any, ...]]:
    """A tensor that is placed as `states` now are, and then those. What is written to them is kept. Collective."""
    if not any("root_codes" in state for state in states) or not _is_cut(param):
        yield param, *states
        return
    joined = [{name: _whole_rows(each) for name, each in state.items() if name != "step"} for state in states]
    yield next(state["root_codes"] for state in joined if "root_codes" in state), *joined
    for state, whole in zip(states, joined, strict=True):
        for name, values in whole.items():
            if own := [local(values)[..., run.start : run.stop] for run in Region.of(state[name]).runs[-1]]:
                local(state[name]).copy_(torch.cat(own, -1))


def _is_cut(param: torch.Tensor) -> bool:
    columns, parts = param.shape[-1], Region.of(param).parts[-1]
    return parts > 1 and columns % (rounding.block_width(columns) * parts) != 0


def _whole_rows(tensor: Any) -> torch.Tensor:
    placements = [Replicate() if getattr(each, "dim", None) == tensor.ndim - 1 else each for each in tensor.placements]
    return tensor.to(tensor.device_mesh.device_type).redistribute(placements=placements).to(tensor.device).contiguous()
