"""Our own elementwise kernels, compiled: the optimizer's update and NF4's unpacking."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from . import ranks
from .compiler import why_no_compiler
from .errors import UserError

FEWEST_ON_CPU = 50_000_000
"""Weights of the whole model, below which a CPU would take longer to compile than it is likely to save."""

_OPTIONS = {
    "compile_threads": 1,  # a few kernels are not worth a pool of processes on each rank
    "split_reductions": False,  # neither this nor the threads may depend on the size of the first weight
    "cpp.dynamic_threads": True,
}
_MOST_GRAPHS = 256


def why_eager(device: torch.device, weights: int, *, gains_on_cpu: bool = True) -> str | None:
    """Why a kernel that goes over so many `weights` is not compiled, or None. All ranks ask together."""
    large = weights >= FEWEST_ON_CPU
    if large and dist.is_initialized() and dist.get_backend() == "fake":  # a plan for GPUs, traced on the CPU device
        return None
    if device.type == "cpu" and not gains_on_cpu:
        return "faster on CPU"
    if device.type == "cpu" and not large:
        return f"fewer than {FEWEST_ON_CPU:,} weights on CPU"
    return _any_ranks_problem(device)


@functools.cache
def _any_ranks_problem(device: torch.device) -> str | None:
    """Compiled code rounds a little differently, and replicas must stay equal. So all ranks compile, or none."""
    problem = why_no_compiler(device) or failed_trial(device)
    [anywhere] = ranks.largest([int(problem is not None)])
    return problem or ("another rank can't compile" if anywhere else None)


def failed_trial(device: torch.device) -> str | None:
    """A compiler may be there and not work, as when its cache is on a mount that forbids executing."""
    try:
        torch.compile(lambda x: x + 1, fullgraph=True, options=dict(_OPTIONS))(torch.zeros(2, device=device))
    except Exception as error:
        return f"the compiler does not work here: {_first_line(error)}"
    return None


class Kernel:
    """A function of tensors, compiled at its first call. Only axes that went through `any_size` may vary freely."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        compiled = torch.compile(self._function, fullgraph=True, dynamic=False, options=dict(_OPTIONS))
        return torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS)(compiled)

    def __call__(self, *args: Any) -> Any:
        try:
            return self._compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise UserError(
                f"{self._name} could not be compiled: {_first_line(error)}\n"
                "Set the environment variable TORCH_COMPILE_DISABLE=1 to run it uncompiled."
            ) from error


def any_size(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with its first axis marked so that one graph serves all its sizes."""
    tensor = tensor.detach()  # or the graph would also depend on the shape of what this is a view of
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _first_line(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
