"""The independent reference: the unsharded model in plain PyTorch, one example at a time."""

import torch
from peft import get_peft_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed


def tokenise(tokenizer, row):
    """For ChatML rows with one answer: it and its end token are learned, and not the line feed after."""
    prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(row["messages"])["input_ids"]
    return ids, [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]


def mean_loss(model, examples, backward=False):
    count = sum(label != -100 for _, labels in examples for label in labels[1:])
    total = 0.0
    for ids, labels in examples:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum") / count
        if backward:
            loss.backward()
        total += loss.item()
    return total


def train(folder, rows, batch_size, learning_rate, lora=None, steps=None, eps=1e-8):
    """One epoch of AdamW at a constant rate, clipped at 1. Returns the losses, the norms and the model."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if lora is not None:
        set_seed(42)
        model = get_peft_model(model, lora)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=learning_rate, weight_decay=0, eps=eps)
    losses, norms = [], []
    for start in range(0, len(rows), batch_size)[:steps]:
        batch = [tokenise(tokenizer, row) for row in rows[start : start + batch_size]]
        losses.append(mean_loss(model, batch, backward=True))
        # In fp64: torch's own fp32 norm loses digits on a large tensor.
        norm = sum(weight.grad.double().square().sum() for weight in weights if weight.grad is not None).sqrt()
        torch.nn.utils.clip_grads_with_norm_(weights, 1.0, norm.float())
        norms.append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, model


def whole_weights(model):
    """Collective, for a sharded model."""
    return {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().clone()
        for name, weight in model.named_parameters()
    }


def assert_sharded(tensor, shards, place):
    """`tensor` is the `place`-th of `shards` slices of its rows, and no more."""
    assert isinstance(tensor, DTensor)
    each = -(-len(tensor) // shards)
    assert len(tensor.to_local()) == max(0, min(each, len(tensor) - place * each))
