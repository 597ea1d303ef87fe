"""The GPU path, on however many GPUs there are: `pytest -m gpu`."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.runtime import devices
from tests import reference, tiny
from tests.parts import part
from tests.ranks import run_ranks
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments

pytestmark = pytest.mark.gpu


@pytest.fixture
def llama(tmp_path):
    return tiny.save_model(tmp_path / "model", head_dim=64)


def trainer_for(folder, out, lora=None, rows=ROWS, **sharding):
    data = DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=160)
    return FSDP2Trainer(
        str(folder),
        arguments(out),
        train_dataset=rows,
        data=data,
        sharding=ShardingConfig(**sharding),
        peft_config=lora,
    )


def on_gpus(work):
    return run_ranks(min(torch.cuda.device_count(), 2), work, gpu=True)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=4, target_modules=LINEARS)], ids=["full", "lora"])
@pytest.mark.parametrize(
    "sharding",
    [
        {"precision": "fp32"},
        {},
        {"activation_checkpointing": "selective"},
        {"cpu_offload": True},
        {"activation_offload": True},
        {"compile": True},
    ],
    ids=str,
)
def test_the_curve_is_the_references(llama, tmp_path, sharding, lora):
    on_gpus(lambda: trainer_for(llama, tmp_path, lora, **sharding).train().global_step)
    losses, norms = run_ranks(0, lambda: reference.train(llama, ROWS, 6, RATE, lora=lora, eps=EPS)[:2])[0]
    lines, rel = tiny.read_jsonl(tmp_path / "metrics.jsonl"), 1e-4 if "precision" in sharding else 3e-2
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=rel)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=2 * rel)
    assert all(line["peak_reserved_bytes"] >= line["peak_memory_bytes"] > 0 for line in lines)


def test_nothing_waits_for_the_device_between_micro_batches(llama, tmp_path):
    def work():
        trainer = trainer_for(llama, tmp_path)
        step = next(iter(trainer.get_train_dataloader())).pin_memory()
        torch.cuda.set_sync_debug_mode("error")
        loss = part(trainer, "feed").runner.train(step)["loss"]
        torch.cuda.set_sync_debug_mode("default")
        return loss.item()

    assert all(loss > 0 for loss in on_gpus(work))


def test_offload_frees_the_device(llama, tmp_path):
    def work():
        trainer = trainer_for(llama, tmp_path)
        trainer.train()
        weights, before = reference.whole_weights(trainer.model), torch.cuda.memory_allocated()
        held = 3 * sum(weight.to_local().nbytes for weight in trainer.model.parameters())
        with trainer.offload():
            assert before - torch.cuda.memory_allocated() >= 0.9 * held
        torch.testing.assert_close(reference.whole_weights(trainer.model), weights, atol=0, rtol=0)

    on_gpus(work)


def test_generation_under_lora_and_cpu_offload(llama, tmp_path):
    def work():
        devices.start()
        request = {"input_ids": torch.arange(5, device="cuda")[None], "max_new_tokens": 6}
        trainer = trainer_for(llama, tmp_path, LoraConfig(r=4), precision="fp32", cpu_offload=True)
        whole = AutoModelForCausalLM.from_pretrained(llama).cuda()
        assert trainer.model.generate(**request).tolist() == whole.generate(**request).tolist()

    on_gpus(work)
