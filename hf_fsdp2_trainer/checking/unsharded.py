"""The same steps in plain PyTorch: the whole model in fp32 on the CPU, one example at a time."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, Trainer

from ..data.types import IGNORE, Example
from ..models.routers import balancing_of
from ..parallel.context import ALONE
from ..recipe.loading import Recipe
from ..step.preference import Preference, objective_of
from .miniature import DISTINCT_ROWS

Tensors = dict[str, Tensor]


@dataclass
class Observed:
    """One step of the sharded run. The tensors are whole, and only those that are trained."""

    before: Tensors
    gradients: Tensors
    """After clipping."""
    after: Tensors
    loss: float
    norm: float


def distance(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], origin: Tensors | None = None) -> float:
    """Over all tensors together, as a share of how far `expected` is from `origin`, or from zero."""
    apart = sum(float((found.get(name, 0) - each).square().sum()) for name, each in expected.items())
    whole = sum(float((each - (origin[name] if origin else 0)).square().sum()) for name, each in expected.items())
    return (apart / max(whole, 1e-30)) ** 0.5


def _answer(model: Any, example: Example) -> Tensor:
    """The log-probability of its labels, their number, and the routers' balancing loss."""
    ids, labels = (torch.tensor(each.tolist()) for each in (example.input_ids, example.labels[1:]))
    output = model(input_ids=ids[None], use_cache=False)
    log_prob = -torch.nn.functional.cross_entropy(output.logits[0, :-1], labels, reduction="sum")
    return torch.stack([log_prob, (labels != IGNORE).sum(), torch.as_tensor(output.get("aux_loss", 0))])


class PlainRun:
    """Each step starts from the sharded run's weights, so that rounding does not build up."""

    def __init__(self, recipe: Recipe, trainer: Any) -> None:
        self._args, self._examples, self._batch_size = trainer.args, trainer.train_dataset, recipe.data.batch_size or 0
        self._objective = objective_of(recipe.objective, ALONE)
        self.model: Any = AutoModelForCausalLM.from_pretrained(recipe.model.name, attn_implementation="eager")
        self._start = copy.deepcopy(self.model) if recipe.objective.name == "dpo" else None
        self._coefficient = balancing.coefficient if (balancing := balancing_of(self.model)) else 0
        if recipe.lora is not None:
            adapters = copy.deepcopy(trainer.model.peft_config["default"])
            adapters.base_model_name_or_path = None  # or PEFT warns that the path is now a relative one
            self.model = get_peft_model(self.model, adapters)

    def errors(self, steps: list[Observed]) -> dict[str, float]:
        """The largest relative error of each kind."""
        weights = {name: self.model.get_parameter(name) for name in steps[0].before}
        optimizer, errors = self._optimizer(list(weights.values())), []
        for number, step in enumerate(steps):
            for name, weight in weights.items():
                if number or "lora_" in name:  # the first values of the others were read from the files
                    weight.data.copy_(step.before[name])
            loss, balancing_loss = self._losses(range(number * self._batch_size, (number + 1) * self._batch_size))
            self.model.zero_grad()
            (loss + self._coefficient * balancing_loss).backward()
            norm = float(torch.nn.utils.clip_grad_norm_(weights.values(), self._args.max_grad_norm))
            gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
            gradient_error = max(distance(step.gradients, gradients), abs(step.norm / norm - 1))
            for name, weight in weights.items():
                weight.grad = step.gradients.get(name)
            optimizer.step()
            updated = {name: weight.detach() for name, weight in weights.items()}
            errors.append(
                [abs(step.loss / loss.item() - 1), gradient_error, distance(step.after, updated, step.before)]
            )
        return dict(zip(("loss", "gradients", "update"), torch.tensor(errors).amax(0).tolist(), strict=True))

    def _optimizer(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        args = self._args
        if "adamw" in args.optim:
            return torch.optim.AdamW(weights, args.learning_rate, eps=args.adam_epsilon, weight_decay=0)
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args)
        return kind(weights, **options)

    def _losses(self, indices: range) -> tuple[Tensor, Tensor]:
        """The objective's, which is the one that is logged, and the routers'."""
        copies = Counter(index % DISTINCT_ROWS for index in indices)
        times, examples = torch.tensor(list(copies.values())), [self._examples[index] for index in copies]
        log_probs, tokens, routed = self._answers(self.model, examples)
        balancing_loss = (times * routed.mean(1)).sum() / times.sum()
        supervised = -(times * log_probs[:, 0]).sum() / (times * tokens[:, 0]).sum()
        if not isinstance(self._objective, Preference):
            return supervised, balancing_loss
        if self._start is not None:
            with torch.no_grad():
                reference = self._answers(self._start, examples)[0]
            log_probs = log_probs - reference
        losses, _ = self._objective.compare(log_probs, tokens.detach())
        return (times * losses).sum() / times.sum() + self._objective.sft_weight * supervised, balancing_loss

    @staticmethod
    def _answers(model: Any, examples: list[Example]) -> tuple[Tensor, ...]:
        """Each of `_answer`'s values, as `[examples, sequences]`."""
        answers = [torch.stack([_answer(model, side) for side in example.sequences]) for example in examples]
        return torch.stack(answers).double().unbind(-1)
