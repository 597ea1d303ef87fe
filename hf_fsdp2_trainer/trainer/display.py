"""What a run shows: its opening summary, the progress bar, sample answers and the profile."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from transformers import TrainerCallback

from ..data.batch.loader import Steps
from ..data.batch.mix import mix_lines
from ..data.stream.stream import StreamSetup, stream_lines
from ..data.types import Prompt
from ..models import nf4
from ..optim import LeanAdamW
from ..parallel.compilation import why_auto_is_off
from ..parallel.fp8 import float8_share
from ..parallel.sharded_model import ShardedModel
from ..runtime import console, devices
from ..step.runner import StepRunner

_LEAST_BUSY = 0.7
_NOT_SHOWN = ("_runtime", "_per_second", "/chosen", "/rejected")


def describe_model(sharded: ShardedModel) -> None:
    weights = list(sharded.model.parameters())
    total = sum(math.prod(nf4.source_shape(weight)) for weight in weights)
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    name = sharded.source.name if sharded.source else sharded.model._get_name()
    config = sharded.sharding
    precision = "the model's own" if config.precision == "auto" else config.precision
    options = [key for key in ("quantize", "cpu_offload", "activation_offload") if getattr(config, key)]
    options += ["compile"] * (config.compile is True)
    options += [f"mlp_chunk_tokens {config.mlp_chunk_tokens}"] * bool(config.mlp_chunk_tokens)
    _row("model", f"{name}: {total:,} parameters, {trainable:,} trainable ({trainable / total:.2%})")
    if sharded.source and sharded.source.vocabulary:
        _row("tokens", str(sharded.source.vocabulary))
    blocks, layout = sum(map(len, sharded.stacks)), sharded.layout
    _row("sharding", f"{blocks} blocks, mesh {layout} ({devices.device_name(layout.device)})")
    _row("precision", ", ".join([precision, _checkpointing(sharded), *options]))
    if config.compile == "auto":
        reason = why_auto_is_off(layout.device)
        _row("compile", f"auto: off, since {reason}" if reason else "auto: on, so the first step takes longer")
    if config.fp8:
        _describe_fp8(sharded)


def _checkpointing(sharded: ShardedModel) -> str:
    mode, count = sharded.sharding.activation_checkpointing, sharded.sharding.checkpointed_blocks
    if mode == "none" or count is None or count >= len(sharded.language_blocks):
        return f"activation_checkpointing {mode}"
    return f"activation_checkpointing {mode} in {count} of {len(sharded.language_blocks)} decoder blocks"


def _describe_fp8(sharded: ShardedModel) -> None:
    on_cpu = sharded.layout.device.type == "cpu"
    share = f"{float8_share(sharded.language_blocks):.0%} of the decoder blocks' weights"
    _row("fp8", f"float8 products for {share}{', emulated on CPU' * on_cpu}")
    if not on_cpu and not sharded.compiled:
        console.warn("sharding.fp8 is slower than bf16 unless its casts are compiled. Set sharding.compile=true.")


def describe_kernels(model: torch.nn.Module, optimizer: Any) -> None:
    """Whether each of our own kernels that the run uses is compiled. All ranks call it."""
    reasons = {("NF4 unpacking", each.why_eager) for each in model.modules() if isinstance(each, nf4.NF4Linear)}
    if isinstance(optimizer, LeanAdamW):
        reasons.add(("AdamW update", optimizer.why_eager))
    for name, why_eager in sorted(reasons, key=str):
        _row("kernels", f"{name} eager ({why_eager})" if why_eager else f"{name} compiled")


def describe_data(steps: Steps, count: int, notes: list[str], runner: StepRunner) -> None:
    examples, busy = steps.examples, steps.busy_share()
    tokens, labels = int(examples.lengths.sum()), int(examples.label_counts.sum())
    unit = "pairs" if examples.are_pairs else "examples"
    _row("data", f"{len(examples):,} {unit}, {tokens:,} tokens, {labels:,} of them labelled")
    _row("steps", f"{count:,} of {steps.schedule.batch_size:,} {unit}, which keep the ranks {busy:.0%} busy")
    for line in mix_lines(examples, steps.schedule, count):
        _row("mix", line)
    _show_notes(notes, runner)
    if busy < _LEAST_BUSY:
        console.warn(
            f"the batch keeps {runner.sharded.layout.world_size} ranks only {busy:.0%} busy. "
            "Raise data.batch_size (or data.batch_tokens), or use fewer ranks."
        )


def describe_stream(stream: StreamSetup, count: int, notes: list[str], runner: StepRunner) -> None:
    for line in stream_lines(stream.config, stream.prepared):
        _row("stream", line)
    _row("steps", f"{count:,} of {stream.batch_size:,} {'pairs' if stream.pairs else 'examples'}")
    _show_notes(notes, runner)


def _show_notes(notes: list[str], runner: StepRunner) -> None:
    why = runner.why_not_packed
    _row("passes", f"one example at a time, not packed: {why}" if why else "packed, with no padding between examples")
    for note in notes:
        console.say(note)


def _row(label: str, text: str) -> None:
    console.say(f"{label:<10} {text}")


class ProgressBar(TrainerCallback):
    """One bar on a terminal. In a log file, a line for each logged step."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began, self._first_step = time.monotonic(), state.global_step
        if state.is_world_process_zero and console.console.is_terminal and not args.disable_tqdm:
            self._bar = Progress(
                BarColumn(20),
                MofNCompleteColumn(table_column=Column(no_wrap=True)),
                TextColumn("{task.description}", markup=False, table_column=Column()),  # it wraps where it must
                TimeRemainingColumn(table_column=Column(no_wrap=True)),
                console=console.console,
                speed_estimate_period=3600,
            )
            self._task = self._bar.add_task("", total=state.max_steps, completed=state.global_step)
            self._bar.start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._first_step:  # an evaluation at the start says nothing of the pace
            self._began = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        shown = [key for key in logs if key.startswith("eval_") and not key.endswith(_NOT_SHOWN)]
        if scores := [f"{key} {logs[key]:.4f}" for key in shown if isinstance(logs[key], float)]:
            console.say(f"step {state.global_step}: {'  '.join(scores)}")
        if "tokens_per_second" not in logs:
            return
        accuracy = f"accuracy {logs['rewards/accuracies']:.2f}  " if "rewards/accuracies" in logs else ""
        text = (
            f"loss {logs['loss']:.4f}  {accuracy}lr {logs['learning_rate']:.3g}  "
            f"grad norm {logs.get('grad_norm', math.nan):.3g}  memory {console.size(logs['peak_memory_bytes'])}  "
            f"{logs['tokens_per_second']:,.0f} tokens/s"
        )
        if self._bar is not None:
            self._bar.update(self._task, description=text)
            return
        pace = (time.monotonic() - self._began) / max(state.global_step - self._first_step, 1)
        minutes, seconds = divmod(round(pace * (state.max_steps - state.global_step)), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        console.say(f"step {state.global_step}/{state.max_steps}  {text}  {left} left")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


class Profile(TrainerCallback):
    """Writes a Chrome trace of rank 0 in a run's second to fourth steps. The first is all warm-up."""

    def __init__(self) -> None:
        self._profiler: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first = min(state.global_step + 1, state.max_steps - 1)
        self._path = Path(args.output_dir, "profile.json.gz")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and state.global_step == self._first:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= self._first + 3:
            self.close()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            self._profiler = None
            console.say(f"The profile is in {self._path}. Open it in Perfetto or chrome://tracing.")


def show_answers(prompts: list[Prompt], texts: list[str], step: int, most: int | None) -> list[dict[str, str]]:
    """Prints the first `most` in short, and returns them all whole."""
    console.say(f"Answers at step {step}:", style="bold")
    for prompt, text in zip(prompts[:most], texts, strict=False):
        console.say(f"  prompt:   {_brief(prompt.question)}", style="dim")
        console.say(f"  answer:   {_brief(text)}")
        console.say(f"  expected: {_brief(prompt.references[0])}", style="dim")
    return [
        {"prompt": prompt.question, "answer": text, "reference": prompt.references[0]}
        for prompt, text in zip(prompts, texts, strict=True)
    ]


def _brief(text: str) -> str:
    return (text if len(text) <= 400 else f"{text[:400]}...").replace("\n", "\\n")
