"""Preference objectives in plain PyTorch, one answer at a time on the unsharded model. None of our code is used."""

import random

import torch
from torch.nn.functional import logsigmoid

from tests import reference, tiny, vision_reference


def pairs(count, seed=0):
    """Two whole chats each, of uneven lengths. Every third has an earlier exchange, and some answers start alike."""
    draw, rows = random.Random(seed), []
    chats = iter(row["messages"] for row in tiny.chats(2 * count, seed))
    for number in range(count):
        (question, answer), earlier = next(chats), next(chats)
        prompt = [*earlier, question] if number % 3 == 2 else [question]
        other = f"{answer['content'][: draw.randint(0, 5)]}no {earlier[0]['content']}"
        rows.append({"chosen": [*prompt, answer], "rejected": [*prompt, answer | {"content": other}]})
    return rows


def model_inputs(processor, messages):
    """With labels on the last answer and its end token."""
    if hasattr(processor, "image_processor"):
        return vision_reference.labelled(processor, {"messages": messages})
    ids, labels = reference.tokenise(processor, {"messages": messages})
    return {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}


def token_log_probs(model, inputs):
    labels = inputs["labels"][0, 1:]
    logits = model(**{key: value for key, value in inputs.items() if key != "labels"}, use_cache=False).logits[0, :-1]
    return logits[labels != -100].double().log_softmax(-1).gather(1, labels[labels != -100, None])[:, 0]


def step(model, frozen, processor, rows, name, beta, loss="sigmoid", sft_weight=0, margin=None):
    """The loss, whose gradients it leaves in `model`, and the metrics. `frozen` is DPO's reference."""
    losses, rewards, chosen_tokens = [], [], []
    for row in rows:
        inputs = [model_inputs(processor, row[side]) for side in ("chosen", "rejected")]
        good, bad = (token_log_probs(model, each) for each in inputs)
        chosen_tokens.append(good)
        if name == "dpo":
            with torch.no_grad():
                old_good, old_bad = (token_log_probs(frozen, each) for each in inputs)
            good, bad = good - old_good, bad - old_bad
            rewards.append((beta * good.sum(), beta * bad.sum()))
            lead = beta * (good.sum() - bad.sum())
            ipo = (good.mean() - bad.mean() - 1 / (2 * beta)) ** 2
            losses.append({"sigmoid": -logsigmoid(lead), "hinge": torch.relu(1 - lead), "ipo": ipo}[loss])
            continue
        rewards.append((beta * good.mean(), beta * bad.mean()))
        if name == "simpo":
            losses.append(-logsigmoid(beta * good.mean() - beta * bad.mean() - margin))
        else:
            good_odds, bad_odds = (each.mean().exp() / (1 - each.mean().exp()) for each in (good, bad))
            losses.append(-beta * logsigmoid((good_odds / bad_odds).log()))
    total = torch.stack(losses).mean() - (1 if name == "orpo" else sft_weight) * torch.cat(chosen_tokens).mean()
    model.zero_grad()
    if total.requires_grad:
        total.backward()
    margins = torch.tensor([(good - bad).item() for good, bad in rewards])
    return {
        "loss": total.item(),
        "rewards/accuracies": (margins > 0).float().mean().item(),
        "rewards/margins": margins.mean().item(),
    }
