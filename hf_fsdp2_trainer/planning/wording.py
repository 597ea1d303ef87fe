"""A plan in words, and as JSON."""

import json
from dataclasses import asdict
from typing import Any

from ..data.read.values import count
from ..runtime.console import size
from ..runtime.gpus import GPUS
from .fit import CHANGES_NUMBERS
from .job import Overrides
from .planner import LONGEST_SHARE, Plan
from .timeline import ACTIVATIONS, GATHERED, GRADIENTS, OPTIMIZER, WEIGHTS
from .trace import WORST_LOAD

_SHARDS = (WEIGHTS, GRADIENTS, OPTIMIZER)


def as_json(plan: Plan) -> dict[str, Any]:
    hardware = plan.job.hardware
    return {
        "parameters": plan.trace.parameters,
        "trainable_parameters": plan.trace.trainable_parameters,
        "active_parameters": plan.trace.active_parameters,
        "gpus": hardware.gpus,
        "memory_bytes": hardware.memory_bytes,
        "peak_bytes": plan.peak_bytes,
        "reserve_bytes": plan.reserve_bytes,
        "host_bytes": plan.host_bytes,
        "fits": plan.fits,
        "breakdown": plan.breakdown,
        "checkpoint_bytes": plan.trace.checkpoint_bytes,
        "traffic_bytes": plan.traffic,
        "estimate": _estimate(plan) if hardware.gpu else None,
        "warnings": warnings(plan),
    }


def _estimate(plan: Plan) -> dict[str, Any]:
    speed, steps, scoring = plan.speed(), plan.job.args.max_steps, plan.balanced_reference
    divided = plan.job.sharding.expert_parallel > 1
    crowded = {"worst_routing_seconds": plan.speed(trace=plan.trace).step_seconds} if divided else {}
    reference = {"reference_seconds": plan.speed(trace=scoring).step_seconds} if scoring else {}
    hours = (speed.step_seconds + sum(reference.values())) / 3600
    return {
        "gpu": plan.job.hardware.gpu_name,
        **asdict(speed),
        **reference,
        **crowded,
        "hours_per_100m_tokens": 1e8 / plan.batch.tokens * hours,
        "hours": steps * hours if steps > 0 else None,
    }


def describe(plan: Plan) -> str:
    job, trace, hardware = plan.job, plan.trace, plan.job.hardware
    replicas, batch = job.sharding.replicas, plan.batch
    mesh = f" as {replicas} replicas of {hardware.gpus // replicas}" if replicas > 1 else ""
    if job.sharding.tensor_parallel > 1:
        mesh += f" in tensor groups of {job.sharding.tensor_parallel}"
    if job.sharding.expert_parallel > 1:
        mesh += (
            f" {'and' if job.sharding.tensor_parallel > 1 else 'in'} expert groups of {job.sharding.expert_parallel}"
        )
    group = job.sharding.group_size
    shared = f", each spread over {group:,} GPUs" if group > 1 else ""
    images = f", filled with {trace.media}" if trace.media else ""
    active = f" ({trace.active_parameters:,} for each token)" * (trace.active_parameters < trace.parameters)
    rows = {kind.replace("_", " "): held for kind, held in plan.breakdown.items()}
    rows |= {"peak": plan.peak_bytes, "reserve": plan.reserve_bytes, "memory": hardware.memory_bytes}
    notes = {"reserve": "  for the CUDA context, NCCL and fragmentation"}
    node, save = hardware.ranks_per_node * plan.host_bytes, hardware.ranks_per_node * plan.save_bytes
    traffic = ", ".join(
        f"{size(sent)} {'to and from the host' if name == 'host' else name.replace('_', '-')}"
        for name, sent in plan.traffic.items()
        if sent >= 2**10
    )
    facts = {
        "Host memory": f"{size(node)} a node" + (f", of which {size(save)} for a background save" if save else ""),
        "Checkpoint": size(trace.checkpoint_bytes),
        "Step": f"{batch.tokens:,} tokens, in {batch.passes:,} micro-batch{'es' * (batch.passes != 1)} on each GPU",
        "Traffic": f"{traffic}, for each GPU and step" if traffic else "none",
        "Speed": _speed(plan),
    }
    if job.sharding.expert_parallel > 1:
        facts["Routing"] = _routing(plan)
    return "\n".join(
        [
            f"{job.model.name}: {trace.parameters:,} parameters{active}, {trace.trainable_parameters:,} trained",
            f"Simulated on {count(hardware.gpus, 'GPU')}{mesh}, with micro-batches of {trace.tokens:,} tokens"
            f"{images}{shared}.",
            "",
            "One GPU at its fullest:",
            *(f"  {name:<16}{size(held):>10}{notes.get(name, '')}" for name, held in rows.items()),
            "",
            *(f"{name + ':':<13}{fact}" for name, fact in facts.items()),
            "",
            verdict(plan),
            *(f"warning: {text}" for text in warnings(plan)),
        ]
    )


def _routing(plan: Plan) -> str:
    worst = (
        "memory and traffic are for the worst planned, in which every token goes to as many GPUs as it can, and one "
        f"GPU's experts get {WORST_LOAD} times their share"
    )
    if plan.job.hardware.gpu is None:
        return worst
    return (
        f"{worst}. The speed is for even shares; at the worst, {_estimate(plan)['worst_routing_seconds']:.1f} s a step"
    )


def _speed(plan: Plan) -> str:
    if plan.job.hardware.gpu is None:
        return "set hardware.gpu to a card, such as H100 or RTX-4090, for an estimate"
    guess = _estimate(plan)
    hours = f"{guess['hours_per_100m_tokens']:.1f} h for 100M tokens"
    if guess["hours"] is not None:
        hours = f"{guess['hours']:.1f} h for {count(plan.job.args.max_steps, 'step')}"
    if plan.reference:
        hours += f", with {guess['reference_seconds']:.1f} s a step for the reference pass"
    return (
        f"an estimate for {guess['gpu']}: {guess['step_seconds']:.1f} s a step ({guess['waiting_share']:.0%} "
        f"of it waiting), {guess['tokens_per_second']:,.0f} tokens/s, {hours}"
    )


def warnings(plan: Plan) -> list[str]:
    """Where the plan answers another question than the user may think."""
    return [text for text in (_short_examples(plan), _other_card(plan), _idle_gpus(plan)) if text]


def _short_examples(plan: Plan) -> str | None:
    job = plan.job
    if job.budget >= job.data.max_length * job.objective.sequences:
        return None
    what = "pairs" if job.objective.pairs else "examples"
    return (
        f"This plan is for {what} of up to {job.budget:,} tokens, which is all that data.micro_batch_tokens "
        f"({job.data.micro_batch_tokens:,}) holds. data.max_length ({job.data.max_length:,}) allows longer ones, and "
        "training stops at the start if the data has any. Raise the first, or lower the second."
    )


def _other_card(plan: Plan) -> str | None:
    hardware = plan.job.hardware
    if (card := hardware.card) is None or card.memory is None or hardware.has_memory_of(card):
        return None
    alike = [name for name, each in GPUS.items() if hardware.has_memory_of(each)]
    cards = f"your card, such as {alike[0]}" if alike else "your card or its rates"
    return (
        f"The speed is that of hardware.gpu ({hardware.gpu}), which has {size(card.memory)}, but hardware.memory is "
        f"{hardware.memory}. Set hardware.gpu to {cards}, or to null for no estimate."
    )


def _idle_gpus(plan: Plan) -> str | None:
    job, idle = plan.job, 1 - plan.busy_groups / plan.groups
    if idle <= 0:
        return None
    remedy = "Raise it or use fewer GPUs" + ", or raise sharding.context_parallel." * plan.trace.splittable
    if job.data.batch_size:
        gpus = job.hardware.gpus
        cause = f"data.batch_size ({job.data.batch_size:,}) leaves {round(idle * gpus):,} of the {gpus:,} GPUs idle."
    else:
        longest = min(plan.batch.tokens, int(LONGEST_SHARE * job.longest))
        cause = (
            f"data.batch_tokens ({plan.batch.tokens:,}) leaves the GPUs idle for {idle:.0%} of a step, if its longest "
            f"example has {longest:,} tokens."
        )
    return f"{cause} {remedy.rstrip('.')}."


def verdict(plan: Plan) -> str:
    if plan.spare_bytes < 0:
        kind = max(plan.breakdown, key=plan.breakdown.__getitem__)
        name = "optimizer states" if kind == OPTIMIZER else kind.replace("_", " ")
        return (
            f"It does not fit: each GPU is {size(-plan.spare_bytes)} short. The largest part is {name}, "
            f"{size(plan.breakdown[kind])}. {_cause(plan, kind)}"
        )
    if not plan.fits_host:
        needed, has = size(plan.node_bytes), plan.job.hardware.host_memory
        return f"It does not fit: each node needs {needed} of host memory, and has {has}."
    waits = not plan.saves_in_background
    note = " The host has no room for a background save, so training waits for each save." if waits else ""
    return f"It fits, with {size(plan.spare_bytes)} to spare on each GPU.{note}"


def _cause(plan: Plan, kind: str) -> str:
    """Only `--fit` has tried enough to say that no number of GPUs helps."""
    if kind in _SHARDS:
        return "More GPUs make them smaller."
    cause = "Each GPU gathers whole blocks." if kind == GATHERED else "Each GPU holds those of its own tokens."
    if kind == ACTIVATIONS and plan.trace.splittable:
        cause += " sharding.context_parallel spreads a micro-batch's tokens over more GPUs."
    if (shards := sum(plan.breakdown[each] for each in _SHARDS)) > -plan.spare_bytes:
        cause += f" More GPUs would shrink the weights, gradients and optimizer states, which take {size(shards)}."
    return cause


def trial(plan: Plan) -> str:
    """One line of a search's progress."""
    if plan.fits:
        result = f"{plan.speed().tokens_per_second:,.0f} tokens/s" if plan.job.hardware.gpu else "fits"
    else:
        result = f"{size(-plan.spare_bytes)} short" if plan.spare_bytes < 0 else "host is full"
    return f"  {result:>18}  {' '.join(spelled(plan.overrides))}"


def spelled(overrides: Overrides) -> list[str]:
    """As the command line takes them."""
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in overrides.items()]


def listed(overrides: Overrides) -> str:
    marks = [f"  (changes the numbers: {CHANGES_NUMBERS[key]})" if key in CHANGES_NUMBERS else "" for key in overrides]
    return "\n".join(f"  {setting}{mark}" for setting, mark in zip(spelled(overrides), marks, strict=True))
