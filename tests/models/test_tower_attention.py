"""One attention call for all of a micro-batch's images, and no cuDNN plans."""

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.models import tower_attention
from hf_fsdp2_trainer.runtime import devices
from tests.ranks import run_ranks
from tests.reference import whole_weights
from tests.tiny_vision import mixed_rows, save_vision_model
from tests.trainer.test_vision import check_steps, slow
from tests.vision_reference import labelled, loss_and_gradients, stock_inputs


def pretend_flash(monkeypatch):
    """The GPU's path, with the kernel's documented meaning in its place. Returns the bounds of each call."""
    calls = []

    def kernel(q, k, v, bounds, key_bounds, longest, longest_key, *, scale, window_size):
        assert bounds.dtype == torch.int32 and bounds.equal(key_bounds) and bounds[-1] == len(q)
        assert longest == longest_key == bounds.diff().max()
        assert window_size[0] >= longest and window_size[1] == -1
        calls.append(bounds.tolist())
        image = torch.repeat_interleave(bounds.diff())
        heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
        return scaled_dot_product_attention(*heads_first, image[:, None] == image, scale=scale).transpose(0, 1)

    monkeypatch.setattr(devices, "has_flash_attention", lambda device: True)
    monkeypatch.setattr(tower_attention, "_flash_takes", lambda *tensors: True)
    monkeypatch.setattr(tower_attention, "varlen_attn", kernel)
    return calls


@pytest.mark.parametrize("family", [slow("qwen2_vl"), "qwen2_5_vl", slow("qwen3_vl")])
def test_one_call_a_block_gives_the_stock_gradients(family, tmp_path, monkeypatch):
    folder, rows = save_vision_model(tmp_path / "model", family), mixed_rows(tmp_path)
    steps, calls = [[rows["images"], rows["both"], rows["text"]]], pretend_flash(monkeypatch)

    def work():
        assert "vision" in check_steps(folder, tmp_path / "out", steps, sharding={"activation_checkpointing": "full"})
        return calls

    [calls] = run_ranks(1, work)
    assert len(calls) == 4  # two blocks, each run again in the backward pass
    assert all(len(bounds) > 5 for bounds in calls)


def test_what_flash_attention_cannot_take_goes_image_by_image(tmp_path):
    folder = save_vision_model(tmp_path / "model", "qwen2_5_vl")
    inputs = stock_inputs(AutoProcessor.from_pretrained(folder), mixed_rows(tmp_path, video=False)["images"])
    model = AutoModelForImageTextToText.from_pretrained(folder)
    stock = model(**inputs).logits
    tower_attention.attend_over_all_images(model)
    assert "flash" in model.model.visual.blocks[0].attn.config._attn_implementation
    assert model.config.vision_config._attn_implementation == "sdpa"
    torch.testing.assert_close(model(**inputs).logits, stock)


def test_a_run_resumes_with_the_other_attention(tmp_path, monkeypatch):
    folder, rows = save_vision_model(tmp_path / "model"), list(mixed_rows(tmp_path, video=False).values())

    def train(out, resume=None):
        args = TrainingArguments(str(tmp_path / out), max_steps=2, save_steps=1, learning_rate=1e-2, adam_epsilon=1e-4)
        trainer = FSDP2Trainer(str(folder), args, train_dataset=rows, data=DataConfig(batch_size=3))
        trainer.train(resume_from_checkpoint=resume)
        return whole_weights(trainer.model)

    def work():
        stock, calls = train("stock"), pretend_flash(monkeypatch)
        torch.testing.assert_close(train("resumed", str(tmp_path / "stock" / "checkpoint-1")), stock)
        assert len(calls) == 4

    run_ranks(1, work)


def test_the_window_keeps_both_passes_from_cudnn(monkeypatch):
    if not hasattr(varlen, "_can_use_cudnn"):
        pytest.skip("this torch never takes cuDNN for varlen_attn")
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda index: True)
    on_h100 = type("OnH100", (torch.Tensor,), {"is_cuda": True})
    query = torch.zeros(1024, 16, 80, dtype=torch.bfloat16).as_subclass(on_h100)
    assert varlen._can_use_cudnn(query, query, query, 1024, [-1, -1])
    assert not varlen._can_use_cudnn(query, query, query, 1024, list(tower_attention._NO_LIMIT))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_on_a_gpu_training_and_generation_make_no_cudnn_plan(family, tmp_path):
    folder, row = save_vision_model(tmp_path / "model", family), mixed_rows(tmp_path)["both"]

    def work():
        inputs = labelled(AutoProcessor.from_pretrained(folder), row)
        loss, gradients = loss_and_gradients(AutoModelForImageTextToText.from_pretrained(folder), [inputs])
        model = shard_model(folder, ShardingConfig(precision="mixed", activation_checkpointing="none")).train()
        inputs = {name: value.cuda() for name, value in inputs.items()}
        with torch.profiler.profile() as profile:
            ours = model(**inputs, use_cache=False).loss
            ours.backward()
        assert ours.item() == pytest.approx(loss, rel=3e-2)
        for name in [name for name in gradients if name.endswith("qkv.weight")]:
            error = model.get_parameter(name).grad.full_tensor().cpu() - gradients[name]
            assert error.norm() < 0.1 * gradients[name].norm(), name
        del inputs["labels"]
        with torch.profiler.profile() as generating:
            model.eval().generate(**inputs, max_new_tokens=3)
        return [{each.key: each.count for each in one.key_averages()} for one in (profile, generating)]

    [(training, generating)] = run_ranks(1, work, gpu=True)
    assert training["torch_attn::_varlen_attn"] == training["torch_attn::_varlen_attn_backward"] == 2
    assert not [name for name in training | generating if "cudnn_attention" in name]
