"""The packed path's data: raw rows in, balanced steps out."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import TrainingArguments

from ..data.batch.loader import Costs, Step, StepLoader, Steps
from ..data.batch.schedule import Schedule, batch_size_of
from ..data.cache.preparation import prepare_data
from ..data.types import Examples, Prompt
from ..models import nf4
from ..models.build import apply_chat_template, load_processor, tokenizer_of
from ..models.families import make_codec, patch_cost
from ..models.generation import stop_at
from ..models.hub import locate, source_of_loaded
from ..models.names import unwrap
from ..models.parts import parts_of
from ..models.source import Source
from ..parallel.sharded_model import ShardedModel
from ..recipe.data_config import DataConfig
from ..recipe.model_config import ModelConfig
from ..runtime import console, ranks
from ..runtime.errors import UserError
from ..step.runner import StepRunner

_MOST_BAD = 0.05
_EVALUATION_PASSES = 4
"""Micro-batches that a rank gets at a time in evaluation: enough to pack well, few enough to hold pixels."""


class Tuned:
    """Made before the model is, so that bad data is found before any weight is read."""

    def __init__(
        self,
        config: DataConfig,
        args: TrainingArguments,
        model_config: Any,
        processor: Any,
        train_rows: Any,
        eval_rows: Any,
    ) -> None:
        for name, rows in (("train", train_rows), ("eval", eval_rows)):
            if rows is not None and getattr(config, name) is not None:
                raise UserError(f"Both {name}_dataset and data.{name} are given. Keep one of them.")
        if getattr(model_config.get_text_config(), "output_router_logits", False):
            raise UserError(
                "The model's output_router_logits adds a balancing loss that would depend on how examples are "
                "packed.\nSet it to false in the model's config, or pass your own dataset and collator."
            )
        self.config, self.processor = config, processor
        self._known: list[Any] = []
        self._args, self._model_config = args, model_config
        self._seed = args.seed if args.data_seed is None else args.data_seed
        self.codec = make_codec(model_config, processor, config)
        named = eval_rows if isinstance(eval_rows, dict) else None
        prepared = prepare_data(
            config,
            processor,
            codec=self.codec,
            train_rows=train_rows,
            eval_rows=None if named else eval_rows,
            seed=self._seed,
            need_train=train_rows is not None or config.train is not None,
        )
        self.train, self.notes = prepared.train, prepared.notes
        self.eval: Any = {key: self.examples_of(rows) for key, rows in named.items()} if named else prepared.eval
        self._known = [self.train, *(self.eval.values() if isinstance(self.eval, dict) else [self.eval])]
        self._stop_ids = prepared.stop_ids
        prepared.check_lengths(config)
        self.batch_size = batch_size_of(config, self.train.lengths) if self.train is not None else 0
        if self.eval is None and (config.eval_generations or args.eval_strategy != "no" or args.eval_on_start):
            raise UserError(
                "An evaluation is asked for (data.eval_generations, training.eval_strategy or "
                "training.eval_on_start), but there is nothing to evaluate on. Set data.eval."
            )
        if self.train is not None and args.dataloader_drop_last and len(self.train) < self.batch_size:
            raise UserError(
                f"training.dataloader_drop_last leaves no step: there are {len(self.train)} examples and "
                f"{self.batch_size} in a batch. Lower data.batch_size."
            )
        self._undecodable: dict[tuple[str, int], str] = {}

    def examples_of(self, rows: Any) -> Examples:
        """Raw rows that are handed to `evaluate`."""
        if any(rows is known for known in self._known):
            return rows
        config = replace(self.config, train=None, eval=None)
        prepared = prepare_data(config, self.processor, codec=self.codec, eval_rows=rows, need_train=False)
        for note in prepared.notes:
            console.say(note)
        assert prepared.eval is not None
        prepared.check_lengths(config)
        return prepared.eval

    def attach(self, sharded: ShardedModel) -> None:
        stop_at(sharded.model, tokenizer_of(self.processor), self._stop_ids)
        self.runner = StepRunner(sharded, longest=min(self.config.max_length, self.config.token_budget))
        blocks = sharded.language_blocks
        weights = [weight for block in blocks for weight in block.parameters()] or list(sharded.model.parameters())
        body = sum(int(np.prod(nf4.source_shape(weight))) for weight in weights)
        text = self._model_config.get_text_config()
        head = unwrap(sharded.model).get_output_embeddings()  # type: ignore[operator]
        parts = parts_of(sharded.model)
        tower_learns = any(p.requires_grad for n, p in sharded.model.named_parameters() if parts[n] == "vision")
        self.costs = Costs(
            per_token_pair=len(blocks) * text.hidden_size / body,
            per_label=head.weight.numel() / body if head is not None else 0.0,
            per_patch=patch_cost(self._model_config, frozen=not tower_learns),
        )
        # Two for each weight on the way in, two on the way back, and two more for a weight's own gradient.
        self._flops_per_cost = 4 * body + 2 * sum(weight.numel() for weight in weights if weight.requires_grad)

    def _steps(self, examples: Examples, schedule: Schedule) -> Steps:
        budget = None if self.runner.why_not_packed else self.config.token_budget
        return Steps(examples, schedule, self.costs, budget, self.codec, ranks.rank(), ranks.world_size())

    @functools.cached_property
    def train_steps(self) -> Steps:
        if self.train is None:
            raise UserError("There is nothing to train on. Pass train_dataset, or set data.train.")
        seed = self._seed if self.config.shuffle else None
        return self._steps(
            self.train, Schedule(len(self.train), self.batch_size, seed, self._args.dataloader_drop_last)
        )

    def eval_loader(self, examples: Examples, **options: Any) -> StepLoader:
        room = 0.9 * _EVALUATION_PASSES * self.config.token_budget * ranks.world_size()
        size = max(ranks.world_size(), int(room / examples.lengths.mean()))
        return StepLoader(self._steps(examples, Schedule(len(examples), size, None)), **options)

    def flops(self, step: Step) -> float:
        assert self.train is not None
        return self._flops_per_cost * sum(self.costs.of(self.train, np.array(step.indices, dtype=int)))

    def spared_flops(self, step: Step) -> float:
        """The part of `flops` that shared beginnings save this rank."""
        shared = [batch.prefixes for batch in step.micro_batches if batch.prefixes]
        return self._flops_per_cost * sum(len(each.spread) - len(each.kept) for each in shared)

    def without_bad_rows(self, step: Step, examples: Examples) -> Step:
        """Tell all ranks of the examples that one of them could not decode."""
        if self.codec is None or not ranks.largest([len(step.bad)])[0]:
            return step
        bad = {index: why for theirs in ranks.gather(step.bad) for index, why in theirs.items()}
        if self.config.on_bad_row == "stop":
            raise UserError(
                f"{bad[min(bad)]}\nMend the row, or set data.on_bad_row=skip to leave such rows out "
                "(they are counted and listed)."
            )
        for index, why in sorted(bad.items()):
            if (examples.fingerprint, index) not in self._undecodable:
                self._undecodable[examples.fingerprint, index] = why
                console.warn(f"skipped ({len(self._undecodable)} so far): {why}")
        count = sum(fingerprint == examples.fingerprint for fingerprint, _ in self._undecodable)
        if count > _MOST_BAD * len(examples):
            raise UserError(
                f"{count} of {len(examples)} rows could not be decoded, which is over {_MOST_BAD:.0%}. "
                "Fix the rows that are listed above."
            )
        return Step(
            step.micro_batches,
            step.examples - len(bad),
            step.tokens - int(examples.lengths[list(bad)].sum()),
            step.label_tokens - int(examples.label_counts[list(bad)].sum()),
            tuple(index for index in step.indices if index not in bad),
        )

    def prompts(self, examples: Examples) -> list[Prompt]:
        """The first `data.eval_generations` rows that have a prompt."""
        found: list[Prompt] = []
        for index in range(len(examples) if self.config.eval_generations else 0):
            if (examples.fingerprint, index) not in self._undecodable and (prompt := examples.prompt(index)):
                found.append(prompt)
            if len(found) == self.config.eval_generations:
                break
        if self.config.eval_generations and not found:
            raise UserError("data.eval_generations needs rows with a prompt and an answer, and data.eval has none.")
        return found


def processor_for(model: Any, source: Source | None, given: Any) -> Any:
    """The tokenizer or processor that was `given`, or else the model's own."""
    config = model if isinstance(model, ModelConfig) else ModelConfig("loaded")
    if given is not None:
        apply_chat_template(given, config)
        return given
    if source is None:
        own = unwrap(model).config
        found = ranks.on_main(lambda: source_of_loaded(own))
        if found is None:
            raise UserError("data= needs the model's tokenizer. Pass it as processing_class.")
        source = locate(ModelConfig(found.name, found.revision))
    return load_processor(source, config)
