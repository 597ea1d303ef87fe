"""A step's loss and gradients in some layout of the ranks, against the unsharded model's."""

import gc

import torch
import torch.distributed as dist
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from tests import reference, vision_reference
from tests.parallel.test_context import assert_within_1e5
from tests.trainer.test_vision import Gradients, arguments, losses


def build(folder, steps, *, lora=None, tokens=None, training=None, **sharding):
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    return FSDP2Trainer(
        str(folder),
        arguments(folder / "out", optim="sgd", **training or {}),
        train_dataset=[row for step in steps for row in step],
        data=DataConfig(batch_size=len(steps[0]), shuffle=False, max_length=512, micro_batch_tokens=tokens),
        sharding=ShardingConfig(**sharding),
        peft_config=lora,
    )


def assert_as_unsharded(folder, steps, *, lora=None, passes=1, **settings):
    """On every rank. Rows are token ids, or chats for a vision model. Some step takes at least so many `passes`."""
    trainer, seen, calls = build(folder, steps, lora=lora, **settings), Gradients(), []
    trainer.add_callback(seen)
    trainer.model.register_forward_pre_hook(lambda *_: calls.append(trainer.state.global_step))
    start = reference.whole_weights(trainer.model) if lora else {}
    trainer.train()
    assert max(map(calls.count, calls)) >= passes
    if dist.get_rank() != dist.get_world_size() - 1:
        return trainer
    vision = "messages" in steps[0][0]
    plain = (AutoModelForImageTextToText if vision else AutoModelForCausalLM).from_pretrained(
        folder, attn_implementation="eager"
    )
    if lora:
        plain = get_peft_model(plain, trainer.model.peft_config["default"])
        plain.load_state_dict({name: each for name, each in start.items() if "lora_" in name}, strict=False)
    wanted = [(_on_chats if vision else _on_tokens)(folder, plain, step) for step in steps]
    assert_within_1e5(zip(losses(trainer), seen.steps, strict=True), wanted, (folder.name, bool(lora), settings))
    norms = [line["grad_norm"] for line in trainer.state.log_history if "loss" in line]
    whole = [torch.cat([grad.double().flatten() for grad in grads.values()]).norm().item() for _, grads in wanted]
    torch.testing.assert_close(norms, whole, rtol=1e-5, atol=0)
    return trainer


def _on_tokens(folder, model, step):
    model.zero_grad()
    loss = reference.mean_loss(model, [(row["input_ids"], row["labels"]) for row in step], backward=True)
    return loss, {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def _on_chats(folder, model, step):
    processor = AutoProcessor.from_pretrained(folder)
    return vision_reference.loss_and_gradients(model, [vision_reference.labelled(processor, row) for row in step])
