"""Packed attention and the chunked loss, with no sharding."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer.models.token_rows import compute_rows_alone
from hf_fsdp2_trainer.step import head as loss_module
from hf_fsdp2_trainer.step.attention import packed_attention
from hf_fsdp2_trainer.step.head import ChunkedHead, labelled
from tests import tiny
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def packed_losses(model, examples, flash=False):
    ids = torch.cat(examples)[None].to(model.device)
    positions = torch.cat([torch.arange(len(example)) for example in examples])[None].to(model.device)
    lengths = [len(example) for example in examples]
    with packed_attention(model, lengths, model.device, flash=flash):
        logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits[0].float()
    pairs = zip(logits.split(lengths), ids[0].split(lengths), strict=True)
    return torch.stack([cross_entropy(own[:-1], labels[1:]) for own, labels in pairs])


def random_examples(*lengths):
    return [torch.randint(256, (length,), generator=torch.Generator().manual_seed(length)) for length in lengths]


@pytest.mark.parametrize("window", [None, 5])
def test_changing_one_example_changes_no_other(tmp_path, window):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "mistral", sliding_window=window))
    examples = random_examples(9, 14, 6)
    before = packed_losses(model, examples)
    after = packed_losses(model, [examples[0], examples[1].flip(0), examples[2]])
    assert (before == after).tolist() == [True, False, True]
    alone = [model(input_ids=example[None], labels=example[None]).loss for example in examples]
    torch.testing.assert_close(before, torch.stack(alone))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_agrees_with_one_example_at_a_time(tmp_path, window):
    folder = tiny.save_model(tmp_path, "mistral", sliding_window=window, head_dim=64)

    def work():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
        results = []
        for flash in (True, False):
            losses = packed_losses(model, random_examples(9, 140, 2, 33), flash)
            results.append((losses, torch.autograd.grad(losses.sum(), model.model.layers[0].self_attn.k_proj.weight)))
        torch.testing.assert_close(*results, atol=3e-2, rtol=3e-2)

    run_ranks(0, work, gpu=True)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("cohere", {"logit_scale": 3.0}),
        ("phi", {}),
    ],
)
def test_the_chunked_loss_is_the_models_own(tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr(loss_module, "CHUNK_TOKENS", 7)
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, family, **changes))
    ids = torch.stack([*random_examples(20), random_examples(21)[0][1:]])
    labels = ids.masked_fill(ids % 3 == 0, -100)
    ours = ChunkedHead(model)
    assert ours.probe(CPU)
    positions, targets = labelled(labels)
    losses = [
        ours.cross_entropy({"input_ids": ids}, positions, targets) / len(targets),
        model(input_ids=ids, labels=labels).loss,
    ]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, list(model.parameters()))) for loss in losses])
    log_probs = [
        ours.log_probs({"input_ids": ids}, positions, targets),
        -cross_entropy(model(input_ids=ids).logits.flatten(0, 1)[positions], targets, reduction="none"),
    ]
    weights = torch.linspace(-1, 1, len(targets)) / len(targets)
    torch.testing.assert_close(
        *[(each, torch.autograd.grad(each, [*model.parameters()], weights)) for each in log_probs]
    )


@pytest.mark.parametrize(("family", "tied"), [("phi", False), ("llama", True)])
def test_trained_rows_of_the_head_give_pefts_numbers_for_the_work_of_a_plain_head(tmp_path, monkeypatch, family, tied):
    monkeypatch.setattr(loss_module, "CHUNK_TOKENS", 7)
    folder = tiny.save_model(tmp_path, family, tie_word_embeddings=tied)
    ids = random_examples(20)[0][None]
    positions, targets = labelled(ids)
    rows, scales = [int(targets[9]), 257, int(targets[2])], torch.linspace(-1, 1, len(targets))

    def adapted(listed):
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=listed)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
        for name, weight in model.named_parameters():
            if weight.requires_grad or name.endswith("bias"):
                torch.nn.init.normal_(weight, std=0.1)
        return model

    def with_gradients(model, loss):
        return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])

    def work():
        theirs, ours = (adapted(rows if tied else {"lm_head": rows}) for _ in range(2))
        compute_rows_alone(ours, CPU)
        head, flops = ChunkedHead(ours), []

        def expected(weights):
            losses = cross_entropy(theirs(input_ids=ids).logits[0, positions], targets, reduction="none")
            return with_gradients(theirs, (losses * weights).sum())

        summed = head.cross_entropy({"input_ids": ids}, positions, targets)
        torch.testing.assert_close(with_gradients(ours, summed), expected(1))
        each = head.log_probs({"input_ids": ids}, positions, targets)
        torch.testing.assert_close(with_gradients(ours, -(each * scales).sum()), expected(scales))
        for one in (head, ChunkedHead(adapted(None))):
            hidden = torch.ones(len(targets), ours.config.hidden_size, requires_grad=True)
            with FlopCounterMode(display=False) as counter:
                one._of_hidden(hidden, targets, True).backward()
            flops.append(counter.get_total_flops())
        assert flops[1] <= flops[0] < 1.05 * flops[1]

    run_ranks(0, work)


def test_an_ending_that_we_do_not_know_gets_whole_logits(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path))
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=0.1))
    ours, ids = ChunkedHead(model), random_examples(20)[0][None]
    assert not ours.probe(CPU)
    torch.testing.assert_close(
        ours.cross_entropy({"input_ids": ids}, *labelled(ids)) / 19, model(input_ids=ids, labels=ids).loss
    )
    torch.testing.assert_close(
        -ours.log_probs({"input_ids": ids}, *labelled(ids)).mean(), model(input_ids=ids, labels=ids).loss
    )
