"""Shards the trainer's model, and each one that `model_init` makes later."""

import os
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from peft import PeftConfig
from transformers import TrainingArguments

from ..checkpoint.start import at_runs_revision
from ..data.types import tokenizer_of
from ..models.build import load_processor
from ..models.names import unwrap
from ..models.source import Source, locate
from ..models.tokenizer import bring_in_line
from ..parallel.assembly import assemble
from ..parallel.fsdp import Compute
from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig
from ..runtime.errors import UserError
from .arguments import model_section


@dataclass(frozen=True)
class ModelFactory:
    sharding: ShardingConfig
    stock_compute: Compute | None
    """Set where `TrainingArguments` alone decide the precision and the activation checkpointing."""
    layout: Layout
    peft_config: PeftConfig | None
    packed: bool

    def find(self, model: Any, args: TrainingArguments) -> tuple[Any, Source | None]:
        """A name becomes a `ModelConfig`, and its small files are fetched."""
        if not isinstance(model, str | os.PathLike | ModelConfig):
            return model, None
        model = model_section(model)
        if model.chat_template and not self.packed:
            raise UserError("model.chat_template is for raw rows. Pass data=DataConfig(), or leave it out.")
        return model, locate(at_runs_revision(model, args))

    def processor(self, model: Any, source: Source | None, given: Any) -> Any:
        """The trainer's `processing_class`. With new tokens there always is one, since the result has to hold it."""
        if source is None or not source.changes_tokenizer:
            return given
        ours = load_processor(source, model)
        if given is None:
            return ours
        bring_in_line(tokenizer_of(given), tokenizer_of(ours), source)
        return given

    def build(self, model: Any, args: TrainingArguments, source: Source | None = None) -> ShardedModel:
        options = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
        sharded = assemble(
            model,
            self.sharding,
            self.layout,
            peft_config=self.peft_config,
            source=source,
            packed=self.packed,
            stock_compute=self.stock_compute,
            compile_options={key: value for key, value in options.items() if value},
        )
        self.layout.set_timeout(args.ddp_timeout)
        can_allow = hasattr(sharded.model, "set_reduce_scatter_unused_params")
        if args.ddp_find_unused_parameters and not can_allow:
            raise UserError("ddp_find_unused_parameters needs a newer torch under FSDP2. Upgrade, or leave it out.")
        # In our own step, transformers' own models use the same weights on every rank.
        known = self.packed and type(unwrap(sharded.model)).forward.__module__.startswith("transformers.")
        if can_allow and self.layout.world_size > 1 and (args.ddp_find_unused_parameters or not known):
            sharded.gradients.allow_unused()
        return sharded

    def introduce(self, model: Any, accelerator: Accelerator) -> None:
        """Have accelerate add autocast where the stock Trainer would, and never wrap or move the model."""
        if self.stock_compute is not None:
            accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        model._is_accelerate_prepared = True

    @property
    def leaves_checkpointing_to_stock(self) -> bool:
        return self.stock_compute is not None and self.sharding.activation_checkpointing == "none"
