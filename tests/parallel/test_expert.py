"""`sharding.expert_parallel` on four ranks, against the unsharded model."""

import pytest
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from hf_fsdp2_trainer.models.experts import ExpertLayer
from hf_fsdp2_trainer.parallel.sharded_model import ShardedModel
from tests import expert_reference
from tests.parallel.layouts import assert_as_unsharded, build
from tests.parallel.test_tensor import draw_steps, save
from tests.ranks import run_ranks
from tests.trainer import test_mixtures_of_experts as mixtures

QWEN = {"num_experts": 8, "num_experts_per_tok": 3}


def lora():
    return LoraConfig(**expert_reference.LORA | {"init_lora_weights": False})


def save_gpt_oss(folder, favoured=(), **changes):
    """With biases in its experts. The routers send every token to those that are `favoured`."""
    weights = load_file(save(folder, "gpt_oss", **changes) / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith("_proj_bias"):
            weight.normal_(std=0.1)
        if name.endswith("router.bias"):
            weight[list(favoured)] += 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def check(folder, seed=0, **settings):
    group = settings.get("tensor_parallel", 1) * settings.get("context_parallel", 1)
    return assert_as_unsharded(folder, draw_steps(seed), tokens=40 // group, passes=2, **settings)


def test_both_families_full_and_lora(tmp_path):
    folders = save(tmp_path / "qwen", "qwen3_moe", **QWEN), save_gpt_oss(tmp_path / "gpt", num_local_experts=8)

    def work():
        for folder, sizes in zip(folders, [(2, 4), (4, 2)], strict=True):
            experts = check(folder, expert_parallel=sizes[0]).model.model.layers[1].mlp.experts
            assert experts.down_proj.device_mesh["expert"].size() == sizes[0]
            assert len(experts.down_proj.to_local()) == 2
            check(folder, expert_parallel=sizes[1], lora=lora(), activation_checkpointing="selective")

    run_ranks(4, work)


def test_one_rank_gets_every_token_and_the_others_none(tmp_path, monkeypatch):
    folder, compute, rows = save_gpt_oss(tmp_path, (3, 5), num_local_experts=12), ExpertLayer.compute, []
    monkeypatch.setattr(ExpertLayer, "compute", lambda self, *args: rows.append(len(args[0])) or compute(self, *args))

    def work():
        check(folder, expert_parallel=4)
        whole = max(rows)
        rows.clear()
        check(folder, expert_parallel=4, lora=lora(), mlp_chunk_tokens=16)
        return whole > 2 * 40, max(rows)

    assert run_ranks(4, work) == [(False, 0), (True, 2 * 16), (False, 0), (False, 0)]


def test_beside_other_layouts_and_options(tmp_path):
    qwen = save(tmp_path / "qwen", "qwen3_moe", **QWEN)
    two = save_gpt_oss(tmp_path / "two", num_local_experts=2)  # FSDP then cuts through a rank's one expert

    def work():
        check(qwen, expert_parallel=4, tensor_parallel=2, context_parallel=2, mlp_chunk_tokens=4)
        check(qwen, expert_parallel=2, replicas=2, activation_checkpointing="none", reshard_after_forward=False)
        check(two, expert_parallel=2, cpu_offload=True, activation_offload=True)

    run_ranks(4, work)


def test_the_balancing_loss_and_the_load(tmp_path):
    folder = expert_reference.save_model(tmp_path / "base", "qwen3_moe", num_experts=6)
    run_ranks(2, lambda: mixtures.check(folder, tmp_path / "out", expert_parallel=2) and None)


def test_what_cannot_be_divided_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedModel, "load", lambda *_: pytest.fail("the weights were read"))
    six, dense = save(tmp_path / "six", "qwen3_moe", num_experts=6), save(tmp_path / "dense")

    def work():
        for folder, settings, says in [
            (six, {"expert_parallel": 3}, "=3 does not divide the number of ranks, 4.\n.* Set it to 1, 2 or 4,"),
            (six, {"expert_parallel": 4, "replicas": 2}, "ranks in a replica, 2.\n.* Set it to 1 or 2,"),
            (six, {"expert_parallel": 4}, "=4 does not divide the model's 6 experts.\nSet it to 1 or 2"),
            (dense, {"expert_parallel": 2}, "this llama model: it has no experts"),
        ]:
            with pytest.raises(ValueError, match=says):
                build(folder, draw_steps(0), **settings)

    run_ranks(4, work)
