"""The packed path's examples. They are made before the model is, so bad data is found before any weight is read."""

from dataclasses import replace
from typing import Any

from transformers import TrainingArguments

from ..data.batch.mix import schedule_of
from ..data.batch.schedule import Schedule, batch_size_of
from ..data.cache.preparation import prepare_data
from ..data.cache.store import StoredExamples
from ..data.stream.stream import StreamSetup
from ..models.build import apply_chat_template, load_config, load_processor
from ..models.families import make_codec
from ..models.names import unwrap
from ..models.source import Source, locate, source_of_loaded
from ..recipe.data_config import DataConfig
from ..recipe.model_config import ModelConfig
from ..runtime import console, ranks
from ..runtime.errors import UserError
from . import preflight
from .feed import data_seed
from .measures import Measures


class PackedData:
    def __init__(
        self,
        config: DataConfig,
        args: TrainingArguments,
        model: Any,
        source: Source | None,
        processor: Any,
        train_rows: Any,
        eval_rows: Any,
        *,
        pairs: bool,
    ) -> None:
        for name, rows in (("train", train_rows), ("eval", eval_rows)):
            if rows is not None and getattr(config, name) is not None:
                raise UserError(f"Both {name}_dataset and data.{name} are given. Keep one of them.")
        self.config, self.processor = config, _processor_for(model, source, processor)
        self._pairs = pairs
        self.model_config = model_config = load_config(source) if source else unwrap(model).config
        preflight.check_config(model_config, config)
        self.codec = make_codec(model_config, self.processor, config)
        named = eval_rows if isinstance(eval_rows, dict) else None
        prepared = prepare_data(
            config,
            self.processor,
            codec=self.codec,
            train_rows=train_rows,
            eval_rows=None if named else eval_rows,
            seed=data_seed(args),
            need_train=train_rows is not None or config.train is not None,
            pairs=pairs,
        )
        prepared.check_lengths(config)
        self.train, self.notes, self.stop_ids = prepared.train, prepared.notes, prepared.stop_ids
        self.eval: Any = {key: self._prepare(rows) for key, rows in named.items()} if named else prepared.eval
        if any(prepared.eval_sets):  # some set has a tag
            self.eval = prepared.eval_sets
        self.warn_of_dropped_calls = prepared.warn_of_dropped_calls
        self.batch_size = batch_size_of(config, self.train) if self.train is not None else 0
        self.stream: StreamSetup | None = None
        """With it, `train` has only the first rows."""
        if config.streaming and self.train is not None:
            self.stream = StreamSetup(config, prepared, self.processor, self.codec, pairs, self.batch_size)
        preflight.check_data(config, args, self.train, self.eval_sets)
        self.measures = Measures(config, self.eval if isinstance(self.eval, dict) else prepared.eval_sets)
        self.measures.check_best_metric(args)
        if config.metrics and not config.eval_generations:
            self.notes.append("data.metrics is for `hf-fsdp2 evaluate` alone until data.eval_generations is set.")

    @property
    def eval_sets(self) -> list[StoredExamples]:
        return list(self.eval.values()) if isinstance(self.eval, dict) else [self.eval] * (self.eval is not None)

    def training_examples(self) -> StoredExamples:
        if self.train is None:
            raise UserError("There is nothing to train on. Pass train_dataset, or set data.train.")
        return self.train

    def schedule(self, args: TrainingArguments) -> Schedule:
        seed = data_seed(args) if self.config.shuffle else None
        return schedule_of(self.training_examples(), self.batch_size, seed, args.dataloader_drop_last)

    def examples_of(self, rows: Any) -> StoredExamples:
        """What is handed to `evaluate`: our own examples, or raw rows."""
        return rows if any(rows is each for each in (self.train, *self.eval_sets)) else self._prepare(rows)

    def _prepare(self, rows: Any) -> StoredExamples:
        config = replace(self.config, train=None, eval=None)
        prepared = prepare_data(
            config, self.processor, codec=self.codec, eval_rows=rows, need_train=False, pairs=self._pairs
        )
        for note in prepared.notes:
            console.say(note)
        prepared.warn_of_dropped_calls()
        assert prepared.eval is not None
        prepared.check_lengths(config)
        return prepared.eval


def _processor_for(model: Any, source: Source | None, processor: Any) -> Any:
    """The user's tokenizer or processor, or else the model's own."""
    config = model if isinstance(model, ModelConfig) else ModelConfig("loaded")
    if processor is not None:
        apply_chat_template(processor, config)
        return processor
    if source is None:
        found = ranks.on_main(lambda: source_of_loaded(unwrap(model).config))
        if found is None:
            raise UserError("data= needs the model's tokenizer. Pass it as processing_class.")
        source = locate(ModelConfig(found.name, found.revision))
    return load_processor(source, config)
