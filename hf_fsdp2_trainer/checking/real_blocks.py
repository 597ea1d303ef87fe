"""A few blocks of the recipe's model at their real size, with random weights, against the plan's memory."""

from dataclasses import replace
from typing import Any

import torch

from ..data.batch.loader import Step
from ..models import nf4
from ..parallel import gradients
from ..parallel.assembly import assemble
from ..parallel.layout import Layout
from ..planning.job import Job
from ..planning.trace import heaviest_batch, optimizer_for
from ..runtime import devices, ranks
from ..runtime.console import size
from ..runtime.host_memory import available_bytes
from ..runtime.peak import Peak, can_measure
from ..runtime.region import local
from ..step.pieces import Cutter
from ..step.preference import objective_of
from ..step.runner import StepRunner
from ..weights.shards import model_tensors
from .findings import Cluster, Finding
from .forecast import Forecast, few_blocks

_TOLERANCE, _WORKSPACES = 0.05, 2**27
"""What a measurement may be over the plan: a share of it, and bytes for the scratch of the matrix library."""
_MOST_CPU_FLOPS = 3e11
"""In a micro-batch. The four that are run then take about half a minute on one core."""
_FIT = "`hf-fsdp2 plan RECIPE --fit` finds settings that do."


def fit(cluster: Cluster, planned: Forecast) -> Finding:
    """The whole model's plan, for these ranks and the memory that they really have."""
    if not cluster.has_gpus:
        return Finding("skipped", "a plan is for GPUs")
    memory, host = map(
        min, zip(*ranks.gather((devices.free_memory(cluster.device)[1], available_bytes())), strict=True)
    )
    found = f"the plan needs {size(planned.peak + planned.reserve)} of a GPU's {size(memory)}"
    if planned.peak + planned.reserve > memory:
        return Finding("failed", f"{found}, so it does not fit these {len(cluster.hosts)} GPUs. {_FIT}")
    found += f", and {size(planned.node)} of a node's free {size(host)}"
    return Finding("warning", f"{found}. The host may run out.") if planned.node > host else Finding("passed", found)


def _train(job: Job, layout: Layout, peak: Peak) -> int:
    """Two steps of the planner's own micro-batches: the second has the optimizer's state. Returns the blocks."""
    options: dict[str, Any] = {"peft_config": job.peft_config(), "freeze": job.model.freeze, "source": job.source}
    sharded = assemble(job.config, job.sharding, layout, packed=True, **options)
    model = sharded.model.train(not job.objective.pairs)
    sharded.load(skip=model_tensors(model).keys())
    for weight in model.parameters():
        local(weight).zero_() if nf4.is_packed(weight) else local(weight).normal_(std=0.02)
    longest = job.longest if sharded.compiled else None
    runner = StepRunner(sharded, objective_of(job.objective, layout.context), longest=longest)
    batch = heaviest_batch(job, packed=not runner.why_not_packed, compiled=sharded.compiled)
    # Tokens that are all alike would all go to one expert.
    ids = batch.inputs["input_ids"]
    drawn = torch.randint(
        min(model.get_input_embeddings().weight.shape[0], 256), ids.shape, generator=torch.Generator()
    )
    batch = replace(batch, inputs=batch.inputs | {"input_ids": ids.where(ids != 0, drawn)})
    batch = Cutter.of(sharded).piece(batch)
    tokens = 2 * sum(batch.lengths) * layout.data_size
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer_for(job, sharded, trained, layout.device.type != "cpu")
    for _ in range(2):
        peak.restart()  # compiling has scratch of its own
        loss = runner.train(Step([batch, batch.map(torch.clone)], 2 * layout.data_size, tokens, tokens))["loss"]
        gradients.clip(model, gradients.norm_and_loss(model, layout, loss)[0], 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return len(sharded.language_blocks)


def memory(cluster: Cluster, job: Job, planned: Forecast) -> Finding:
    expected = planned.few_blocks_peak
    if not cluster.has_gpus:
        room = 2 * expected * max(map(len, cluster.nodes)) < available_bytes()
        if not all(ranks.gather(room and planned.few_blocks_flops <= _MOST_CPU_FLOPS)):
            return Finding("skipped", f"a few blocks of this size take {size(expected)} a rank, and too long on a CPU")
        if not all(ranks.gather(can_measure(cluster.device))):
            return Finding("skipped", "measuring a CPU's memory needs glibc 2.33")
    layout = Layout.of(cluster.device, job.sharding)
    devices.release_memory()
    with Peak(cluster.device) as peak:
        blocks = _train(few_blocks(job), layout, peak)
    measured = int(ranks.largest([peak.bytes])[0])
    found = f"{blocks} blocks at real size took {size(measured)} a rank, and the plan says {size(expected)}"
    if measured <= (1 + _TOLERANCE) * expected + _WORKSPACES:
        return Finding("passed", found)
    found += f". Allow for at least {size(measured - expected)} more than it says of the whole model"
    if cluster.has_gpus:
        spare = min(ranks.gather(devices.free_memory(cluster.device)[1])) - planned.peak - planned.reserve
        if measured - expected > spare:
            return Finding("failed", f"{found}, which then does not fit. With a lower hardware.memory, {_FIT}")
    return Finding("warning", f"{found}.")
