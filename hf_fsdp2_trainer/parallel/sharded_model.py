"""A model that is spread over the ranks: loading it, running it and saving it."""

import functools
import os
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..models import lora
from ..models.parts import part_of_module
from ..models.source import Source
from ..recipe.sharding_config import ShardingConfig
from ..runtime import ranks
from ..weights.exporter import save_result
from ..weights.load import load_adapter, load_from_rank0, load_pretrained
from ..weights.shards import model_tensors
from . import oom
from .activation_offload import offloading
from .blocks import Stack
from .layout import Layout
from .model_hooks import ModelHooks
from .parking import refuse_if_parked


@dataclass
class ShardedModel:
    """A sharded model. Its shards have memory, and no values until `load`."""

    model: Any
    source: Source | None
    layout: Layout
    sharding: ShardingConfig
    stacks: list[Stack]
    result_dtype: torch.dtype | None
    """What to save in. None is what the source's files have."""
    renamed: dict[nn.Parameter, str]
    """The name of each parameter of the model that was handed in."""
    weights_in_hand: dict[str, torch.Tensor] | None
    """Values that came with the model, not from its files. None once loaded."""
    hooks: ModelHooks = field(init=False)

    def load(self, skip: Collection[str] = ()) -> None:
        """Fill in the weights, except those named, on every rank. Only the first call does anything."""
        if self.weights_in_hand is None:
            return
        values, self.weights_in_hand = self.weights_in_hand, None
        names = ranks.on_main(lambda: set(values))
        tensors = model_tensors(self.model)
        in_hand = {id(tensors[name]) for name in names}
        from_files = {name for name, tensor in tensors.items() if id(tensor) not in in_hand}
        with torch.no_grad(), oom.while_loading(self.model, self.sharding):
            if from_files:
                assert self.source is not None
                load_pretrained(self.model, self.source, skip={*skip, *names})
            if names:
                load_from_rank0(self.model, values, skip={*skip, *from_files})
            if self.source is not None and self.source.adapter is not None:
                if not skip:  # else a checkpoint has a newer adapter
                    load_adapter(self.model, self.source.adapter)
            elif from_files and not skip:
                lora.start_magnitudes(self.model)

    def save(self, folder: str | os.PathLike[str], processor: Any = None, **options: Any) -> None:
        """Write a Hugging Face folder. Every rank takes part. `options` are those of `save_result`."""
        ranks.expect_everyone("Saving the model")
        refuse_if_parked(self.model)
        self.load()
        options = {"source": self.source, "processor": processor, "dtype": self.result_dtype} | options
        save_result(self.model, os.fspath(folder), **options)

    @functools.cached_property
    def language_blocks(self) -> list[Any]:
        """The blocks that run in every forward pass."""
        blocks = {block for stack in self.stacks for block in stack}
        named = self.model.named_modules()
        return [block for name, block in named if block in blocks and part_of_module(self.model, name) == "language"]

    def offloading_activations(self) -> AbstractContextManager[None]:
        """Around a forward pass."""
        wanted = self.sharding.activation_offload and torch.is_grad_enabled()
        return offloading() if wanted else nullcontext()

    def begin_micro_batch(self, *, last: bool) -> None:
        """Replicas need agree only once a step. Until then the sums stay on the device, which offload forbids."""
        if self.layout.replicas > 1 and not self.sharding.cpu_offload:
            for block in self.language_blocks:
                block.set_requires_all_reduce(last, recurse=False)
