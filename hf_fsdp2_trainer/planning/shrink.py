"""A model with a few blocks in each stack, some of which stand for all that are left out."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..models.build import build_empty
from ..models.parts import part_of_module
from ..parallel.blocks import Stack, find_stacks
from .job import Job

# The first three blocks and the last two are special: prefetching and offloading have to get going. So is one on each
# side of the place where activation checkpointing ends.
_FIRST, _LAST, _BORDER = 3, 2, 1
_LONGEST_PATTERN = 8


@dataclass(frozen=True)
class SmallModel:
    config: Any
    checkpointed_blocks: int | None
    counts: dict[str, list[int]] = field(default_factory=dict)
    """For `language` and `vision`, how many blocks each of the small model's stands for."""


def part_of_stack(model: nn.Module, stack: Stack) -> str:
    return part_of_module(model, next(name for name, each in model.named_modules() if each is stack[0]))


def unshrunk(job: Job) -> SmallModel:
    return SmallModel(job.config, job.sharding.checkpointed_blocks)


def shrink(job: Job) -> SmallModel:
    """A stack whose blocks follow no pattern is left whole, which is slower to trace and as exact."""
    if job.sharding.blocks is not None or _names_layers(job.peft_config()):
        return unshrunk(job)
    model = build_empty(job.config, torch.bfloat16, job.source, causal=True)
    stacks = find_stacks(model, None)
    parts = [part_of_stack(model, stack) for stack in stacks]
    config, checkpointed, counts = copy.deepcopy(job.config), job.sharding.checkpointed_blocks, {}
    vision = getattr(config, "vision_config", None)
    for part, stack in zip(parts, stacks, strict=True):
        section = {"language": config.get_text_config(), "vision": vision}.get(part)
        if section is None or parts.count(part) > 1:
            continue
        # Qwen3-VL adds image features to its first few decoder blocks.
        first = _FIRST + (len(getattr(vision, "deepstack_visual_indexes", ())) if part == "language" else 0)
        if not (period := _period(_kinds(stack, section), first)):
            continue
        border = len(stack) if checkpointed is None or part != "language" else min(checkpointed, len(stack))
        before = _counts(range(border), len(stack), first, period)
        kept = before + _counts(range(border, len(stack)), len(stack), first, period)
        if len(kept) < len(stack) and _cut(section, len(stack), len(kept)):
            counts[part] = kept
            if checkpointed and part == "language":
                checkpointed = len(before)
    return SmallModel(config, checkpointed, counts)


def _counts(run: range, blocks: int, first: int, period: int) -> list[int]:
    """For a run of blocks that are checkpointed alike. One turn of the pattern stands for all whole turns in it."""
    head = max(first - run.start, _BORDER)
    tail = max(_LAST - (blocks - run.stop), _BORDER)
    turns = (len(run) - head - tail) // period
    if turns < 2:
        return [1] * len(run)
    return [1] * head + [turns] * period + [1] * (len(run) - head - turns * period)


def _names_layers(peft_config: Any) -> bool:
    """Whether adapters may differ from block to block."""
    if getattr(peft_config, "layers_to_transform", None) is not None:
        return True
    keys = ("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "layer_replication")
    values = (getattr(peft_config, key, None) or "" for key in keys)
    return any(re.search(r"(?<![a-zA-Z_])\d", str(each if isinstance(each, str) else list(each))) for each in values)


def _lists(section: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(section).items() if isinstance(value, list | tuple)}


def _kinds(stack: Stack, section: Any) -> list[Any]:
    """What tells one block from another: its shapes, its switches, and what the config lists for it."""
    listed = [value for value in _lists(section).values() if len(value) == len(stack)]
    return [
        (
            [(name, weight.shape) for name, weight in block.named_parameters()],
            [value for module in block.modules() for value in vars(module).values() if isinstance(value, bool)],
            [value[place] for value in listed],
        )
        for place, block in enumerate(stack)
    ]


def _period(kinds: Sequence[Any], first: int) -> int | None:
    """After how many blocks the kinds repeat, such as 2 where every other has a sliding window."""
    return next((step for step in range(1, _LONGEST_PATTERN + 1) if kinds[first:-step] == kinds[first + step :]), None)


def _cut(section: Any, count: int, kept: int) -> bool:
    """Leave the first `kept` blocks in this part of the config, unless it names blocks by their places."""
    key = next((key for key in ("depth", "num_hidden_layers") if getattr(section, key, None) == count), None)
    lists = _lists(section)
    if key is None or any(name.endswith("indexes") for name in lists):
        return False
    setattr(section, key, kept)
    for name, value in lists.items():
        if len(value) == count:
            setattr(section, name, value[:kept])
    return True
