"""A script changes what is trained after the model has been sharded."""

import gc

import pytest
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_fsdp2_trainer import FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.ranks import run_ranks
from tests.tiny import save_model

ROWS = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(8)]


def trainer_of(model, out, **options):
    gc.freeze()
    args = TrainingArguments(out, max_steps=1, learning_rate=1e-5, save_strategy="no", disable_tqdm=True)
    return FSDP2Trainer(model, args, train_dataset=ROWS, **options)


def test_a_late_adapter_would_differ_from_rank_to_rank(tmp_path):
    base, out = save_model(tmp_path / "base"), tmp_path / "out"

    def work():
        model = trainer_of(AutoModelForCausalLM.from_pretrained(base), out).model
        model.add_adapter(LoraConfig(r=2, target_modules=["q_proj"]))
        with pytest.raises(UserError, match=r"q_proj\.lora_A.* was added after the model was sharded"):
            trainer_of(model, out).train()

    run_ranks(2, work)


def test_a_layer_that_is_unfrozen_late_loses_no_updates(tmp_path):
    base, out, mixed = save_model(tmp_path / "base"), tmp_path / "out", ShardingConfig(precision="mixed")

    def share_that_moves(*, frozen_at_first):
        model = AutoModelForCausalLM.from_pretrained(base)
        layer = model.model.layers[0].requires_grad_(not frozen_at_first)
        first = trainer_of(model, out, sharding=mixed)
        layer.requires_grad_(False)
        first.train()
        layer.requires_grad_(True)
        before = layer.mlp.up_proj.weight.full_tensor().clone()
        trainer_of(model, out, sharding=mixed).train()
        return (layer.mlp.up_proj.weight.full_tensor() != before).float().mean().item()

    def work():
        assert share_that_moves(frozen_at_first=False) > 0.95
        with pytest.raises(UserError, match=r"layers\.0\..* holds it in bf16"):
            share_that_moves(frozen_at_first=True)

    run_ranks(0, work)
