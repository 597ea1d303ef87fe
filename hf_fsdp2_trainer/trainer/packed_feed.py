"""The packed path: raw rows in, and a whole step at a time through our own runner."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments, set_seed
from transformers.trainer_utils import EvalLoopOutput

from ..checkpoint import identity
from ..data.batch.loader import Step, StepLoader, Steps
from ..data.batch.schedule import Schedule
from ..data.cache.bad_rows import UndecodableRows
from ..data.cache.store import StoredExamples
from ..data.types import tokenizer_of
from ..models.families import family_of
from ..models.generation import answer, room_for, stop_at
from ..models.limits import check_examples
from ..parallel.sharded_model import ShardedModel
from ..runtime import console, ranks
from ..runtime.errors import UserError
from ..step.costs import costs_of
from ..step.objective import Objective
from ..step.pieces import Cutter
from ..step.runner import StepRunner
from .display import describe_data, describe_stream, show_answers
from .feed import Feed, Stock, loader_options
from .meter import Meter
from .packed_data import PackedData
from .stop_tokens import warn_if_unlearnable
from .stream_loader import NoteBadRows, StreamLoader
from .tracked_settings import shown_to_trackers

_SHOWN_WHEN_SCORED = 3
_EVALUATION_PASSES = 4
"""Micro-batches that a rank gets at a time in evaluation: enough to pack well, few enough to hold pixels."""


class PackedFeed(Feed):
    _steps_type: type[Steps] = Steps

    def __init__(self, data: PackedData, objective: Objective, meter: Meter) -> None:
        self.data, self._config, self._objective, self._meter = data, data.config, objective, meter
        self._last_made: StreamLoader | None = None
        self._stream: StreamLoader | None = None
        """The one that is trained on. A script may ask for others, to look at."""
        self._undecodable: dict[str, UndecodableRows] = {}
        self._answers: list[dict[str, str]] = []
        self._batches: Iterator[Step] = iter(())
        self._ahead: list[Step] = []
        """The next of `_batches`, if it has been fetched early."""
        self._is_sound = False
        """Whether all ranks know that each could decode its part of the coming step."""

    def attach(self, sharded: ShardedModel) -> None:
        if self.data.train is not None:
            check_examples(sharded.model, self.data.train)
        for examples in self.data.eval_sets:
            check_examples(sharded.model, examples, self._config.eval_generations)
        stop_at(sharded.model, tokenizer_of(self.data.processor), self.data.stop_ids)
        self.runner = self._runner_for(sharded, self._objective)
        if sharded.compiled and self.data.codec and getattr(family_of(sharded.model.config), "bidirectional", False):
            console.say("Micro-batches that have an image run uncompiled: this model attends both ways within images.")
        self._model, self._layout, self._costs, self._probed = sharded.model, sharded.layout, costs_of(sharded), False

    def _runner_for(self, sharded: ShardedModel, objective: Objective) -> StepRunner:
        longest = min(self._config.max_length, self._config.token_budget) if sharded.compiled else None
        return StepRunner(sharded, objective, longest=longest)

    def weights_are_loaded(self) -> None:
        if not self._probed:
            self._probed = True
            self.runner.head.probe(self._layout.device)
            warn_if_unlearnable(self._model, tokenizer_of(self.data.processor), self.data.stop_ids)
            if not self.runner.head.chunked:
                console.say(
                    "The loss is taken from whole logits, not in chunks: this model changes them after its head."
                )

    def describe(self, dataset: Any, args: TrainingArguments) -> dict[str, Any]:
        return identity.describe_examples(self.data.training_examples(), self.data.batch_size)

    def summarise(self, steps: int) -> None:
        if self.data.stream is None:
            describe_data(self._train_steps, steps, self.data.notes, self.runner)
        else:
            describe_stream(self.data.stream, steps, self.data.notes, self.runner)
        self.data.warn_of_dropped_calls()

    @contextmanager
    def training(self, args: TrainingArguments) -> Iterator[None]:
        with shown_to_trackers(args, self._config, self.data.batch_size, self.runner.sharded.sharding):
            yield
        self.data.warn_of_dropped_calls()  # again, since the steps have scrolled it away

    def _steps(self, examples: StoredExamples, schedule: Schedule, runner: StepRunner | None = None) -> Steps:
        budget = None if (runner or self.runner).why_not_packed else self._config.token_budget
        layout = self._layout
        return self._steps_type(
            examples, schedule, self._costs, budget, self.data.codec, layout.data_rank, layout.data_size
        )

    def _loader(self, steps: Steps, args: TrainingArguments, **options: Any) -> StepLoader:
        options = loader_options(args, self._layout.data_rank) | options
        return StepLoader(steps, collate_fn=Cutter.of(self.runner.sharded), **options)

    def train_loader(self, stock: Stock, args: TrainingArguments) -> StepLoader | StreamLoader:
        if self.data.stream is not None:
            self._last_made = StreamLoader(self.data.stream, args, self._step_maker, self._without_bad_rows)
            return self._last_made
        self._train_steps = self._steps(self.data.training_examples(), self.data.schedule(args))
        return self._loader(self._train_steps, args)

    def _step_maker(self, examples: StoredExamples) -> Callable[[], Step]:
        check_examples(self._model, examples)
        steps = self._steps(examples, Schedule(len(examples), len(examples), None))
        return lambda: Cutter.of(self.runner.sharded)(replace(steps[0, 0], streamed=examples))

    def before_first_step(self) -> None:
        self._stream = self._last_made

    def resume(self, checkpoint: str, args: TrainingArguments) -> None:
        if self._stream is not None and not args.ignore_data_skip:
            self._stream.resume(checkpoint)

    def checkpoint_files(self) -> dict[str, bytes]:
        return self._stream.checkpoint_files() if self._stream else {}

    def after_training(self) -> None:
        self._batches, self._ahead, self._is_sound = iter(()), [], False  # which ends the loader's workers
        if self._stream is not None:
            self._stream.close()

    def _examples_of(self, step: Step) -> StoredExamples:
        return self.data.training_examples() if step.streamed is None else step.streamed

    def eval_loader(self, stock: Stock, rows: Any, args: TrainingArguments) -> StepLoader:
        if rows is None:
            raise UserError("There is nothing to evaluate on. Pass eval_dataset, or set data.eval.")
        examples = self.data.examples_of(rows)
        check_examples(self._model, examples, self._config.eval_generations)
        return self._loader(self._steps(examples, self._eval_schedule(examples)), args, persistent_workers=False)

    def _eval_schedule(self, examples: StoredExamples) -> Schedule:
        room = 0.9 * _EVALUATION_PASSES * self._config.token_budget * self._layout.data_size
        return Schedule(len(examples), max(self._layout.data_size, int(room / examples.lengths.mean())), None)

    def batch_size(self, stock: Stock) -> int:
        return self.data.batch_size

    def fetch(self, stock: Stock, batches: Iterator[Any], count: int, loader: Any, *, shifts: bool) -> tuple[Any, Any]:
        if batches is not self._batches:  # another epoch
            self._batches, self._ahead, self._is_sound = batches, [], False
        ahead, self._ahead = self._ahead, []
        return ahead or list(itertools.islice(batches, count)), None

    def look_ahead(self, control: TrainerControl, agree: Callable[[bool], bool]) -> None:
        """With images, the next step is fetched now. If it has no bad row, it needs no collective of its own."""
        pauses = control.should_save or control.should_evaluate
        ends = control.should_training_stop or control.should_epoch_stop
        if self.data.codec is not None and self._stream is None and not (pauses or ends or self._ahead):
            with self._meter.waiting_for_data():
                self._ahead = list(itertools.islice(self._batches, 1))
        self._is_sound = not agree(not self._ahead or bool(self._ahead[0].bad))

    def train(self, stock: Stock, batch: Step, args: TrainingArguments, done: int, optimizer: Any) -> Tensor:
        # So a resumed run has no random state to restore, on any number of ranks.
        key = [args.seed % 2**32, done, self._layout.rank]
        set_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        is_sound, self._is_sound = self._is_sound, False
        self._step = step = batch if is_sound else self._without_bad_rows(batch, self._examples_of(batch))
        self._switch("train", optimizer)
        metrics = self.runner.train(self._for_objective(step, self._examples_of(step), training=True))
        loss = metrics.pop("loss")
        shared = sum(
            len(each.prefixes.spread) - len(each.prefixes.kept) for each in step.micro_batches if each.prefixes
        )
        spared = shared * self._costs.flops / self._layout.context.size
        self._meter.count_step(step, self.flops_of(step), spared, metrics)
        if args.torch_empty_cache_steps and not done % args.torch_empty_cache_steps:
            clear_device_cache()
        return loss

    def _for_objective(self, step: Step, examples: StoredExamples, *, training: bool) -> Step:
        """With what the objective needs and the loader's workers don't know."""
        return step

    def _switch(self, mode: str, optimizer: Any) -> None:
        for each in (self._model, optimizer):
            if hasattr(each, mode):  # a schedule-free optimizer has modes too
                getattr(each, mode)()

    def flops_of(self, step: Step) -> float:
        """Over all ranks, with every example counted whole."""
        indices = np.array(step.indices, dtype=int)
        return self._costs.flops * sum(self._costs.of(self._examples_of(step), indices))

    def flops(self, stock: Stock, batch: Step) -> float:
        return self.flops_of(batch) / self._layout.world_size

    def count_tokens(self, stock: Stock, state: TrainerState) -> None:
        state.num_input_tokens_seen += self._step.tokens

    def rows_of_step(self, step: int) -> str:
        rows = [self._examples_of(self._step)[index].where for index in sorted(self._step.indices)]
        return "; ".join(rows[:64]) + (f"; and {len(rows) - 64} more" if len(rows) > 64 else "")

    def _without_bad_rows(self, step: Step, examples: StoredExamples, note: NoteBadRows | None = None) -> Step:
        """Tell all ranks of the examples that one of them could not decode. A stream has its own `note` of them."""
        if self.data.codec is None or not ranks.largest([len(step.bad)])[0]:
            return step
        found = ranks.gather(step.bad)
        bad = {index: why for theirs in found for index, why in theirs.items()}
        for index, why in bad.items():
            if sum(index in theirs for theirs in found) < self._layout.context.size:  # their rows would differ
                raise UserError(
                    f"{why}\nOther ranks of its context group could read it. Give all ranks the same files."
                )
        known = UndecodableRows(len(examples), skip=self._config.on_bad_row == "skip")
        (note or self._undecodable.setdefault(examples.fingerprint, known).add)(bad)
        kept = [index for index in step.indices if index not in bad]  # a mix can have one twice in a step
        return replace(
            step,
            micro_batches=[replace(batch, any_pixels=None) for batch in step.micro_batches],
            examples=len(kept),
            tokens=int(examples.lengths[kept].sum()),
            label_tokens=int(examples.label_counts[kept].sum()),
            indices=tuple(kept),
            bad={},
        )

    def evaluate(
        self, stock: Stock, loader: Any, prefix: str, done: int, optimizer: Any, after_batch: Callable[[], None]
    ) -> EvalLoopOutput:
        self._switch("eval", optimizer)
        sums, examples, count = [], 0, 0
        for planned in loader:
            step = self._without_bad_rows(planned, loader.dataset)
            sums.append(self.runner.evaluate(self._for_objective(step, loader.dataset, training=False)))
            examples, count = examples + step.examples, count + self._objective.denominator(step)
            after_batch()
        totals = ranks.total([sum(torch.stack([each[name] for each in sums]).tolist()) for name in sums[0]])
        metrics = {name: total / count for name, total in zip(sums[0], totals, strict=True)}
        metrics |= self._generate(loader.dataset, done)
        return EvalLoopOutput(None, None, {f"{prefix}_{name}": value for name, value in metrics.items()}, examples)

    def _generate(self, examples: StoredExamples, done: int) -> dict[str, float]:
        """Answer the set's first `data.eval_generations` prompts, and give `data.metrics`."""
        bad = self._undecodable.get(examples.fingerprint, ())
        if not (prompts := examples.first_prompts(self._config.eval_generations, bad)):
            return {}
        tokenizer, place = tokenizer_of(self.data.processor), (self._layout.prompt_rank, self._layout.prompt_size)
        texts = answer(self._model, tokenizer, prompts, self.data.codec, room_for(prompts, tokenizer), *place)
        self._answers = show_answers(prompts, texts, done, _SHOWN_WHEN_SCORED if self._config.metrics else None)
        return self.data.measures.score(prompts, texts)

    def measured_on(self, key: str | None) -> str | None:
        return self.data.measures.measured_on.get(key or "")

    def take_answers(self) -> list[dict[str, str]]:
        answers, self._answers = self._answers, []
        return answers


def check_packable(*, own_loss: bool, collator: Any, metrics: Any) -> None:
    """Refuse the stock arguments that the packed path would never call."""
    if own_loss:
        problem = "a loss of your own would see packed rows, which changes its meaning"
    elif collator is not None:
        problem = "rows are templated and packed for you, so data_collator would not run"
    elif metrics is not None:
        problem = "logits are never whole, so compute_metrics would have nothing to read"
    else:
        return
    raise UserError(f"With data=, {problem}.\nLeave out data=, and pass a tokenised dataset and a collator.")
