"""The trainer on the packed path. With no `data`, every method here steps aside."""

from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import set_seed
from transformers.trainer_utils import EvalLoopOutput

from ..data.batch.loader import Step, StepLoader
from ..models.build import tokenizer_of
from ..models.generation import answer, room_for
from ..runtime import console, ranks
from ..runtime.errors import UserError
from .own_data import OwnData
from .tuned import Tuned


class TunedPath(OwnData):
    tuned: Tuned | None
    _step: Step | None = None
    _answers: list[dict[str, str]]

    def _check_tuned(self, collator: Any, metrics: Any) -> None:
        if self._has_own_loss():
            problem = "a loss of your own would see packed rows, which changes its meaning"
        elif collator is not None:
            problem = "rows are templated and packed for you, so data_collator would not run"
        elif metrics is not None:
            problem = "logits are never whole, so compute_metrics would have nothing to read"
        else:
            return
        raise UserError(f"With data=, {problem}.\nLeave out data=, and pass a tokenised dataset and a collator.")

    def get_train_dataloader(self) -> Any:
        if self.tuned is None:
            return super().get_train_dataloader()
        return StepLoader(self.tuned.train_steps, **self._loader_options())

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if self.tuned is None:
            return super().get_eval_dataloader(eval_dataset)
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        rows = self.eval_dataset if rows is None else rows
        if rows is None:
            raise UserError("There is nothing to evaluate on. Pass eval_dataset, or set data.eval.")
        options = self._loader_options() | {"persistent_workers": False}
        return self.tuned.eval_loader(self.tuned.examples_of(rows), **options)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if self.tuned is not None:
            raise UserError(
                "predict() returns logits, which are never whole with `data`.\n"
                "Use evaluate() for the loss, and `hf-fsdp2 evaluate` or model.generate() for answers."
            )
        return super().get_test_dataloader(test_dataset)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) if self.tuned is None else self.tuned.batch_size

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return super()._get_num_items_in_batch(batch_samples, device) if self.tuned is None else None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self.tuned is None:
            return super().training_step(model, inputs, num_items_in_batch)
        # So a resumed run has no random state to restore, on any number of ranks.
        key = [self.args.seed % 2**32, self.state.global_step, ranks.rank()]
        set_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        self._step = step = self.tuned.without_bad_rows(inputs, self.train_dataset)
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        loss = self.tuned.runner.train(step)
        self.meter.count_step(step.examples, step.tokens, step.label_tokens, self.tuned.flops(step))
        self.meter.count_spared(self.tuned.spared_flops(step))
        if self.args.torch_empty_cache_steps and not self.state.global_step % self.args.torch_empty_cache_steps:
            clear_device_cache()
        return loss

    def _rows_of_step(self) -> str:
        """The examples of the step in hand, for a message."""
        if self._step is None:
            return f"batch {self.state.global_step + 1} of the run"
        rows = [self.train_dataset[index].where for index in sorted(self._step.indices)]
        return "; ".join(rows[:64]) + (f"; and {len(rows) - 64} more" if len(rows) > 64 else "")

    def floating_point_ops(self, inputs: Any) -> Any:
        if self.tuned is None:
            return super().floating_point_ops(inputs)
        return self.tuned.flops(inputs) / ranks.world_size()

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.tuned is None:
            super()._track_num_input_tokens(inputs)
        elif self.args.include_num_input_tokens_seen != "no" and self._step is not None:
            self.state.num_input_tokens_seen += self._step.tokens

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if self.tuned is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.model.eval()
        if hasattr(self.optimizer, "eval"):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        losses, examples, labels = [], 0, 0
        for planned in dataloader:
            step = self.tuned.without_bad_rows(planned, dataloader.dataset)
            losses.append(self.tuned.runner.evaluate(step))
            examples, labels = examples + step.examples, labels + step.label_tokens
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        (total,) = ranks.total([sum(torch.stack(losses).tolist())])
        prefix = kwargs.get("metric_key_prefix", "eval")
        self._answers = self._answer_prompts(dataloader.dataset)
        return EvalLoopOutput(None, None, {f"{prefix}_loss": total / labels}, examples)

    def _answer_prompts(self, examples: Any) -> list[dict[str, str]]:
        assert self.tuned is not None
        if not (prompts := self.tuned.prompts(examples)):
            return []
        tokenizer = tokenizer_of(self.processing_class)
        texts = answer(self.model, tokenizer, prompts, self.tuned.codec, room_for(prompts, tokenizer))
        console.say(f"Answers at step {self.state.global_step}:", style="bold")
        for prompt, text in zip(prompts, texts, strict=True):
            console.say(f"  prompt:   {_brief(prompt.question)}", style="dim")
            console.say(f"  answer:   {_brief(text)}")
            console.say(f"  expected: {_brief(prompt.references[0])}", style="dim")
        return [
            {"prompt": prompt.question, "answer": text, "reference": prompt.references[0]}
            for prompt, text in zip(prompts, texts, strict=True)
        ]


def _brief(text: str) -> str:
    return (text if len(text) <= 400 else f"{text[:400]}...").replace("\n", "\\n")
