"""What the planner counts for a tensor group, and when `--fit` chooses one."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

from hf_fsdp2_trainer import ShardingConfig
from hf_fsdp2_trainer.planning.fakes import fake_cluster
from tests import architectures
from tests.parallel.test_tensor import UNLIKE_LAYERS
from tests.planning.commands import plan, plan_json
from tests.planning.test_long_examples import TOKENS, WIDTH, long  # noqa: F401
from tests.ranks import run_ranks


def test_a_tensor_groups_traffic_is_counted_apart(long):  # noqa: F811
    result = plan_json(*long, "sharding.tensor_parallel=4", "sharding.activation_checkpointing=none")
    # Four examples. Attention and the MLP each gather and scatter, both ways, but the first input needs no gradient.
    assert result["traffic_bytes"]["tensor_parallel"] == 4 * 7 * TOKENS * WIDTH * 2 * 3 / 4


def test_a_trace_gets_no_mesh_from_the_one_before():
    def has_its_own_mesh():
        with fake_cluster(2, ShardingConfig(), 2) as layout:
            shard = DTensor.from_local(torch.empty(2), layout.mesh, [Shard(0)] * layout.mesh.ndim)
            return shard.detach().device_mesh is layout.mesh

    assert run_ranks(0, lambda: [has_its_own_mesh(), has_its_own_mesh()]) == [[True, True]]


def test_a_group_across_nodes_is_refused():
    code, out, err = plan("llama-70b-full", "sharding.tensor_parallel=8", "hardware.gpus_per_node=4")
    assert (code, out) == (2, "")
    assert "must stay inside a node. Set it to 1, 2 or 4." in err


@pytest.mark.slow
def test_fit_prefers_plain_fsdp(long):  # noqa: F811
    found = plan_json(*long, "sharding.tensor_parallel=4", f"data.micro_batch_tokens={TOKENS // 4}", "--fit")
    assert {"sharding.tensor_parallel=1", f"data.micro_batch_tokens={TOKENS}"} <= set(found["overrides"])


@pytest.mark.slow
def test_fit_splits_blocks_that_are_too_large_to_gather(long):  # noqa: F811
    small = [*long, "data.max_length=256", "hardware.memory=4GiB"]
    found = plan_json(*small, "--fit")
    assert (found["fits"], found["changes_numbers"]) == (True, [])
    assert "sharding.tensor_parallel=4" in found["overrides"]
    assert plan_json(*small, *found["overrides"])["peak_bytes"] == found["peak_bytes"]


@pytest.mark.slow
def test_a_model_whose_layers_have_unlike_heads_is_planned(tmp_path):
    deep = {"num_hidden_layers": 12, "layer_types": ["sliding_attention", "full_attention"] * 6}
    architectures.tiny_config("gemma4_text", **UNLIKE_LAYERS | deep, num_kv_shared_layers=0).save_pretrained(tmp_path)
    assert plan_json("llama-70b-full", f"model.name={tmp_path}", "hardware.gpus=2", "data.max_length=64")["fits"]
