"""The packed path against the unsharded model."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ModelConfig, ShardingConfig
from hf_fsdp2_trainer.data.batch.loader import Steps
from tests import reference, tiny
from tests.ranks import run_ranks

ROWS = tiny.chats(13)  # steps of 6, 6 and 1: the last leaves ranks with nothing to do
RATE, EPS = 1e-2, 1e-4  # a larger epsilon keeps Adam from blowing up rounding in gradients near zero
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def arguments(out, **changes):
    settings = {
        "learning_rate": RATE,
        "adam_epsilon": EPS,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
    }
    return TrainingArguments(str(out), num_train_epochs=1, save_strategy="no", **settings | changes)


class AssertShards(TrainerCallback):
    def __init__(self, replicas):
        self.replicas = replicas

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        shards = dist.get_world_size() // self.replicas
        for weight in model.parameters():
            reference.assert_sharded(weight, shards, dist.get_rank() % shards)
            if weight.requires_grad:
                reference.assert_sharded(weight.grad, shards, dist.get_rank() % shards)


def run(folder, out, ranks, *, lora=None, tokens=160, **sharding):
    def work():
        trainer = FSDP2Trainer(
            str(folder),
            arguments(out),
            train_dataset=ROWS,
            data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=tokens),
            sharding=ShardingConfig(**sharding),
            peft_config=lora,
            callbacks=[AssertShards(sharding.get("replicas", 1))],
        )
        trainer.train()
        trainer.save_model()
        return reference.whole_weights(trainer.model)

    weights = run_ranks(ranks, work)[-1]
    return tiny.read_jsonl(out / "metrics.jsonl"), weights


def assert_as_reference(folder, out, ranks, *, lora=None, reference_lora=None, **settings):
    lines, weights = run(folder, out, ranks, lora=lora, **settings)
    losses, norms, model = reference.train(folder, ROWS, 6, RATE, lora=reference_lora or lora, eps=EPS)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(weights, reference.whole_weights(model), atol=5e-5, rtol=1e-4)
    return lines, model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (0, {}),
        (2, {"activation_checkpointing": "none", "tokens": 4096}),
        (3, {"activation_checkpointing": "selective"}),
        (2, {"cpu_offload": True}),
        (2, {"reshard_after_forward": False}),
        (2, {"blocks": ["LlamaMLP", "LlamaAttention"]}),
        (4, {"replicas": 2, "tokens": 100}),
        (2, {"replicas": 2, "cpu_offload": True}),
    ],
    ids=str,
)
def test_each_sharding_setting_gives_the_reference_run(llama, tmp_path, ranks, settings):
    lines, model = assert_as_reference(llama, tmp_path, ranks, **settings)
    examples = [reference.tokenise(AutoTokenizer.from_pretrained(llama), row) for row in ROWS]
    assert [(line["step"], line["examples"]) for line in lines] == [(1, 6), (2, 6), (3, 1)]
    assert lines[0]["tokens"] == sum(len(ids) for ids, _ in examples[:6])
    assert lines[0]["label_tokens"] == sum(label != -100 for _, labels in examples[:6] for label in labels)
    assert all(line["tokens_per_second"] > 0 and line["peak_memory_bytes"] > 0 for line in lines)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "said"),
    [
        ("llama", {"tie_word_embeddings": True}, None),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, None),
        ("mistral", {"sliding_window": 16}, None),
        ("gemma", {}, None),
        ("gemma2", {"sliding_window": 16, "final_logit_softcapping": 2.0}, None),
        ("gemma3_text", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}, None),
        ("granite", {"logits_scaling": 3.0}, None),
        ("mixtral", {"num_local_experts": 4}, None),
        ("phimoe", {"num_local_experts": 2, "sliding_window": 16, "router_jitter_noise": 0.0}, None),  # or it draws
        ("mamba", {"state_size": 4}, None),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "its rotary frequencies depend"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_families(tmp_path, capfd, family, changes, said):
    folder = tiny.save_model(tmp_path / "model", family, **changes)
    assert_as_reference(folder, tmp_path / "out", 2)
    output = capfd.readouterr().err
    assert output.count("not packed") == bool(said)
    assert (said or "packed, with no padding") in output
    assert "whole logits" not in output


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
    ],
    ids=str,
)
def test_lora(llama, tmp_path, options):
    ours, theirs = LoraConfig(r=4, **options), LoraConfig(r=4, **{"target_modules": LINEARS} | options)
    _, model = assert_as_reference(llama, tmp_path, 3, lora=ours, reference_lora=theirs)
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), tmp_path)
    ids = torch.arange(20)[None]
    torch.testing.assert_close(saved(input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, LoraConfig(r=4, target_modules=LINEARS)], ids=["full", "lora"])
def test_mixed_precision_keeps_what_learns_in_fp32(llama, tmp_path, lora):
    lines, weights = run(llama, tmp_path, 2, lora=lora, precision="mixed")
    losses, norms, _ = reference.train(llama, ROWS, 6, RATE, lora=lora, eps=EPS)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-2)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=5e-2)
    assert lines[0]["loss"] != pytest.approx(losses[0], rel=1e-6)
    for name, weight in weights.items():
        assert weight.dtype == (torch.float32 if lora is None or "lora_" in name else torch.bfloat16)


def test_evaluation_is_the_mean_over_labels_and_answers_are_greedy(llama, tmp_path):
    held_out = tiny.chats(5, seed=1)

    def work():
        data = DataConfig(batch_size=6, eval_generations=3, micro_batch_tokens=128)
        trainer = FSDP2Trainer(str(llama), arguments(tmp_path), train_dataset=ROWS, eval_dataset=held_out, data=data)
        return trainer.evaluate()["eval_loss"], trainer.evaluate(held_out[:1])["eval_loss"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    examples = [reference.tokenise(tokenizer, row) for row in held_out]
    expected = reference.mean_loss(model, examples), reference.mean_loss(model, examples[:1])
    assert run_ranks(2, work) == [pytest.approx(expected, rel=1e-5)] * 2
    answers = tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]["eval_generations"]
    room = 2 * max(len(row["messages"][1]["content"]) for row in held_out[:3]) + 8
    for row, given in zip(held_out[:3], answers, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=room)[0, prompt["input_ids"].shape[1] :]
        assert given["answer"] == tokenizer.decode(tokens, skip_special_tokens=True)


def test_parts_have_their_own_rates_or_are_frozen(llama, tmp_path):
    def work():
        moved = []
        for config in (
            ModelConfig(llama, freeze=["embeddings"]),
            ModelConfig(llama, learning_rates={"embeddings": 1e-4}),
        ):
            args = arguments(tmp_path / str(len(moved)), max_steps=1, adam_epsilon=1e-12)
            trainer = FSDP2Trainer(config, args, train_dataset=ROWS, data=DataConfig())
            before = reference.whole_weights(trainer.model)
            trainer.train()
            after = reference.whole_weights(trainer.model)
            moved += [
                (after[name] - before[name]).abs().max().item() for name in ("lm_head.weight", "model.norm.weight")
            ]
        return moved

    # Adam's first update is as large as the learning rate.
    assert run_ranks(2, work)[0] == pytest.approx([0, RATE, 1e-4, RATE], rel=1e-2)


def test_a_step_that_is_not_finite_is_skipped_and_five_end_the_run(llama, tmp_path, capfd):
    class Poison(TrainerCallback):
        def __init__(self, steps):
            self.steps, self.weights = steps, {}

        def on_train_begin(self, args, state, control, model, **_):
            def spoil(module, inputs, output):
                return output * torch.nan if state.global_step + 1 in self.steps and dist.get_rank() else output

            model.model.norm.register_forward_hook(spoil)

        def on_step_end(self, args, state, control, model, **_):
            self.weights[state.global_step] = reference.whole_weights(model)

    def work():
        poison = Poison({2, 4, 5, 6, 7, 8})
        data = DataConfig(batch_size=2, shuffle=False)
        args = arguments(tmp_path, max_steps=12, weight_decay=0.1)
        with pytest.raises(Exception, match="steps 4 to 8 all had"):
            FSDP2Trainer(str(llama), args, train_dataset=ROWS, data=data, callbacks=[poison]).train()
        torch.testing.assert_close(poison.weights[2], poison.weights[1], atol=0, rtol=0)

    run_ranks(2, work)
    lines = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "metrics.jsonl").open()]
    assert [line["loss"] is None for line in lines] == [False, True, False, True, True, True, True]
    assert capfd.readouterr().err.count("step 2 is skipped") == 1


def test_an_idle_batch_draws_a_warning_and_a_profile_is_written(llama, tmp_path, capfd):
    def work():
        args = arguments(tmp_path, max_steps=2)
        FSDP2Trainer(str(llama), args, train_dataset=ROWS, data=DataConfig(batch_size=1), profile=True).train()

    run_ranks(2, work)
    assert "keeps 2 ranks only 50% busy" in capfd.readouterr().err
    assert (tmp_path / "profile.json.gz").stat().st_size > 1000


def test_the_log_has_the_slowest_ranks_wait_for_data(llama, tmp_path, monkeypatch):
    make = Steps.__getitem__
    monkeypatch.setattr(Steps, "__getitem__", lambda steps, key: time.sleep(0.2 * steps.data_rank) or make(steps, key))
    for line in run(llama, tmp_path, 2)[0]:
        seconds = line["tokens"] / line["tokens_per_second"]
        assert 0.2 / seconds <= line["data_wait_share"] < 1
