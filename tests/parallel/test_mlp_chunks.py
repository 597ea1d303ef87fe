"""`sharding.mlp_chunk_tokens`, with no sharding. tests/parallel/test_context.py has it on ranks."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hf_fsdp2_trainer.parallel.activation_checkpointing import apply_activation_checkpointing
from hf_fsdp2_trainer.parallel.blocks import find_stacks
from hf_fsdp2_trainer.parallel.mlp_chunks import apply_mlp_chunks
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny

IDS = torch.randint(256, (2, 15), generator=torch.Generator().manual_seed(0))


def chunked(model, tokens, checkpointing="none"):
    model = copy.deepcopy(model).train()
    [blocks] = find_stacks(model, None)
    apply_mlp_chunks(model, blocks, tokens)
    if checkpointing != "none":
        apply_activation_checkpointing(blocks, checkpointing)
    return model


def loss_and_gradients(model):
    torch.manual_seed(0)
    loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gemma3_text", {}),  # a norm follows its MLP
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4}),  # its MLP also returns the router's scores
    ],
)
def test_no_number_changes(tmp_path, family, changes):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, family, **changes))
    for checkpointing in ("none", "selective", "full"):
        torch.testing.assert_close(loss_and_gradients(chunked(model, 8, checkpointing)), loss_and_gradients(model))
    with torch.no_grad():
        torch.testing.assert_close(chunked(model, 8)(input_ids=IDS).logits, model(input_ids=IDS).logits)


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_each_chunk_runs_twice_and_no_more(tmp_path, checkpointing):
    model = chunked(AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path)), 8, checkpointing)
    seen = []
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    loss_and_gradients(model)
    assert seen == [8, 8, 8, 6, 6, 8, 8, 8]


def test_dropout_is_the_same_in_both_passes(tmp_path):
    lora = LoraConfig(target_modules=["up_proj", "down_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path)), lora).train()
    torch.testing.assert_close(loss_and_gradients(chunked(model, 30, "full")), loss_and_gradients(model))


@pytest.mark.parametrize(
    ("family", "changes", "says"),
    [
        ("opt", {}, "no module called mlp"),
        ("bloom", {}, "more than the hidden states"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits"),
    ],
)
def test_a_model_without_such_an_mlp_is_refused(family, changes, says):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=1, **changes))
    with pytest.raises(UserError, match=says):
        chunked(model, 8)
