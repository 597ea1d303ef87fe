"""Every large recipe fits at its real size, and trains at a tiny one."""

import math
import re

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hf_fsdp2_trainer import FSDP2Trainer
from hf_fsdp2_trainer.recipe.loading import bundled
from tests import pair_reference, tiny, tiny_vision
from tests.planning.commands import plan_json
from tests.ranks import run_ranks

GPUS = {
    "llama-70b-full": 32,
    "llama-70b-full-1node": 8,
    "llama-70b-full-offload": 8,
    "llama-70b-lora": 4,
    "llama-70b-qlora": 1,
    "llama-70b-dpo-1node": 8,
    "llama-70b-dpo-lora": 4,
    "qwen2-vl-72b-full": 32,
    "qwen2-vl-72b-full-128gpu": 128,
    "qwen2-vl-72b-full-1node": 8,
    "qwen2-vl-72b-lora": 4,
    "llama-70b-lora-128k": 8,
    "llama-70b-full-1node-128k": 8,
    "qwen2-vl-72b-lora-32k": 8,
    "qwen3-30b-a3b-full": 8,
    "qwen3-235b-a22b-full": 32,
    "qwen3-235b-a22b-lora": 16,
    "gpt-oss-120b-lora": 8,
    "llama-8b-full": 2,
    "qwen2-vl-7b-lora": 1,
}
PUBLISHED_PARAMETERS = {
    "llama-8b": 8_030_261_248,
    "llama-70b": 70_553_706_496,
    "qwen2-vl-7b": 8_291_375_616,
    "qwen2-vl-72b": 73_405_560_320,
    "qwen3-30b": 30_532_122_624,
    "qwen3-235b": 235_093_634_560,
    "gpt-oss-120b": 116_829_156_672,
}
# In GiB, as released. Users lengthen these recipes' examples, and count on the room that they left.
RELEASED_PEAKS = {
    "llama-70b-full": 48.4,
    "llama-70b-full-1node": 65.6,
    "llama-70b-lora": 45.9,
    "llama-70b-qlora": 49.7,
    "llama-70b-dpo-1node": 71.7,
    "llama-70b-dpo-lora": 51.1,
    "llama-70b-full-1node-128k": 64.0,
    "llama-70b-lora-128k": 51.1,
    "qwen2-vl-72b-full": 53.1,
    "qwen2-vl-72b-full-1node": 71.0,
    "qwen2-vl-72b-lora": 49.2,
    "qwen2-vl-72b-lora-32k": 31.3,
    "llama-8b-full": 66.1,
    "qwen2-vl-7b-lora": 20.1,
}
TINY_TEXT = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def test_no_recipe_is_left_out():
    assert {path.stem for path in bundled("recipes").glob("*b-*.yaml")} == set(GPUS)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("235b" in name)) for name in GPUS])
def test_it_fits_at_its_real_size(name):
    plan = plan_json(name)
    assert (plan["fits"], plan["warnings"]) == (True, [])
    assert round(plan["peak_bytes"] / 2**30, 1) <= RELEASED_PEAKS.get(name, math.inf)
    header = (bundled("recipes") / f"{name}.yaml").read_text()
    stated = int(re.search(r"([\d,]+) tokens/s a GPU", header)[1].replace(",", ""))
    assert plan["estimate"]["tokens_per_second"] / plan["gpus"] == pytest.approx(stated, rel=0.03)
    assert (plan["gpus"], plan["memory_bytes"]) == (GPUS[name], 79 * 2**30)
    assert plan["peak_bytes"] == sum(plan["breakdown"].values())
    adapters = plan["trainable_parameters"] if "lora" in name else 0
    assert plan["parameters"] - adapters == PUBLISHED_PARAMETERS[name[: name.index("b-") + 1]]
    if name == "llama-70b-full":  # fp32 weights and gradients, and two fp32 states, over 32 ranks
        shard = 4 * plan["parameters"] / 32
        kinds = [plan["breakdown"][kind] for kind in ("weights", "gradients", "optimizer")]
        assert kinds == pytest.approx([shard, shard, 2 * shard], rel=1e-3)
        assert plan["checkpoint_bytes"] == pytest.approx(12 * plan["parameters"], rel=1e-6)
        assert plan["traffic_bytes"]["reduce_scatter"] == pytest.approx(31 * shard, rel=1e-3)
    if waits := re.search(r"waits? on the network for (\d+)%", header):
        assert plan["estimate"]["waiting_share"] == pytest.approx(int(waits[1]) / 100, abs=0.02)
    if name == "qwen3-235b-a22b-full":
        assert plan["estimate"]["waiting_share"] < 0.15
    if name == "llama-70b-full-offload":  # 16 bytes for each weight to train, and 12 more to save
        assert plan["breakdown"]["weights"] == plan["breakdown"]["optimizer"] == 0
        assert 28 < plan["host_bytes"] * 8 / plan["parameters"] < 31


@pytest.mark.slow
def test_seventy_billion_fit_one_node_at_twice_the_length():
    assert plan_json("llama-70b-full-1node-128k", "data.max_length=262144")["fits"]


def test_one_gpu_is_too_few_for_llama_8b():
    assert not plan_json("llama-8b-full", "hardware.gpus=1")["fits"]


@pytest.mark.parametrize("family", ["llama", "qwen2-vl", "qwen3", "gpt-oss"])
def test_each_trains_with_a_tiny_model_and_data(tmp_path, family):
    if family in TINY_TEXT:
        kind, sizes = TINY_TEXT[family]
        model, loader = tiny.save_model(tmp_path / "model", kind, hidden_size=64, **sizes), AutoModelForCausalLM
        rows = tiny.chats(12)
    else:
        model = tiny_vision.save_vision_model(tmp_path / "model", text={"num_key_value_heads": 2})
        loader = AutoModelForImageTextToText
        tiny_vision.picture().save(tmp_path / "chart.png")
        rows = [{"image": "chart.png", "query": f"Bar {n}?", "label": [str(n)]} for n in range(12)]
    train, held_out = (
        tiny.write_jsonl(tmp_path / name, part) for name, part in [("a.jsonl", rows), ("b.jsonl", rows[:2])]
    )
    swaps = [f"model.name={model}", f"data.train={train}", f"data.eval={held_out}", "data.batch_size=4"]
    long = ["sharding.context_parallel=2"]
    if family == "qwen2-vl":
        tiny_vision.write_video(tmp_path / "clip.mp4")
        clips = [{"videos": ["clip.mp4"], "prompt": f"Frame {n}?", "completion": str(n)} for n in range(12)]
        long += [f"data.{side}={tiny.write_jsonl(tmp_path / 'clips.jsonl', clips)}" for side in ("train", "eval")]
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", pair_reference.pairs(12))
    names = [name for name in GPUS if name.startswith(family)]

    def work():
        for name in names:
            own = long if name.endswith("k") else []
            own = [f"data.train={pairs}", f"data.eval={pairs}"] if "dpo" in name else own
            own = ["sharding.tensor_parallel=2"] if name.endswith("128gpu") else own
            own = ["sharding.expert_parallel=2"] if name == "qwen3-235b-a22b-full" else own
            trainer = FSDP2Trainer.from_recipe(name, [*swaps, *own, f"training.output_dir={tmp_path / name}"])
            trainer.run_to_end()
            trainer.close()

    run_ranks(2, work)
    for name in names:
        lines = tiny.read_jsonl(tmp_path / name / "metrics.jsonl")
        assert [line["step"] for line in lines] == [1, 2, 3, 3]
        assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in lines[:3])
        base = loader.from_pretrained(model)
        if "lora" in name:
            adapted = PeftModel.from_pretrained(base, tmp_path / name)
            assert all(weight.any() for key, weight in adapted.named_parameters() if "lora_B" in key)
        else:
            assert not loader.from_pretrained(tmp_path / name).lm_head.weight.equal(base.lm_head.weight)
