"""What the planner counts for an expert group, and when `--fit` chooses one."""

import pytest
from transformers import AutoConfig

from tests.planning.commands import plan, plan_json

TOKENS, WIDTH, CHOICES = 4096, 4096, 8


@pytest.fixture
def mixture(tmp_path):
    """One block of Qwen3-235B, on four GPUs."""
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": CHOICES}
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, vocab_size=256, **sizes).save_pretrained(tmp_path)
    data = [f"data.micro_batch_tokens={TOKENS}", f"data.batch_tokens={4 * TOKENS}"]
    return ["qwen3-235b-a22b-full", f"model.name={tmp_path}", "hardware.gpus=4", *data]


def test_a_token_travels_once_to_each_rank(mixture):
    result = plan_json(*mixture)
    # It goes in the forward pass, its repeat and the backward pass. The repeat stops before it would come back.
    hidden, routes = 5 * WIDTH * 2, 3 * 2 * CHOICES * 4
    assert result["traffic_bytes"]["all_to_all"] == pytest.approx(3 * TOKENS * (hidden + routes), rel=1e-5)
    assert result["traffic_bytes"]["all_gather"] < 128 * WIDTH * 1536 / 4  # no expert
    assert result["estimate"]["worst_routing_seconds"] > result["estimate"]["step_seconds"]


@pytest.mark.slow
def test_compiling_gains_nothing_in_divided_experts(mixture):
    def busy_seconds(size, compiled):
        estimate = plan_json(*mixture, f"sharding.expert_parallel={size}", f"sharding.compile={compiled}")["estimate"]
        return estimate["step_seconds"] * (1 - estimate["waiting_share"])

    divided, whole = (busy_seconds(size, False) - busy_seconds(size, True) for size in (4, 1))
    assert 0 < divided < 0.9 * whole


@pytest.mark.slow
def test_a_plan_states_its_routing(mixture):
    out = plan(*mixture)[1]
    assert "4 GPUs in expert groups of 4" in out
    assert "one GPU's experts get 2 times their share" in out


@pytest.mark.slow
def test_fit_divides_experts_that_are_too_large_to_gather(mixture):
    small = [*mixture, "sharding.expert_parallel=1", "hardware.memory=14GiB"]
    found = plan_json(*small, "--fit")
    assert (found["fits"], found["changes_numbers"]) == (True, [])
    assert "sharding.expert_parallel=4" in found["overrides"]
    assert plan_json(*small, *found["overrides"])["peak_bytes"] == found["peak_bytes"]
