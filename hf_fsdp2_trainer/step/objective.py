"""What a step minimises."""

from typing import Protocol

from torch import Tensor

from ..data.batch.loader import MicroBatch, Step
from .head import ChunkedHead


class Objective(Protocol):
    """A step's loss is a sum over its micro-batches and ranks, divided by one count that every rank knows.

    So the loss does not depend on how the examples are packed or dealt.
    """

    def denominator(self, step: Step) -> int:
        """The count, over all ranks."""

    def sums(self, head: ChunkedHead, batch: MicroBatch) -> dict[str, Tensor]:
        """One micro-batch's summed `loss`, from one forward pass. Other keys are metrics, and are divided alike."""


class CrossEntropy:
    """Supervised fine-tuning: the mean over the step's labelled tokens."""

    def denominator(self, step: Step) -> int:
        return step.label_tokens

    def sums(self, head: ChunkedHead, batch: MicroBatch) -> dict[str, Tensor]:
        return {"loss": head.cross_entropy(batch.inputs, batch.positions, batch.targets)}
