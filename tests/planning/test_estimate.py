"""What the estimate counts, against sums done by hand on small models."""

from dataclasses import replace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig

from hf_fsdp2_trainer.planning import speed, wording
from hf_fsdp2_trainer.planning.fit import Search
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.planner import Plan
from hf_fsdp2_trainer.planning.speed import Batch, estimate
from hf_fsdp2_trainer.planning.timeline import Span, Transfer, Work
from hf_fsdp2_trainer.recipe.hardware_config import Hardware
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.gpus import GPUS
from tests.ranks import run_ranks

TOKENS, WIDTH, WIDE = 2048, 1024, 4096
ATTENTION, MLP = 4 * WIDTH**2, 3 * WIDTH * WIDE
SIZES = {"hidden_size": WIDTH, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 256}
H100 = GPUS["H100"]


def job_of(folder, *overrides, kind="llama", **config):
    AutoConfig.for_model(
        kind, **{"num_hidden_layers": 1, "intermediate_size": WIDE, **SIZES, **config}
    ).save_pretrained(folder)
    own = [f"model.name={folder}", f"data.max_length={TOKENS}", "data.batch_size=2", "sharding.compile=false"]
    return Job.of(load_recipe("llama-8b-full", [*own, *overrides]))


def total(plan, kind, phase="last"):
    spans = [span for span in plan.trace.spans if span.phase == phase and (span.in_block or phase == "update")]
    return sum(getattr(span.work, kind) * span.repeats for span in spans)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    cases = {
        "plain": [],
        "fp8": ["sharding.fp8=true"],
        "compiled fp8": ["sharding.fp8=true", "sharding.compile=auto"],
        "offload": ["sharding.cpu_offload=true"],
        "lora": ["lora.r=16"],
        "compiled lora": ["lora.r=16", "sharding.compile=auto"],
    }
    traces = run_ranks(0, lambda: {name: Plan.of(job_of(folder, *more)).trace for name, more in cases.items()})[0]
    return {name: Plan(job_of(folder, *more), traces[name]) for name, more in cases.items()}


def test_float8_products_and_their_casts(plans):
    plain, eager, compiled = plans["plain"], plans["fp8"], plans["compiled fp8"]
    # Forward, again but for the last product, and two products backward.
    flops = 2 * TOKENS * (4 * (ATTENTION + MLP) - WIDTH * WIDE)
    assert (total(plain, "matmul_flops"), total(plain, "fp8_flops")) == (flops, 0)
    assert (total(compiled, "matmul_flops"), total(compiled, "fp8_flops")) == (0, flops)

    def for_each_weight(plan):
        return (total(plan, "weight_bytes") - total(plain, "weight_bytes")) / (ATTENTION + MLP)

    # Two reads forward, one backward, and a write for each product.
    assert for_each_weight(compiled) == pytest.approx(2 * 3 + 3 - WIDTH * WIDE / (ATTENTION + MLP))
    assert for_each_weight(eager) > 80
    # Four inputs are read three times, and seven gradients twice. Each product's side is written.
    read = 3 * (3 * WIDTH + WIDE) + 2 * (5 * WIDTH + 2 * WIDE)
    written = 3 * (6 * WIDTH + WIDE) - WIDE + 2 * (5 * WIDTH + 2 * WIDE)
    assert total(compiled, "unfused_bytes") == pytest.approx(TOKENS * (2 * read + written), rel=1e-3)
    assert eager.speed().step_seconds > plain.speed().step_seconds


def test_a_compiled_block_does_not_repeat_its_last_product(plans):
    assert total(plans["lora"], "matmul_flops") == 2 * TOKENS * 3 * (ATTENTION + MLP) - 2 * TOKENS * 3 * WIDTH**2
    saved = total(plans["lora"], "matmul_flops") - total(plans["compiled lora"], "matmul_flops")
    assert saved == 2 * TOKENS * WIDTH * WIDE
    assert total(plans["lora"], "unfused_bytes") > 2 * TOKENS * (6 * WIDTH + WIDE)  # the adapters' thin products


@pytest.mark.slow
def test_the_compiler_really_leaves_that_product_out():
    products = []

    def count(graph, _):
        products.append(sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes))
        return make_boxed_func(graph)

    frozen, down, up = torch.ones(8, 8), *(torch.ones(size, requires_grad=True) for size in ((8, 2), (2, 8)))
    backend = aot_autograd(fw_compiler=count, bw_compiler=count, partition_fn=min_cut_rematerialization_partition)

    @torch.compile(backend=backend, fullgraph=True)
    def block(rows):
        return checkpoint(lambda rows: rows @ frozen + rows @ down @ up, rows, use_reentrant=False)

    block(torch.ones(4, 8, requires_grad=True)).sum().backward()
    assert products == [3, 5 + 1]  # five gradients, and only the adapter's first product again


def test_the_optimizers_traffic(plans):
    shard = plans["plain"].trace.parameters / 2
    # In fp32: the norm reads a gradient, clipping rewrites it, and AdamW reads four numbers and writes three.
    assert total(plans["plain"], "weight_bytes", "update") / shard == pytest.approx(4 + 8 + 28, rel=1e-3)
    assert total(plans["offload"], "host_bytes", "update") / shard == pytest.approx(4 + 8 + 28, rel=1e-3)


def test_only_later_micro_batches_add_gradients_and_under_offload_they_wait(plans):
    block = 4 * (ATTENTION + MLP + 2 * WIDTH) / 2
    assert total(plans["plain"], "summed_bytes") == total(plans["offload"], "summed_bytes") == block
    assert (total(plans["plain"], "summed_on_host"), total(plans["offload"], "summed_on_host")) == (0, 1)

    work = Work(sent={Transfer("reduce_scatter", 8, 1): 360e9}, summed_bytes=speed.PAGEABLE_RATE, summed_on_host=True)
    spans = [
        Span("first", True, work=replace(work, summed_bytes=0, summed_on_host=False)),
        Span("last", True, work=work),
    ]
    one, four = (estimate(spans, Batch(1, n, 1), Hardware(8), H100, compiled=False).step_seconds for n in (1, 4))
    adding = 3 * 8 * speed.PAGEABLE_RATE / speed.HOST_MEMORY_RATE
    assert (one, four) == pytest.approx((1, 4 + 3 * (1 + 1 + adding)))


def test_short_kernels_wait_for_the_host_and_compiling_launches_fewer():
    def seconds(flops, compiled):
        spans = [Span("last", True, work=Work(matmul_flops=flops, launches=100, elementwise_launches=300))]
        return estimate(spans, Batch(1, 1, 1), Hardware(), H100, compiled=compiled).step_seconds

    assert (seconds(0, False), seconds(0, True)) == pytest.approx((400 * 10e-6, 200 * 10e-6))
    assert seconds(989e12 * 0.65, False) == pytest.approx(1 + 400 * 2e-6)


def test_only_the_experts_that_a_token_meets_are_work(tmp_path):
    experts = {"kind": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": WIDE}
    job = job_of(tmp_path, "sharding.activation_checkpointing=none", **experts)
    plan = Plan(job, run_ranks(0, lambda: Plan.of(job).trace)[0])
    assert total(plan, "matmul_flops") == 6 * TOKENS * (ATTENTION + 2 * MLP)
    assert plan.trace.parameters - plan.trace.active_parameters == 6 * MLP
    assert f"({plan.trace.active_parameters:,} for each token)" in wording.describe(plan)


@pytest.mark.slow
def test_fit_spends_spare_memory_on_checkpointing_fewer_blocks(tmp_path):
    job = job_of(tmp_path, "hardware.gpus=1", "data.batch_size=1", "data.max_length=8192", num_hidden_layers=5)

    def work():
        def with_memory(memory):
            return replace(plan, job=job.changed({"hardware.memory": f"{memory / 2**20:.0f}MiB"}))

        plan, lines = Plan.of(job), []
        tight = with_memory(plan.peak_bytes + plan.reserve_bytes + 2.5 * plan.block_bytes)
        found = Search(tight, report=lambda tried: lines.append(wording.trial(tried))).best()
        fewer = Plan.of(found.job.changed({"sharding.checkpointed_blocks": found.job.sharding.checkpointed_blocks - 1}))
        return found.overrides, found.fits, fewer.fits, found.speed().step_seconds / plan.speed().step_seconds, lines

    [(overrides, fits, fits_with_fewer, time, lines)] = run_ranks(0, work)
    assert 0 < overrides["sharding.checkpointed_blocks"] < 5
    assert (fits, fits_with_fewer, time < 0.95) == (True, False, True)
    assert any("tokens/s" in line and "sharding.checkpointed_blocks=" in line for line in lines)
