"""The gradient's norm, and what happens when it or the loss is not finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..parallel import gradients
from ..parallel.sharded_model import ShardedModel
from ..runtime import console
from ..runtime.errors import Failure, UserError
from ..weights.shards import reshard
from .meter import Meter

MOST_SKIPPED_IN_A_ROW = 5


def checked_norm(sharded: ShardedModel, meter: Meter, step: int, rows_of: Callable[[int], str]) -> Tensor:
    """If it or the loss is not finite, every rank drops its gradients, so the update does nothing."""
    reshard(sharded.model)
    users = sharded.gradients.settle(sharded.layout.device)
    norm, loss = gradients.norm_and_loss(sharded.model, sharded.layout, meter.take_step_loss())
    read = torch.cat([torch.stack([loss, norm]), users]).tolist()  # the step's one wait for the device
    values = read[:2]
    sharded.gradients.drop_unused(read[2:])
    if sharded.sharding.precision == "mixed":
        _refuse_bf16_updates(sharded.model)
    if all(map(math.isfinite, values)):
        meter.end_step(values[0])
        return norm
    sharded.model.zero_grad()
    meter.end_step(None)
    console.warn(
        f"step {step} is skipped: its loss is {values[0]:.4g} and its gradient norm {values[1]:.4g}. "
        f"Its rows: {rows_of(step)}."
    )
    if meter.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
        raise Failure(
            f"steps {step - meter.skipped_in_a_row + 1} to {step} all had a loss or gradient that is not "
            "finite, so the run ends.\nLook at the rows above, or lower training.learning_rate and name an "
            "earlier checkpoint in training.resume_from_checkpoint."
        )
    return norm


def _refuse_bf16_updates(model: nn.Module) -> None:
    """A second trainer or a callback may unfreeze a weight at any step."""
    for name, weight in model.named_parameters():
        if weight.grad is not None and weight.dtype == torch.bfloat16:
            raise UserError(
                f"{name} was not trainable when the model was sharded, so sharding.precision=mixed holds it in bf16, "
                "where small updates are lost.\nFreeze it only after the first trainer is built, or set "
                "sharding.precision to bf16 or fp32."
            )
