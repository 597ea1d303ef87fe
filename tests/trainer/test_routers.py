"""Routers as they are published: with large biases in fp32, and as linear layers that return more than a product."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from hf_fsdp2_trainer import ShardingConfig, shard_model
from hf_fsdp2_trainer.models.experts import expert_layers
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import architectures, tiny
from tests.ranks import run_ranks
from tests.weights import trained

BIAS = torch.tensor([1024.0, 1024.0, 1026.0, 1026.0])
"""They outweigh any score, so every token takes the last two experts. In bf16 all four are equal."""


def biases(tensors):
    return [each for name, each in tensors.items() if name.endswith(("e_score_correction_bias", "expert_bias"))]


def save_with_biases(folder, name):
    architectures.tiny_model(name).save_pretrained(folder)
    model = trained.load(folder, dtype=torch.bfloat16)
    for bias in biases(model.state_dict()):
        bias.copy_(BIAS)
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("ernie4_5_moe", False),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("afmoe", True), ("deepseek_v3", False))),
    ],
)
def test_a_bias_is_never_rounded(tmp_path, name, lora):
    base, out = save_with_biases(tmp_path / "base", name), tmp_path / "out"

    def work(out, resume=None):
        adapter, chosen = LoraConfig(r=2, target_modules=["q_proj"]) if lora else None, set()
        options = {"sharding": ShardingConfig(precision="mixed"), "peft_config": adapter, "args": {"save_steps": 2}}
        trainer = trained.trainer_for(str(base), out, packed=True, **options)
        for layer in expert_layers(trainer.model).values():
            layer.module.register_forward_pre_hook(lambda _, args: chosen.update(args[1].flatten().tolist()))
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model()
        return chosen

    assert run_ranks(2, lambda: work(out)) == [{2, 3}] * 2
    assert run_ranks(1, lambda: work(tmp_path / "resumed", str(out / "checkpoint-2"))) == [{2, 3}]
    narrow = trained.exported(out / "checkpoint-3", tmp_path / "narrow", merge=lora, dtype="bfloat16")
    for folder in (narrow, trained.exported(out, tmp_path / "merged", merge=True) if lora else out):
        saved = biases(load_file(folder / "model.safetensors"))
        assert saved and all(each.flatten().equal(BIAS) for each in saved)


def test_a_loaded_model_says_that_its_bias_is_rounded(tmp_path, capfd):
    base = save_with_biases(tmp_path, "ernie4_5_moe")
    run_ranks(1, lambda: shard_model(trained.load(base), ShardingConfig(precision="mixed")) and None)
    assert "e_score_correction_bias" in "".join(capfd.readouterr())


def test_lora_with_no_targets_leaves_out_what_takes_no_adapter(tmp_path):
    folders = [architectures.save(tmp_path / name, name) for name in ("llama4_text", "nemotron_h")]

    def work():
        for folder in folders:
            model = shard_model(str(folder), peft_config=LoraConfig(r=2))
            assert trained.logits(model).allclose(trained.logits(trained.load(folder)), atol=1e-4)
        with pytest.raises(UserError, match="a router that can't take an adapter"):
            shard_model(str(folders[0]), peft_config=LoraConfig(r=2, target_modules="all-linear"))

    run_ranks(1, work)
