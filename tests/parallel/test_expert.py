"""`sharding.expert_parallel` on four ranks, against the unsharded model."""

import random

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from hf_fsdp2_trainer.models.experts import ExpertLayer
from hf_fsdp2_trainer.parallel.sharded_model import ShardedModel
from tests import expert_reference, tiny_vision
from tests.parallel.layouts import assert_as_unsharded, build
from tests.parallel.test_context import MODES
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 6])
def test_any_layout(tmp_path, ranks):
    cases = []
    for seed in range(5):
        draw = random.Random(100 * ranks + seed)
        size = draw.choice([each for each in (2, 3, 6) if ranks % each == 0])
        experts, folder = size * draw.choice([1, 3]), tmp_path / str(seed)
        if seed % 2:
            save_gpt_oss(folder, num_local_experts=experts)
        else:
            save(folder, "qwen3_moe", num_experts=experts)
        settings = {
            "expert_parallel": size,
            "context_parallel": draw.choice([1, 1, 3]),
            "replicas": draw.choice([1, ranks // size]),
            "activation_checkpointing": draw.choice(MODES),
            "mlp_chunk_tokens": draw.choice([None, 20]),
            "lora": draw.choice([None, lora()]),
        }
        cases.append((folder, seed, settings | {"tokens": -(-40 // settings["context_parallel"])}))

    def work():
        for folder, seed, settings in cases:
            assert_as_unsharded(folder, draw_steps(seed), **settings)

    run_ranks(ranks, work)


@pytest.mark.slow
def test_with_images(tmp_path):
    folder = tiny_vision.save_vision_model(tmp_path / "model", "qwen3_vl_moe")
    steps = [[row for name, row in tiny_vision.mixed_rows(tmp_path).items() if name not in ("video", "both")]]
    run_ranks(2, lambda: assert_as_unsharded(folder, steps, expert_parallel=2) and None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("aot_eager", {"mlp_chunk_tokens": 16, "tensor_parallel": 2}),
        ("aot_eager", {"activation_checkpointing": "selective", "lora": lora()}),
        ("inductor", {}),
    ],
    ids=["chunks and tensor", "selective lora", "inductor"],
)
def test_the_rest_of_a_block_is_compiled(tmp_path, backend, settings):
    folder = save(tmp_path, "qwen3_moe", **QWEN, mlp_only_layers=[])

    def work():
        check(folder, expert_parallel=2, compile=True, training={"torch_compile_backend": backend}, **settings)
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    for graphs, breaks in run_ranks(2, work):
        assert (3 <= graphs <= 6, breaks) == (True, {}), graphs  # attention, the norms and the router
