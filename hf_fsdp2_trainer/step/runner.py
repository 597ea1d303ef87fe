"""The forward and backward passes of a packed step. Needs no `Trainer`, so the planner can trace it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from ..data.batch.loader import MicroBatch, Step
from ..parallel.activation_offload import offloading
from ..parallel.fsdp import reshard
from ..parallel.sharded_model import ShardedModel
from ..runtime import devices
from .attention import packed_attention, why_not_packable
from .head import CausalLoss


class StepRunner:
    """Nothing in here waits for the device.

    `flash` says whether variable-length flash attention is there; None asks the device. `longest` bounds the
    length of an example, which a compiled block needs to know.
    """

    def __init__(self, sharded: ShardedModel, *, flash: bool | None = None, longest: int | None = None) -> None:
        self.sharded = sharded
        self.loss = CausalLoss(sharded.model)
        self.why_not_packed = why_not_packable(sharded.model)
        self._flash = devices.has_flash_attention(sharded.layout.device) if flash is None else flash
        self._longest = longest if sharded.sharding.compile else None
        # Replicas need agree only once a step. Until then the sums stay on the device, which offload forbids.
        defer = sharded.sharding.replicas > 1 and not sharded.sharding.cpu_offload
        self._reduced_once = sharded.language_blocks if defer else []

    def train(self, step: Step) -> Tensor:
        """Add the step's gradients to the shards. The mean of the ranks' results is the step's loss."""
        model = self.sharded.model
        # FSDP takes the mean over ranks of what should be summed.
        scale = self.sharded.layout.mesh.size() / max(step.label_tokens, 1)
        total = torch.zeros((), device=self.sharded.layout.device)
        for batch in step.micro_batches:
            for block in self._reduced_once:
                block.set_requires_all_reduce(batch is step.micro_batches[-1], recurse=False)
            with self._attention(batch):
                with offloading(model) if self.sharded.sharding.activation_offload else nullcontext():
                    loss = self._summed_loss(batch) * scale
                if loss.requires_grad:
                    loss.backward()
                else:  # only the vision side learns, and no rank has an image
                    reshard(model)
            total += loss.detach()
        return total

    @torch.no_grad()
    def evaluate(self, step: Step) -> Tensor:
        """The summed loss of this rank's labels."""
        total = torch.zeros((), device=self.sharded.layout.device)
        for batch in step.micro_batches:
            with self._attention(batch):
                total += self._summed_loss(batch)
        return total

    def _attention(self, batch: MicroBatch) -> AbstractContextManager[None]:
        if self.why_not_packed:
            return nullcontext()
        model, device = self.sharded.model, self.sharded.layout.device
        return packed_attention(
            model, batch.lengths, device, flash=self._flash, longest=self._longest, prefixes=batch.prefixes
        )

    def _summed_loss(self, batch: MicroBatch) -> Tensor:
        batch = batch.map(lambda tensor: tensor.to(self.sharded.layout.device, non_blocking=True))
        inputs = {**batch.inputs, "use_cache": False}
        if self.why_not_packed and inputs["position_ids"].ndim == 2:
            del inputs["position_ids"]  # one example from its start, which not every model can be told
        return self.loss(inputs, batch.positions, batch.targets)
