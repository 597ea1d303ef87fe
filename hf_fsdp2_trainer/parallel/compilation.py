"""`torch.compile`, block by block."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from ..models.experts import expert_layers
from ..models.mixers import is_mixer
from ..recipe.sharding_config import ShardingConfig
from ..runtime import console, fusion, ranks
from ..runtime.compiler import why_no_compiler
from ..runtime.errors import Failure
from .blocks import Forward, wrap_forward

_MOST_GRAPHS = 64


class CompileFailure(Failure, RuntimeError):
    on_one_rank = True


def compiles(sharding: ShardingConfig, device: torch.device) -> bool:
    return why_auto_is_off(device) is None if sharding.compile == "auto" else bool(sharding.compile)


@functools.cache
def why_auto_is_off(device: torch.device) -> str | None:
    """Why `compile: auto` does not compile. All ranks decide alike, so the first call is collective."""
    if device.type == "cpu":
        return "this is not a GPU"
    reasons = ranks.gather(why_no_compiler(device) or fusion.failed_trial(device))
    rank = next((rank for rank, reason in enumerate(reasons) if reason), None)
    return None if rank is None else f"{reasons[rank]}{'' if all(reasons) else f' on rank {rank}'}"


def apply_compile(blocks: list[nn.Module], options: dict[str, Any]) -> None:
    # Without this, a block under activation checkpointing is left uncompiled in silence.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # The limit is for each function, and blocks of all classes share the one that checkpoints them.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    # The backward pass is compiled with the forward pass, so that its failures are explained too.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # A recurrent layer loops over lengths that change at each pass, and divided experts read theirs from the device.
    eager = {module for block in blocks for module in block.modules() if is_mixer(module)}
    eager |= {layer.module for block in blocks for layer in expert_layers(block).values() if layer.is_divided}
    parts = [part for block in blocks for part in _around(eager, block)]
    wrap_forward(parts, lambda forward, _: _compiled(forward, options))


def _around(eager: set[nn.Module], module: nn.Module) -> list[nn.Module]:
    """The largest parts of `module` that hold none of `eager`."""
    if eager.isdisjoint(module.modules()):
        return [module] if any(True for _ in module.parameters()) else []
    return [] if module in eager else [part for child in module.children() for part in _around(eager, child)]


def _compiled(forward: Forward, options: dict[str, Any]) -> Forward:
    compiled, warned = torch.compile(forward, **options), False

    @functools.wraps(forward)
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        if not torch.is_grad_enabled():  # evaluation and generation would each need graphs of their own
            return forward(self, *args, **kwargs)
        _mark_lengths((args, kwargs))
        before = _graph_breaks()
        try:
            output = compiled(self, *args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise CompileFailure(
                f"torch.compile failed on {type(self).__name__}: {_first_line(error)}\n"
                "Set sharding.compile=false (in Python, also torch_compile=False) to train without it."
            ) from error
        if not warned and (breaks := _graph_breaks() - before):
            warned = True
            console.warn(
                f"{type(self).__name__} does not compile as one graph ({_first_line(next(iter(breaks)))}), so some or "
                "all of it runs uncompiled. sharding.compile=false saves the time that compiling takes."
            )
        return output

    return run


def _graph_breaks() -> Counter[str]:
    return Counter(torch._dynamo.utils.counters["graph_break"])


def _first_line(problem: object) -> str:
    cause = getattr(problem, "inner_exception", problem)
    return str(cause).strip().partition("\n")[0] or type(cause).__name__


def _mark_lengths(inputs: Any) -> None:
    """Compile for all lengths from the start. The last axis of a float tensor is a width, and stays fixed."""
    for tensor in torch.utils._pytree.tree_leaves(inputs):
        if isinstance(tensor, torch.Tensor):
            for axis in range(tensor.ndim - tensor.is_floating_point()):
                if tensor.shape[axis] > 1:
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
