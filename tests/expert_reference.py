"""A mixture of experts in plain PyTorch: transformers' loop over the experts, and its loss on each example alone."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from tests import reference, tiny

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 16, "sliding_window": 16},
    "granitemoe": {"num_local_experts": 5, "intermediate_size": 16},
    "qwen3_5_moe_text": {
        **{"num_experts": 5, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
        **{
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    },
}
LORA = {"r": 4, "target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_model(folder, family, **changes):
    return tiny.save_model(folder, family, **BALANCED | FAMILIES.get(family, {}) | changes)


def plain(folder, lora=None):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    set_seed(42)
    return get_peft_model(model, LoraConfig(**copy.deepcopy(lora))) if lora else model


def routing(model, sequences):
    """Adds the balancing loss's gradients to the model's, and returns what a step on these token ids should log."""
    config, total, counts = model.config, 0.0, 0
    for ids in sequences:
        output = model(input_ids=torch.tensor([ids]), use_cache=False, output_router_logits=True)
        if output.aux_loss.requires_grad and config.output_router_logits:
            (config.router_aux_loss_coef * output.aux_loss / len(sequences)).backward()
        total += output.aux_loss.item() / len(sequences)
        logits = torch.stack(output.router_logits)
        counts += torch.nn.functional.one_hot(logits.topk(config.num_experts_per_tok).indices, logits.shape[-1]).sum(
            (1, 2)
        )
    return ({"balancing_loss": total} if config.output_router_logits else {}) | {
        "experts/max_load": (counts.amax(1) / counts.float().mean(1)).max().item(),
        "experts/unused_share": (counts == 0).float().mean().item(),
    }


def step(model, rows):
    """The same for supervised rows, with their loss."""
    examples = [reference.tokenise(tiny.byte_tokenizer(), row) for row in rows]
    model.zero_grad()
    loss = reference.mean_loss(model, examples, backward=True)
    return {"loss": loss} | routing(model, [ids for ids, _ in examples])
