"""What the planner counts for context groups and MLP chunks, and what `--fit` makes of them."""

import pytest
from transformers import AutoConfig

from hf_fsdp2_trainer.planning.fit import Search
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.planner import Plan
from hf_fsdp2_trainer.planning.speed import Batch, estimate
from hf_fsdp2_trainer.planning.timeline import ALL_TO_ALL, Span, Transfer, Work
from hf_fsdp2_trainer.recipe.hardware_config import Hardware
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.gpus import GPUS
from tests.planning.commands import plan, plan_json
from tests.ranks import run_ranks

TOKENS, WIDTH = 16384, 4096


@pytest.fixture
def long(tmp_path):
    """One block, most of whose activations are in its MLP."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8 * WIDTH, "num_attention_heads": 32, "num_key_value_heads": 8}
    AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=256, **sizes).save_pretrained(tmp_path)
    data = [f"data.max_length={TOKENS}", "data.batch_tokens=null", "data.batch_size=4"]
    return ["llama-70b-lora", f"model.name={tmp_path}", "lora.lora_dropout=0", *data]


def test_exchanges_and_the_hosts_memory_are_counted(long):
    result = plan_json(*long, "sharding.context_parallel=4", "sharding.activation_offload=true")
    # Queries, keys, values and the output, in the forward pass, its repeat and the backward pass, for four examples.
    own_tokens, fused = TOKENS // 4, 2.5 * WIDTH * 2
    assert result["traffic_bytes"]["all_to_all"] == 4 * 3 * own_tokens * fused * 3 / 4
    assert result["host_bytes"] > 4 * 2**30 + own_tokens * WIDTH * 2


def test_a_block_waits_for_its_exchanges_and_longer_across_nodes():
    def seconds(ranks):
        work = Work(matmul_flops=989e12 * 0.65, sent={Transfer(ALL_TO_ALL, ranks, 1, blocking=True): 360e9})
        spans = [Span("last", True, work=work)]
        return estimate(spans, Batch(1, 1, 1), Hardware(16), GPUS["H100"], compiled=False).step_seconds

    # At 80% of 450 GB/s inside a node. Of sixteen ranks, eight are behind 80% of 50 GB/s.
    assert (seconds(8), seconds(16)) == pytest.approx((1 + 1, 1 + 360 * 8 / 15 / 40))


def test_a_group_that_does_not_divide_the_gpus_is_refused():
    code, out, err = plan("llama-70b-lora-128k", "sharding.context_parallel=3")
    assert (code, out) == (2, "")
    assert "1, 2, 4 or 8" in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "chosen"),
    [("9GiB", {"mlp_chunk_tokens"}), ("5.7GiB", {"mlp_chunk_tokens", "tensor_parallel"})],
)
def test_fit_chooses_chunks_and_then_groups(long, memory, chosen):
    found = plan_json(*long, f"hardware.memory={memory}", "--fit")
    names = {setting.split("=")[0].split(".")[1] for setting in found["overrides"]}
    assert (found["fits"], found["changes_numbers"]) == (True, [])
    assert names & {"mlp_chunk_tokens", "context_parallel", "tensor_parallel"} == chosen
    assert plan_json(*long, f"hardware.memory={memory}", *found["overrides"])["peak_bytes"] == found["peak_bytes"]


@pytest.mark.slow
def test_fit_gives_idle_gpus_a_share_of_the_example(long):
    assert "sharding.context_parallel=4" in plan_json(*long, "data.batch_size=1", "--fit")["overrides"]


@pytest.mark.slow
def test_fit_names_the_gpus_that_one_example_needs(long):
    tight = [*long[1:], "data.max_length=65536", "hardware.memory=7GiB", "hardware.gpus=1"]

    def work():
        search = Search(Plan.of(Job.of(load_recipe(long[0], tight))))
        found = search.fewest_gpus()
        return found.fits, found.overrides, search.best(found.job.hardware.gpus - 1)

    [(fits, overrides, with_one_fewer)] = run_ranks(0, work)
    assert (fits, with_one_fewer) == (True, None)
    assert overrides["sharding.context_parallel"] == overrides["hardware.gpus"] > 1


@pytest.mark.slow
def test_fit_offers_no_group_to_a_model_that_refuses_one(long):
    dynamic = "model.config={rope_parameters: {rope_type: dynamic, factor: 2.0}}"
    code, out, err = plan(*long, dynamic, "hardware.memory=5.5GiB", "--fit")
    assert code == 1, err
    assert "No settings fit, on up to 1,024" in out
    assert "context_parallel" not in out


@pytest.mark.slow
def test_seventy_billion_at_32k_is_not_told_that_more_gpus_are_no_use():
    code, out, _ = plan("llama-70b-full", "data.max_length=32768")
    assert (code, "will not help" in out, "context_parallel" in out) == (1, False, True)
    assert "More GPUs would shrink" in out
    assert plan_json("llama-70b-full", "data.max_length=32768", "hardware.gpus=256")["fits"]
