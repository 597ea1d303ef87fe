"""A model with a few blocks in each stack, one of which stands for all that are left out."""

import copy
import re
from typing import Any

import torch
from torch import nn

from ..models.build import build_empty
from ..models.parts import part_of_module
from ..parallel.blocks import Stack, find_stacks
from .job import Job

# The first three blocks and the last two are special: prefetching and offloading have to get going.
KEPT = 6
STAND_IN = -3


def part_of_stack(model: nn.Module, stack: Stack) -> str:
    return part_of_module(model, next(name for name, each in model.named_modules() if each is stack[0]))


def shrink(job: Job) -> tuple[Any, dict[str, int]]:
    """The small model's config and, for `language` and `vision`, the blocks that the stand-in counts for.

    A stack whose blocks are not all alike is left whole, which is slower to trace and as exact.
    """
    if job.sharding.blocks is not None or _names_layers(job.peft_config()):
        return job.config, {}
    model = build_empty(job.config, torch.bfloat16, job.source, causal=True)
    stacks = find_stacks(model, None)
    parts = [part_of_stack(model, stack) for stack in stacks]
    config, repeats = copy.deepcopy(job.config), {}
    vision = getattr(config, "vision_config", None)
    for part, stack in zip(parts, stacks, strict=True):
        section = {"language": config.get_text_config(), "vision": vision}.get(part)
        if section is None or parts.count(part) > 1 or not _alike(stack):
            continue
        # Qwen3-VL adds image features to its first few decoder blocks.
        kept = KEPT + (len(getattr(vision, "deepstack_visual_indexes", ())) if part == "language" else 0)
        if len(stack) > kept and _cut(section, len(stack), kept):
            repeats[part] = len(stack) - kept + 1
    return config, repeats


def _names_layers(peft_config: Any) -> bool:
    """Whether adapters may differ from block to block."""
    if getattr(peft_config, "layers_to_transform", None) is not None:
        return True
    keys = ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "layer_replication")
    values = (getattr(peft_config, key, None) or "" for key in keys)
    return any(re.search(r"(?<![a-zA-Z_])\d", str(each if isinstance(each, str) else list(each))) for each in values)


def _alike(stack: Stack) -> bool:
    shapes = [[(name, weight.shape) for name, weight in block.named_parameters()] for block in stack]
    return all(each == shapes[0] for each in shapes)


def _cut(section: Any, count: int, kept: int) -> bool:
    """Leave `kept` blocks in this part of the config, unless it tells its blocks apart."""
    key = next((key for key in ("depth", "num_hidden_layers") if getattr(section, key, None) == count), None)
    lists = {name: value for name, value in vars(section).items() if isinstance(value, list | tuple)}
    for_each = {name: value for name, value in lists.items() if len(value) == count}
    if key is None or any(name.endswith("indexes") for name in lists):
        return False
    if any(each != value[0] for value in for_each.values() for each in value):
        return False
    setattr(section, key, kept)
    for name, value in for_each.items():
        setattr(section, name, value[:kept])
    return True
