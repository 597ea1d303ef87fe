"""A model's layers of experts: where they are, how much of them a token uses, and what they compute."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .grouped_products import grouped_product
from .nf4 import source_shape

LLAMA4_EXPERTS = "Llama4TextExperts"
"""They lack the attributes by which transformers describes the others, and scale their input, not their output."""
_KNOWN_CODE = ("torch", "transformers", __name__.partition(".")[0])


class ExpertLayer:
    """A view of one layer's experts and their adapters. It holds no tensor, so it can be made in a forward pass.

    `module` is what the model calls: transformers' own module, or the outermost of PEFT's wrappers around it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wrappers: list[Any] = []
        base: Any = module
        while isinstance(base, ParamWrapper):
            self.wrappers.append(base)
            base = base.base_layer
        self.base = base

    @property
    def count(self) -> int:
        """Of all the layer's experts, on any rank."""
        return self.base.num_experts

    @property
    def is_divided(self) -> bool:
        """Among ranks, by expert parallelism. Ask before FSDP makes every weight a DTensor."""
        return isinstance(self.base.down_proj, DTensor)

    def compute(self, rows: Tensor, counts: Tensor, weights: Tensor | None = None, first: int = 0) -> Tensor:
        """Each of `rows` through its expert, times its routing weight if `weights` are given.

        `rows` are sorted by expert, and `counts` has how many go to each expert from `first` on. There may be none.
        A parameter may hold every expert or, as a DTensor's local part, just these.
        """
        base, kind = self.base, rows.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else base.down_proj.dtype
        groups = _Groups(counts, first)
        rows, scale = rows.to(dtype), None if weights is None else weights.to(dtype)[:, None]
        if type(base).__name__ == LLAMA4_EXPERTS:
            gate, up = self._project("gate_up_proj", rows if scale is None else rows * scale, groups).chunk(2, -1)
            return self._project("down_proj", base.act_fn(gate) * up, groups)
        if base.has_gate:
            inner = base._apply_gate(self._project("gate_up_proj", rows, groups))
        else:
            inner = base.act_fn(self._project("up_proj", rows, groups))
        if not base.has_post_expert_norm:
            return self._project("down_proj", inner.to(dtype), groups, scale)
        output = self._project("down_proj", inner.to(dtype), groups)
        output = base._apply_post_expert_norm(output, groups.of_rows(output) + first)
        return output if scale is None else output * scale

    def _project(self, name: str, rows: Tensor, groups: "_Groups", scale: Tensor | None = None) -> Tensor:
        """`scale` goes on the input, and the large product comes last, so that checkpointing need not repeat it."""
        rows = rows if scale is None else rows * scale
        inputs_first = getattr(self.base, "is_transposed", True)

        def times(left: Tensor, stored: Tensor) -> Tensor:
            matrices = groups.own(stored).to(left.dtype)
            return grouped_product(left, matrices if inputs_first else matrices.mT, groups.ends)

        terms = []
        for left, right, scaling in self._adapters(name):  # never multiplied out, which would copy the experts
            down, up = (left, right) if inputs_first else (right, left)
            terms.append(times(times(rows, down) * scaling, up))
        if getattr(self.base, "has_bias", False):
            # As a product: the gradient of a look-up would be summed in bf16.
            bias = groups.own(getattr(self.base, f"{name}_bias")).to(rows.dtype)
            chosen = (groups.of_rows(rows)[:, None] == torch.arange(len(bias), device=rows.device)).to(rows.dtype)
            terms.append((chosen if scale is None else chosen * scale) @ bias)
        output = times(rows, getattr(self.base, name))
        while terms:
            output = output + terms.pop()
        return output

    def _adapters(self, name: str) -> list[tuple[Tensor, Tensor, float]]:
        return [
            wrapper.get_delta_factors(adapter)
            for wrapper in self.wrappers
            if wrapper.parameter_name == name and not (wrapper.disable_adapters or wrapper.merged)
            for adapter in wrapper.active_adapters
            if adapter in wrapper.lora_A
        ]


class _Groups:
    """A run of a layer's experts, and where the rows of each end."""

    def __init__(self, counts: Tensor, first: int) -> None:
        self.ends, self.first = counts.cumsum(0, dtype=torch.int32), first

    def own(self, stacked: Tensor) -> Tensor:
        stacked, count = stacked.to_local() if isinstance(stacked, DTensor) else stacked, self.ends.shape[0]
        return stacked if stacked.shape[0] == count else stacked[self.first : self.first + count]

    def of_rows(self, rows: Tensor) -> Tensor:
        places = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)
        return torch.searchsorted(self.ends, places, right=True)


def expert_layers(model: nn.Module) -> dict[str, ExpertLayer]:
    """By the name of the module that the model calls, with the hidden states, the chosen experts and their weights."""
    return dict(_layers_under(model, ""))


def _layers_under(module: nn.Module, path: str) -> Iterator[tuple[str, ExpertLayer]]:
    layer = ExpertLayer(module)
    if {"has_gate", "is_transposed"} <= vars(layer.base).keys() or type(layer.base).__name__ == LLAMA4_EXPERTS:
        if not _is_overridden(layer.base):
            yield path, layer
        return
    for name, child in module.named_children():
        yield from _layers_under(child, f"{path}.{name}" if path else name)


def _is_overridden(experts: nn.Module) -> bool:
    """A subclass with a `forward` of its own may compute anything, and keeps it."""
    own = [vars(kind)["forward"] for kind in type(experts).__mro__ if "forward" in vars(kind)]
    return any(each.__module__.partition(".")[0] not in _KNOWN_CODE for each in own)


def experts_per_token(model: nn.Module, name: str) -> int:
    """For the layer of that name. Its router knows, or the module that holds both, or the config."""
    holder = model.get_submodule(name.rpartition(".")[0])
    known = [getattr(module, "top_k", None) for module in holder.modules()]
    config = getattr(ExpertLayer(model.get_submodule(name)).base, "config", None)
    known += [getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return next(count for count in known if isinstance(count, int))


def active_shares(model: nn.Module) -> dict[nn.Parameter, float]:
    """For each weight of experts or of their adapters, the share of it that one token uses."""
    return {
        weight: experts_per_token(model, name) / layer.count
        for name, layer in expert_layers(model).items()
        for weight in layer.module.parameters()
    }


def active_parameters(model: nn.Module) -> int:
    """Those of the whole model, less the experts that a token is not sent to."""
    shares = active_shares(model)
    return round(sum(math.prod(source_shape(each)) * shares.get(each, 1) for each in model.parameters()))
