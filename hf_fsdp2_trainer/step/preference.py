"""Objectives that learn from a chosen and a rejected answer to one prompt.

Values for a micro-batch's pairs are `[pairs, 2]`, with the chosen answer first.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..data.batch.loader import MicroBatch, Step
from ..parallel.context import ContextGroup
from ..recipe.objective_config import ObjectiveConfig
from .head import ChunkedHead
from .objective import CrossEntropy, Objective


def answer_log_probs(head: ChunkedHead, batch: MicroBatch, group: ContextGroup) -> tuple[Tensor, Tensor]:
    """Each answer's log-probability, and its number of tokens, on every rank of the group that shares the row."""
    assert batch.pairs is not None and batch.owners is not None
    # In fp64, since the losses take small differences of these long sums.
    log_probs = head.log_probs(batch.inputs, batch.positions, batch.targets).double()
    # On a GPU, index_add would sum in another order each time.
    own = batch.owners == torch.arange(2 * len(batch.pairs.indices), device=log_probs.device)[:, None]
    sums = group.sum(torch.stack([torch.where(own, log_probs, 0).sum(1), own.sum(1).double()])).unflatten(1, (-1, 2))
    return sums[0], sums[1].detach()


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]


class Preference(ABC):
    """The mean over the step's pairs, and `sft_weight` times the mean loss over its chosen tokens."""

    def __init__(self, config: ObjectiveConfig, group: ContextGroup) -> None:
        assert config.beta is not None
        self.config, self.beta, self.sft_weight, self._group = config, config.beta, config.sft_weight, group

    @abstractmethod
    def compare(self, log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and each answer's reward. With a reference, `log_probs` are less its own."""

    def denominator(self, step: Step) -> int:
        return step.examples

    def sums(self, head: ChunkedHead, batch: MicroBatch) -> dict[str, Tensor]:
        assert batch.pairs is not None
        log_probs, tokens = answer_log_probs(head, batch, self._group)
        reference = 0 if batch.pairs.reference is None else batch.pairs.reference.to(tokens.device, non_blocking=True)
        losses, rewards = self.compare(log_probs - reference, tokens)
        values = {
            "loss": losses - self.sft_weight * log_probs[:, 0] / batch.pairs.mean_chosen_tokens,
            "rewards/accuracies": _lead(rewards) > 0,
            "rewards/margins": _lead(rewards),
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "logps/chosen": log_probs[:, 0],
            "logps/rejected": log_probs[:, 1],
        }
        return {name: each.sum().float() / self._group.size for name, each in values.items()}


class Dpo(Preference):
    """Direct preference optimization (Rafailov et al., 2023), with the hinge and IPO losses as TRL has them."""

    def compare(self, log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rewards = self.beta * log_probs
        if self.config.loss == "ipo":
            return (_lead(log_probs / tokens) - 1 / (2 * self.beta)).square(), rewards
        if self.config.loss == "hinge":
            return (1 - _lead(rewards)).relu(), rewards
        return -logsigmoid(_lead(rewards)), rewards


class SimPo(Preference):
    """Simple preference optimization (Meng et al., 2024). The reward is the mean log-probability of a token."""

    def compare(self, log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        assert self.config.margin is not None
        rewards = self.beta * log_probs / tokens
        return -logsigmoid(_lead(rewards) - self.config.margin), rewards


class Orpo(Preference):
    """Odds ratio preference optimization (Hong et al., 2024): the supervised loss, and a penalty on the odds."""

    def __init__(self, config: ObjectiveConfig, group: ContextGroup) -> None:
        super().__init__(config, group)
        self.sft_weight = 1

    def compare(self, log_probs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        means = log_probs / tokens
        # An answer that is certain in fp32 would have infinite odds.
        log_odds = means - (-means.clamp(max=-1e-12).expm1()).log()
        return -self.beta * logsigmoid(_lead(log_odds)), self.beta * means


class AnswerLogProbs:
    """What the reference pass runs. It has no loss, so a runner can only evaluate with it."""

    def __init__(self, group: ContextGroup) -> None:
        self._group = group

    def denominator(self, step: Step) -> int:
        return step.examples

    def sums(self, head: ChunkedHead, batch: MicroBatch) -> dict[str, Tensor]:
        return {"log_probs": answer_log_probs(head, batch, self._group)[0]}


_BY_NAME: dict[str, type[Dpo | SimPo | Orpo]] = {"dpo": Dpo, "simpo": SimPo, "orpo": Orpo}


def objective_of(config: ObjectiveConfig, group: ContextGroup) -> Objective:
    return _BY_NAME[config.name](config, group) if config.pairs else CrossEntropy()
