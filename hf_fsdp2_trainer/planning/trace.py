"""Runs the trainer's own step with no values and no cluster."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import optim
from ..data.batch.loader import MicroBatch, Step, join
from ..data.batch.pair_steps import as_pairs, as_two_rows
from ..data.batch.prefixes import SharedPrefixes
from ..data.types import Example
from ..models import nf4
from ..models.experts import active_shares, expert_layers
from ..models.families import worst_case
from ..models.names import own_weight
from ..models.tower_attention import attend_over_all_images
from ..optim.adamw import DEVICE_PIECE
from ..parallel import gradients
from ..parallel.assembly import assemble
from ..parallel.expert import assuming_load, expert_group_sizes
from ..parallel.mlp_chunks import why_not_chunkable
from ..parallel.sharded_model import ShardedModel
from ..parallel.tensor_plan import tensor_plan
from ..runtime.errors import Failure, UserError
from ..runtime.region import Region
from ..step.attention import why_not_splittable
from ..step.pieces import Cutter
from ..step.preference import AnswerLogProbs, objective_of
from ..step.runner import StepRunner
from ..weights.load import assign
from ..weights.shards import model_tensors
from .fakes import fake_cluster, tensors_in
from .job import Job
from .recorder import Recorder
from .shrink import part_of_stack, shrink, unshrunk
from .timeline import GRADIENTS, OPTIMIZER, WEIGHTS, Span, Work

_MEDIA = {"pixel_values_videos": "video", "pixel_values": "images"}
WORST_LOAD = 2
"""Under expert parallelism, the busiest rank's experts get so many times an even share of the routers' choices."""


@dataclass(frozen=True)
class Trace:
    spans: list[Span]
    parameters: int
    trainable_parameters: int
    active_parameters: int
    """Those that one token goes through: of a layer's experts, only as many as the router picks."""
    checkpoint_bytes: int
    tokens: int
    """In each micro-batch, over all ranks that share it."""
    media: str | None
    """What the micro-batches are filled with: `images`, `video` or neither."""
    blocks: int
    """Of the decoder."""
    compiled: bool
    splittable: bool
    """Whether the model takes `context_parallel`."""
    chunkable: bool
    """Whether it takes `mlp_chunk_tokens`."""
    splits: dict[str, list[int]]
    """For each setting that splits weights among ranks, the sizes that the model takes."""


def trace(job: Job, *, gpu: bool = True, whole: bool = False, scoring: bool = False, load: int = WORST_LOAD) -> Trace:
    """Load, two micro-batches, clipping and the optimizer, on the first of the job's ranks.

    Without `gpu` it is traced as a CPU would run it. With `whole`, no block stands for others. With
    `scoring`, the two micro-batches are those of DPO's reference pass, and nothing follows them.
    """
    optim.check(job.args, stochastic=job.sharding.precision == "bf16")
    precision = job.sharding.precision
    # A compiled block keeps no more than an eager one, and can't be compiled for a GPU that is not there.
    sharding = replace(job.sharding, compile=False, precision="mixed" if gpu and precision == "auto" else precision)
    adapters, source = job.peft_config(), job.source
    try:
        small = unshrunk(job) if whole else shrink(job)
        config, sharding = small.config, replace(sharding, checkpointed_blocks=small.checkpointed_blocks)
        with fake_cluster(job.hardware.gpus, sharding, job.hardware.ranks_per_node) as layout, assuming_load(load):
            sharded = assemble(
                config, sharding, layout, peft_config=adapters, packed=True, freeze=job.model.freeze, source=source
            )
            return _record(job, sharded, small.counts, gpu, scoring)
    except Failure:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().splitlines()[0] if str(error).strip() else ''}"
        raise UserError(
            f"model.name: a {job.config.model_type} model can't be traced without its weights, so there "
            f"is no plan for it ({reason}).\nModels whose shapes depend on values are like this. "
            "Train two steps instead, and read peak_memory_bytes in metrics.jsonl."
        ) from error


def _record(job: Job, sharded: ShardedModel, counts: dict[str, list[int]], gpu: bool, scoring: bool) -> Trace:
    model, group = sharded.model.train(not job.objective.pairs), sharded.layout.context
    sharded.load(skip=model_tensors(model).keys())
    if gpu:
        attend_over_all_images(model)
    stand_ins = {
        block: count
        for stack in sharded.stacks
        for block, count in zip(stack, counts.get(part_of_stack(model, stack), ()), strict=False)
    }
    copies = dict.fromkeys(model.parameters(), 1)
    copies |= {weight: count for block, count in stand_ins.items() for weight in block.parameters()}
    trained, shares = [weight for weight in copies if weight.requires_grad], active_shares(model)
    runner = StepRunner(sharded, AnswerLogProbs(group) if scoring else objective_of(job.objective, group), flash=gpu)
    compiled = job.compiles(gpu) and not scoring  # a pass without gradients runs the blocks eagerly
    row = heaviest_batch(job, packed=not runner.why_not_packed, compiled=compiled)
    batch = Cutter.of(sharded).piece(row)

    head = getattr(own_weight(runner.head.module), "shape", None)
    recorder = Recorder(gpu=gpu, cpu_offload=job.sharding.cpu_offload, head_shape=head, compiled=compiled)
    for weight, count in copies.items():
        recorder.hold(weight._local_tensor)
        recorder.label([weight], WEIGHTS, count)
    second = batch.map(torch.clone)
    # A GPU is sent one micro-batch at a time.
    for tensor in [*model.buffers(), *tensors_in([batch.inputs, [] if gpu else second.inputs])]:
        recorder.hold(tensor)
    for weight in trained:
        weight.register_post_accumulate_grad_hook(lambda weight: recorder.keep_gradient(weight.grad))
    _mark_spans(recorder, sharded, stand_ins)
    for layer in expert_layers(model).values() if job.sharding.expert_parallel > 1 else ():
        _mark_eager(recorder, layer.module)

    tokens = sum(batch.lengths)
    step = Step([batch, second], 2, 2 * tokens, 2 * tokens)
    if scoring:
        with recorder:
            _load_largest(recorder, copies)
            runner.evaluate(step)
    saved = 0 if scoring else _record_training(job, runner, step, recorder, copies, gpu)
    return Trace(
        spans=recorder.finish(),
        parameters=_count(copies, copies),
        trainable_parameters=_count(copies, trained),
        active_parameters=round(sum(_count(copies, [each]) * shares.get(each, 1) for each in copies)),
        checkpoint_bytes=saved,
        tokens=tokens,
        media=next((kind for key, kind in _MEDIA.items() if key in row.inputs), None),
        blocks=sum(stand_ins.get(block, 1) for block in sharded.language_blocks),
        compiled=compiled,
        splittable=not why_not_splittable(model),
        splits=_splits(job, model),
        chunkable=not why_not_chunkable(model, sharded.language_blocks),
    )


def _splits(job: Job, model: nn.Module) -> dict[str, list[int]]:
    tensor = [1]
    with suppress(UserError):
        tensor = [1] if why_not_splittable(model) else tensor_plan(model, fp8=job.sharding.fp8).sizes
    return {"sharding.tensor_parallel": tensor, "sharding.expert_parallel": expert_group_sizes(model)}


def _record_training(
    job: Job, runner: StepRunner, step: Step, recorder: Recorder, copies: dict[Any, int], gpu: bool
) -> int:
    """Returns the bytes of a checkpoint."""
    sharded, model = runner.sharded, runner.sharded.model
    trained = [weight for weight in copies if weight.requires_grad]
    optimizer = optimizer_for(job, sharded, trained, gpu)
    with recorder:
        _load_largest(recorder, copies)
        loss = runner.train(step)["loss"]
        recorder.begin(Span("update", repeats=_count(copies, trained) / sum(w.numel() for w in trained)))
        norm, _ = gradients.norm_and_loss(model, sharded.layout, loss)
        if job.args.max_grad_norm:
            gradients.clip(model, norm, job.args.max_grad_norm)
        optimizer.step()
    # The update's work grows with the weights that were left out. Its one collective, the norm's, does not.
    update = recorder.spans[-1].work
    recorder.begin(Span("update", work=Work(sent=update.sent, hops=update.hops)))
    update.sent, update.hops = Counter(), 0
    states = {weight: tensors_in(optimizer.state[weight]) for weight in trained}
    for weight, state in states.items():
        recorder.label(state, OPTIMIZER, copies[weight])
    saved = {weight: [weight, *([] if job.args.save_only_model else states[weight])] for weight in trained}
    return sum(copies[weight] * each.numel() * each.itemsize for weight in trained for each in saved[weight])


def _count(copies: dict[Any, int], weights: Iterable[Any]) -> int:
    return sum(copies[weight] * torch.Size(nf4.source_shape(weight)).numel() for weight in weights)


def heaviest_batch(job: Job, *, packed: bool, compiled: bool = False) -> MicroBatch:
    """The token budget, filled with the longest examples. All tokens are labels, and all may be images."""
    longest = min(job.data.max_length, job.budget)
    total = min(job.budget, (job.data.batch_size or job.budget) * job.longest)
    total = total if packed else longest * job.objective.sequences
    lengths = [min(longest, total - start) for start in range(0, total, longest)]
    zeros = [np.zeros(length, dtype=np.int64) for length in lengths]
    media = worst_case(job.config, job.data, total, job.sharding.group_size) or {}
    media.pop("labels", None)
    batch = join([Example(ids, ids, (), "") for ids in zeros], media)
    if job.objective.pairs:
        batch = as_pairs(batch, tuple(range(-(-len(lengths) // 2))))
    if not packed:
        return as_two_rows(batch) if job.objective.pairs else batch
    # The heaviest pair shares next to nothing, and attention still makes its copies.
    return replace(batch, prefixes=SharedPrefixes.of_nothing(total)) if compiled or batch.pairs else batch


def optimizer_for(job: Job, sharded: ShardedModel, trained: list[nn.Parameter], gpu: bool) -> Any:
    cls, options = optim.choose(job.args, sharded.model, stochastic=sharded.sharding.precision == "bf16")
    if cls is optim.LeanAdamW and gpu:
        options |= {"piece": DEVICE_PIECE, "fused": True}
    return cls(trained, **options, weight_decay=job.args.weight_decay)


def _load_largest(recorder: Recorder, weights: Iterable[Any]) -> None:
    """Weights are read one at a time, so the largest says what loading needs."""
    weight = max(weights, key=lambda each: (nf4.is_packed(each), each.numel()))
    recorder.on_host = recorder.gpu
    rows = torch.empty(Region.of(weight, nf4.source_shape(weight)).shape, dtype=torch.bfloat16)
    recorder.on_host = False
    assign(weight, rows)


def _mark_eager(recorder: Recorder, module: nn.Module) -> None:
    """Say when a module runs that stays eager in a compiled block."""

    def enter(module: nn.Module, inputs: Any) -> None:
        recorder.eager.add("forward")
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: recorder.eager.discard("backward"))

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        recorder.eager.discard("forward")
        if output is not None and output.requires_grad:
            output.register_hook(lambda _: recorder.eager.add("backward"))

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)  # checkpointing stops its second pass by raising


def _mark_spans(recorder: Recorder, sharded: ShardedModel, stand_ins: dict[nn.Module, int]) -> None:
    """Start a span with each micro-batch, and with each block's forward and backward pass."""

    def micro_batch(*_: Any) -> None:
        if recorder.phase == "first":
            recorder.relabel_leftovers(GRADIENTS)  # replicas keep their sums until the last micro-batch
        recorder.begin(Span("first" if recorder.phase == "load" else "last"))

    def enter(block: nn.Module, *_: Any) -> None:
        recorder.begin(Span(recorder.phase, in_block=True, repeats=stand_ins.get(block, 1)))

    def between(*_: Any) -> None:
        recorder.begin(Span(recorder.phase))

    def on_backward(tensors: Any, mark: Any) -> None:
        if tensor := [each for each in tensors_in(tensors) if each.requires_grad][:1]:
            tensor[0].register_hook(mark)

    sharded.model.register_forward_pre_hook(micro_batch, prepend=True)
    for stack in sharded.stacks:
        for block in stack:
            block.register_forward_pre_hook(enter, prepend=True)
            # Ahead of FSDP's own hook, so that the block's gather falls in its span.
            block.register_forward_hook(lambda block, _, out: on_backward(out, lambda _: enter(block)), prepend=True)
        stack[0].register_forward_pre_hook(lambda _, inputs: on_backward(inputs, between), prepend=True)
        stack[-1].register_forward_hook(between)
