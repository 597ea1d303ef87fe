"""The lines that open a run."""

import math

from ..data.batch.loader import Steps
from ..models import nf4
from ..parallel.sharded_model import ShardedModel
from ..runtime import console, devices
from ..step.runner import StepRunner

_LEAST_BUSY = 0.7


def describe_model(sharded: ShardedModel) -> None:
    weights = list(sharded.model.parameters())
    total = sum(math.prod(nf4.source_shape(weight)) for weight in weights)
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    name = sharded.source.name if sharded.source else sharded.model._get_name()
    config = sharded.sharding
    precision = "the model's own" if config.precision == "auto" else config.precision
    options = [key for key in ("quantize", "cpu_offload", "activation_offload", "compile") if getattr(config, key)]
    _row("model", f"{name}: {total:,} parameters, {trainable:,} trainable ({trainable / total:.2%})")
    _row(
        "sharding",
        f"{sum(map(len, sharded.stacks))} blocks, mesh {sharded.layout} ({devices.device_name(sharded.layout.device)})",
    )
    _row(
        "precision",
        ", ".join([precision, f"activation_checkpointing {config.activation_checkpointing}", *options]),
    )


def describe_data(steps: Steps, count: int, notes: list[str], runner: StepRunner) -> None:
    examples, busy = steps.examples, steps.busy_share()
    _row(
        "data",
        f"{len(examples):,} examples, {int(examples.lengths.sum()):,} tokens, "
        f"{int(examples.label_counts.sum()):,} of them labelled",
    )
    _row("steps", f"{count:,} of {steps.schedule.batch_size:,} examples, which keep the ranks {busy:.0%} busy")
    for note in notes:
        console.say(note)
    if runner.why_not_packed:
        console.say(f"Examples go through this model one at a time, not packed: {runner.why_not_packed}.")
    if not runner.head.chunked:
        console.say("The loss is taken from whole logits, not in chunks: this model changes them after its head.")
    if busy < _LEAST_BUSY:
        console.warn(
            f"the batch keeps {steps.data_size} ranks only {busy:.0%} busy. "
            "Raise data.batch_size (or data.batch_tokens), or use fewer ranks."
        )


def _row(label: str, text: str) -> None:
    console.say(f"{label:<10} {text}")
