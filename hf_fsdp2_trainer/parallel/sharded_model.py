"""A model that is spread over the ranks: loading it, running it and saving it."""

import functools
import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..models import lora
from ..models.names import adapters_of
from ..models.parts import part_of_module
from ..models.source import Source
from ..recipe.sharding_config import ShardingConfig
from ..runtime import console, ranks
from ..runtime.errors import Failure
from ..weights.exporter import save_result
from ..weights.frozen import FrozenWeights, base_tensors, edited
from ..weights.load import load_adapter, load_from_rank0, load_pretrained
from ..weights.new_rows import unlike_the_files
from ..weights.shards import model_tensors
from . import oom
from .activation_offload import offloading
from .blocks import Stack
from .compilation import compiles
from .layout import Layout
from .loose_gradients import LooseGradients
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

    def __post_init__(self) -> None:
        self.frozen, self.gradients = FrozenWeights(self.model), LooseGradients(self.model)
        self._failure: str | None = None

    def load(self, skip: Collection[str] = ()) -> None:
        """Fill in the weights on every rank. Only the first call does anything. A checkpoint has those in `skip`."""
        if self._failure is not None:
            raise Failure(f"the model has no weights, since loading them failed: {self._failure}\nBuild it again.")
        if self.weights_in_hand is None:
            return
        values, self.weights_in_hand = self.weights_in_hand, None
        with self.filling():
            self._fill(values, set(skip))

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Around what writes the shards. If it fails they hold anything, and must never be run or saved."""
        try:
            with torch.no_grad(), oom.while_loading(self.model, self.sharding):
                yield
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            raise

    def _fill(self, values: dict[str, torch.Tensor], skip: set[str]) -> None:
        names, resumed = ranks.on_main(lambda: set(values)), bool(skip)
        tensors, base = model_tensors(self.model), base_tensors(self.model)
        in_hand = {id(tensors[name]) for name in names}
        from_files = {name for name, tensor in tensors.items() if id(tensor) not in in_hand}
        # Frozen values that cost no download are loaded all the same, to see whether the checkpoint's differ.
        skip -= {name for name in names & base.keys() if not base[name].requires_grad}
        if adapters_of(self.model) and from_files - skip:
            skip -= from_files - dict(self.model.named_parameters(remove_duplicate=False)).keys()
        may_be_saved = adapters_of(self.model) or any(tensor.requires_grad for tensor in tensors.values())
        differing = ranks.on_main(lambda: edited(self.model, values, self.source)) if may_be_saved else []
        if from_files:
            assert self.source is not None
            load_pretrained(self.model, self.source, skip=skip | names)
        if names:
            load_from_rank0(self.model, values, skip=skip | from_files)
        if may_be_saved:
            grown = unlike_the_files(self.model, self.source.vocabulary if self.source else None)
            self.frozen.note(other_than=skip | set(differing) | grown)
        if self.source is not None and self.source.adapter is not None:
            if not resumed:  # else a checkpoint has a newer adapter
                load_adapter(self.model, self.source.adapter)
        elif from_files and not resumed:
            lora.start_magnitudes(self.model)
        if self.source is not None and differing and adapters_of(self.model):
            fate = "Those in 4 bits are not saved" if self.sharding.quantize else "They are saved with the adapter"
            console.warn(f"some frozen weights differ from {self.source.name}'s, such as {differing[0]}. {fate}.")

    def revert(self, skip: Collection[str]) -> None:
        """Before an earlier checkpoint is loaded: what it left out, and has changed since, is read again."""
        if (changed := self.frozen.changed() - set(skip)) and self.source is not None:
            load_pretrained(self.model, self.source, skip=model_tensors(self.model).keys() - changed)

    def save(self, folder: str | os.PathLike[str], processor: Any = None, **options: Any) -> None:
        """Write a Hugging Face folder. Every rank takes part. `options` are those of `save_result`."""
        ranks.expect_everyone("Saving the model")
        refuse_if_parked(self.model)
        self.load()
        options = {"source": self.source, "processor": processor, "dtype": self.result_dtype} | options
        own = self.frozen.own() if adapters_of(self.model) else ()
        save_result(self.model, os.fspath(folder), own=own, **options)

    @functools.cached_property
    def language_blocks(self) -> list[Any]:
        """The blocks that run in every forward pass."""
        blocks = {block for stack in self.stacks for block in stack}
        named = self.model.named_modules()
        return [block for name, block in named if block in blocks and part_of_module(self.model, name) == "language"]

    @property
    def compiled(self) -> bool:
        """Whether the blocks are, with `compile: auto` settled."""
        return compiles(self.sharding, self.layout.device)

    def offloading_activations(self) -> AbstractContextManager[None]:
        """Around a forward pass."""
        wanted = self.sharding.activation_offload and torch.is_grad_enabled()
        return offloading(block for stack in self.stacks for block in stack) if wanted else nullcontext()

    def begin_micro_batch(self, *, last: bool) -> None:
        """Replicas need agree only once a step. Until then the sums stay on the device, which offload forbids."""
        if self.layout.replicas > 1 and not self.sharding.cpu_offload:
            for block in self.language_blocks:
                block.set_requires_all_reduce(last, recurse=False)
