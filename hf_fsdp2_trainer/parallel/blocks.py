"""The repeated blocks of a model, each of which becomes an FSDP unit."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..runtime.errors import UserError

Stack = list[nn.Module]
"""Blocks that run one after another."""

Forward = Callable[..., Any]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def find_stacks(model: nn.Module, names: list[str] | None) -> list[Stack]:
    """The model's blocks, by the module that holds them. `names` are class names."""
    if names is not None:
        classes = {type(module).__name__ for module in model.modules() if module is not model}
        if unknown := sorted(set(names) - classes):
            raise UserError(
                f"sharding.blocks: the model has no module of the class {', '.join(unknown)}.\n"
                f"It has {', '.join(sorted(classes))}."
            )
        stacks = list(_outermost(model, lambda _, module: type(module).__name__ in names))
    else:
        declared = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

        def is_declared(parent: nn.Module, module: nn.Module) -> bool:
            known = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in declared
            return known and isinstance(parent, nn.ModuleList)

        stacks = list(_outermost(model, is_declared)) or list(_outermost(model, _is_listed))
    stacks = _without_shared_weights(model, stacks)
    if not stacks and names:
        raise UserError(
            f"sharding.blocks: in {type(model).__name__}, those have no weights of their own to shard.\n"
            "Name the classes of its repeated layers in sharding.blocks."
        )
    return stacks


def _is_listed(parent: nn.Module, module: nn.Module) -> bool:
    return isinstance(parent, nn.ModuleList | nn.Sequential) and not isinstance(module, _CONTAINERS)


def _outermost(parent: nn.Module, is_block: Callable[[nn.Module, nn.Module], bool]) -> Iterator[Stack]:
    stack = [child for child in parent.children() if is_block(parent, child) and any(True for _ in child.parameters())]
    if stack:
        yield stack
    for child in parent.children():
        if child not in stack:
            yield from _outermost(child, is_block)


def _without_shared_weights(model: nn.Module, stacks: list[Stack]) -> list[Stack]:
    """A weight belongs to one unit, so a block that shares one with another module stays in the root."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    kept = [
        [block for block in stack if all(everywhere[weight] == count for weight, count in uses(block).items())]
        for stack in stacks
    ]
    return [stack for stack in kept if stack]


def wrap_forward(blocks: list[nn.Module], wrap: Callable[[Forward, nn.Module], Forward]) -> None:
    """Give each block a subclass of its own class, as `fully_shard` does, and no wrapper module.

    So parameters keep their names, and the blocks of one class share one compiled function.
    """
    subclasses: dict[type, type] = {}
    for block in blocks:
        own = type(block)
        if own not in subclasses:
            members = {"forward": wrap(own.forward, block), "__module__": own.__module__}
            subclasses[own] = type(own.__name__, (own,), members)
        block.__class__ = subclasses[own]
