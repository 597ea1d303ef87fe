"""The forward and backward passes of a packed step. Needs no `Trainer`, so the planner can trace it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from ..data.batch.loader import MicroBatch, Step
from ..parallel import gradients, towers
from ..parallel.sharded_model import ShardedModel
from ..parallel.tensor import tokens_in_pieces
from ..runtime import devices
from ..weights.shards import reshard
from .attention import check_splittable, packed_attention, why_not_packable
from .head import ChunkedHead
from .objective import Objective
from .routing import Routing


class StepRunner:
    """Nothing in here waits for the device.

    `flash` says whether variable-length flash attention is there; None asks the device. `longest` bounds the
    length of an example, for compiled blocks.
    """

    def __init__(
        self, sharded: ShardedModel, objective: Objective, *, flash: bool | None = None, longest: int | None = None
    ) -> None:
        self.sharded, self.objective = sharded, objective
        self.head = ChunkedHead(sharded.model)
        self.routing = Routing(sharded.model, sharded.layout)
        self.why_not_packed = why_not_packable(sharded.model)
        if sharded.layout.context.size > 1:
            check_splittable(sharded.model, sharded.sharding.group_key)
        self._device = sharded.layout.device
        self._flash = devices.has_flash_attention(self._device) if flash is None else flash
        self._longest = longest

    def train(self, step: Step) -> dict[str, Tensor]:
        """Add the step's gradients to the shards. The mean of the ranks' results is the step's loss and metrics."""
        # FSDP takes the mean over ranks of what should be summed.
        scale = self.sharded.layout.world_size / max(self.objective.denominator(step), 1)
        later = self._deferred_factor()
        per_example = self.sharded.layout.world_size / max(step.examples, 1)
        totals: dict[str, Tensor] = {}
        self.routing.begin_step()
        for batch in step.micro_batches:
            self.sharded.begin_micro_batch(last=batch is step.micro_batches[-1])
            with self._attention(batch), tokens_in_pieces(), self.routing.watching():
                with self.sharded.offloading_activations():
                    sums = self._forward(batch)
                loss, routed = sums["loss"] * (scale / later), self.routing.after_forward(batch)
                if balancing := self.routing.balancing:
                    loss = loss + routed["balancing_loss"] * (balancing.coefficient * per_example / later)
                if loss.requires_grad:
                    loss.backward()
                else:  # only the vision side learns, and no rank has an image
                    reshard(self.sharded.model)
            add_to(totals, sums, scale)
            add_to(totals, routed, per_example)
        if later != 1:
            gradients.multiply(self.sharded.model, later)
        return totals | self.routing.end_step()

    def _deferred_factor(self) -> float:
        """Float8 rounds a gradient alike only at scales that differ by a power of two. So of the rank count, only a
        power of two goes into the backward pass, and this is the rest."""
        ranks = self.sharded.layout.world_size
        return ranks / 2 ** (ranks.bit_length() - 1) if self.sharded.sharding.fp8 else 1

    @torch.no_grad()
    def evaluate(self, step: Step) -> dict[str, Tensor]:
        """This rank's sums."""
        totals: dict[str, Tensor] = {}
        for batch in step.micro_batches:
            with self._attention(batch), tokens_in_pieces():
                add_to(totals, self._forward(batch))
        return totals

    def _attention(self, batch: MicroBatch) -> AbstractContextManager[None]:
        if self.why_not_packed:
            return nullcontext()
        return packed_attention(
            self.sharded.model,
            batch.lengths,
            self._device,
            flash=self._flash,
            longest=self._longest,
            prefixes=batch.prefixes,
            images=batch.images,
            context=self.sharded.layout.ulysses,
        )

    def _forward(self, batch: MicroBatch) -> dict[str, Tensor]:
        batch = batch.map(lambda tensor: tensor.to(self._device, non_blocking=True))
        inputs = {**batch.inputs, "use_cache": False}
        if self.why_not_packed and inputs["position_ids"].ndim == 2:
            del inputs["position_ids"]  # one example from its start, which not every model can be told
        with towers.knowing(batch.any_pixels):
            return self.objective.sums(self.head, replace(batch, inputs=inputs))


def add_to(totals: dict[str, Tensor], values: dict[str, Tensor], scale: float = 1) -> None:
    for name, value in values.items():
        totals[name] = totals.get(name, 0) + value.detach() * scale
