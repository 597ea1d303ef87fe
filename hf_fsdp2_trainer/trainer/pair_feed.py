"""The packed path for pairs of answers, and DPO's reference pass."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.reference_scores import IN_CHECKPOINT, IN_FOLDER, ReferenceScores
from ..data.batch.loader import Step, Steps
from ..data.batch.pair_steps import PairSteps
from ..data.batch.schedule import ListedSchedule, Schedule
from ..data.cache.store import StoredExamples
from ..models.generation import evaluating
from ..models.limits import check_examples
from ..models.names import adapters_of
from ..parallel.sharded_model import ShardedModel
from ..runtime import console, ranks
from ..runtime.errors import Failure, Stopped, UserError
from ..runtime.progress_bar import progress_bar
from ..step.objective import Objective
from ..step.preference import AnswerLogProbs
from ..step.runner import StepRunner
from .feed import Stock
from .meter import Meter
from .packed_data import PackedData
from .packed_feed import PackedFeed
from .reference_model import ReferenceModel, fingerprints

SECONDS_BETWEEN_SAVES = 10.0
"""The most of a reference pass that a kill can undo, beside the step in hand."""

Visits = tuple[StoredExamples, Schedule, int]
"""Examples, and how many steps of their schedule will be run."""


class PairFeed(PackedFeed):
    _steps_type = PairSteps

    def attach(self, sharded: ShardedModel) -> None:
        for key in ("velora_config", "monteclora_config"):
            if any(getattr(config, key, None) for config in adapters_of(sharded.model).values()):
                raise UserError(
                    f"lora.{key} acts only in training mode, and pairs are trained in evaluation mode, with no "
                    "dropout.\nLeave it out. For a saved adapter, merge it first: hf-fsdp2 export ADAPTER OUT --merge"
                )
        super().attach(sharded)

    def _switch(self, mode: str, optimizer: Any) -> None:
        super()._switch(mode, optimizer)
        self._model.eval()  # dropout would add noise to the difference between two answers

    def _for_objective(self, step: Step, examples: StoredExamples, *, training: bool) -> Step:
        # An evaluation's steps depend on the number of ranks, and its loss must not.
        counts = examples.chosen_labels[list(step.indices)] if training else examples.chosen_labels
        mean = float(counts.mean()) if len(counts) else 1.0
        batches = []
        for batch in step.micro_batches:
            assert batch.pairs is not None
            reference = self._reference_of(examples, list(batch.pairs.indices))
            batches.append(replace(batch, pairs=replace(batch.pairs, mean_chosen_tokens=mean, reference=reference)))
        return replace(step, micro_batches=batches)

    def _reference_of(self, examples: StoredExamples, indices: list[int]) -> Tensor | None:
        return None


class DpoFeed(PairFeed):
    """The reference scores the pairs that the run will reach, packed as the run will pack them.

    So the first step's margins are exactly 0, also in bf16, unless the blocks are compiled.
    """

    def __init__(
        self,
        data: PackedData,
        objective: Objective,
        meter: Meter,
        args: TrainingArguments,
        checkpointer: Checkpointer,
        reference: ReferenceModel,
    ) -> None:
        super().__init__(data, objective, meter)
        self._args, self._checkpointer, self._reference = args, checkpointer, reference

    def checkpoint_files(self) -> dict[str, bytes]:
        return {IN_CHECKPOINT: self._scores.to_bytes()}

    def attach(self, sharded: ShardedModel) -> None:
        super().attach(sharded)
        self._scores, self._trained = ReferenceScores(), False

    def before_resume(self, checkpoint: str) -> None:
        self._scores = ReferenceScores.read(Path(checkpoint, IN_CHECKPOINT))
        self.before_first_step()

    def before_first_step(self) -> None:
        schedule = self.data.schedule(self._args)
        steps = schedule.steps_in_run(self._args.max_steps, self._args.num_train_epochs)
        held_out = [(examples, self._eval_schedule(examples)) for examples in self.data.eval_sets]
        visits = [(examples, own, len(own)) for examples, own in held_out]
        self._score([(self.data.training_examples(), schedule, steps), *visits], in_folder=True)
        self._trained = True

    def evaluate(
        self, stock: Stock, loader: Any, prefix: str, done: int, optimizer: Any, after_batch: Callable[[], None]
    ) -> EvalLoopOutput:
        self._score([(loader.dataset, loader.steps.schedule, len(loader))], in_folder=False)
        return super().evaluate(stock, loader, prefix, done, optimizer, after_batch)

    def _steps(self, examples: StoredExamples, schedule: Schedule, runner: StepRunner | None = None) -> Steps:
        steps = super()._steps(examples, schedule, runner)
        assert isinstance(steps, PairSteps)
        return replace(steps, reference=self._scores.of(examples))

    def _reference_of(self, examples: StoredExamples, indices: list[int]) -> Tensor:
        return torch.from_numpy(self._scores.of(examples)[indices])

    def _score(self, visits: list[Visits], *, in_folder: bool) -> None:
        """With `in_folder`, the pass goes on from the run's folder, saves to it, and can be stopped."""
        if not any(self._unscored(*each) for each in visits):
            return
        with self._reference.loaded(self.runner.sharded, trained=self._trained) as sharded:
            self._adopt(sharded, in_folder)
            runner = self._runner_for(sharded, AnswerLogProbs(self._layout.context))
            runner.head.probe(self._layout.device)
            watching = self._checkpointer.watchdog.watching(lambda: "in the reference pass", sharded.model)
            with watching, evaluating(sharded.model):
                for examples, schedule, steps in visits:
                    check_examples(sharded.model, examples)
                    if unscored := self._unscored(examples, schedule, steps):
                        self._run_pass(runner, examples, ListedSchedule.of(unscored), in_folder)

    def _unscored(self, examples: StoredExamples, schedule: Schedule, steps: int) -> list[np.ndarray]:
        """Step by step, the pairs that are new in it."""
        is_new = np.isnan(self._scores.of(examples)[:, 0])
        found, left = [], int(is_new.sum())
        for number in range(steps):
            if not left:
                break
            indices = schedule.examples_of(*divmod(number, len(schedule)))
            if len(new := indices[is_new[indices]]):
                found.append(new)
                left -= len(set(new.tolist()))
                is_new[new] = False
        return found

    def _adopt(self, sharded: ShardedModel, in_folder: bool) -> None:
        weights, settings = fingerprints(sharded)
        if self._scores.weights not in ("", weights):
            raise UserError(
                "More pairs need the reference's log-probabilities, and its weights are not those that scored the "
                "run's other pairs.\nGive the model (or objective.reference) that the run started with, and its "
                "sharding.precision."
            )
        self._scores.weights, self._scores.settings = weights, settings
        if in_folder:
            self._scores.add(ReferenceScores.read(self._checkpointer.folder.path / IN_FOLDER))

    def _run_pass(self, runner: StepRunner, examples: StoredExamples, schedule: Schedule, in_folder: bool) -> None:
        loader = self._loader(self._steps(examples, schedule, runner), self._args, persistent_workers=False)
        saved_at = time.monotonic()
        label = f"Reference pass, {'training' if examples is self.data.train else 'evaluation'} data"
        console.say(f"{label}: {schedule.examples:,} pairs to score")
        with progress_bar(label, schedule.examples, "pairs") as advance:
            for number, step in enumerate(loader, 1):
                self._score_step(runner, step, examples)
                advance(step.examples)
                if not in_folder:
                    continue
                late = number == len(loader) or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES
                stop, save = ranks.largest([self._checkpointer.stop_is_asked, late])
                if stop or save:
                    self._scores.write(self._checkpointer.folder)
                    saved_at = time.monotonic()
                if stop:
                    console.say("Stopped in the reference pass, which is saved. To go on, run the same command again.")
                    raise Stopped

    def _score_step(self, runner: StepRunner, planned: Step, examples: StoredExamples) -> None:
        table, step = self._scores.of(examples), self._without_bad_rows(planned, examples)
        indices = [index for batch in step.micro_batches if batch.pairs for index in batch.pairs.indices]
        scores = [runner.evaluate(replace(step, micro_batches=[batch]))["log_probs"] for batch in step.micro_batches]
        everyone = ranks.gather((indices, torch.cat(scores).cpu().numpy()))
        for theirs, values in everyone:
            if len(broken := np.flatnonzero(~np.isfinite(values).all(1))):
                raise Failure(
                    f"{examples[theirs[broken[0]]].where}: the reference's log-probability of an answer is not "
                    "finite.\nIts weights may be damaged, or need sharding.precision=fp32."
                )
        table[list(planned.indices)] = np.inf
        for theirs, values in everyone:
            table[theirs] = values
