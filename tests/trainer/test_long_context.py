"""Whole runs with `sharding.context_parallel`: beside each other option, evaluated, exported and resumed."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from tests import reference, tiny, tiny_vision
from tests.ranks import run_ranks
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments, assert_as_reference, run

LORA = LoraConfig(r=4, target_modules=LINEARS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


def curve(out):
    return [line["loss"] for line in tiny.read_jsonl(out / "metrics.jsonl") if "loss" in line]


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, {"context_parallel": 2, "replicas": 2}),
        pytest.param(4, {"context_parallel": 4, "replicas": 2}, marks=pytest.mark.slow),  # a group across replicas
        (2, {"context_parallel": 2, "cpu_offload": True, "activation_offload": True, "mlp_chunk_tokens": 16}),
        (2, {"context_parallel": 2, "lora": LORA, "mlp_chunk_tokens": 16}),
    ],
    ids=["hsdp", "wide hsdp", "offload", "lora"],
)
def test_beside_other_options(llama, tmp_path, ranks, settings):
    lines, _ = assert_as_reference(llama, tmp_path, ranks, tokens=80, **settings)
    assert [line["examples"] for line in lines] == [6, 6, 1]


def test_nf4_has_the_curve_that_it_has_on_one_rank(llama, tmp_path):
    run(llama, tmp_path / "one", 0, lora=LORA, quantize="nf4")
    run(llama, tmp_path / "two", 2, lora=LORA, quantize="nf4", context_parallel=2, mlp_chunk_tokens=32)
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "backend", "settings"),
    [
        (2, "aot_eager", {}),
        pytest.param(3, "aot_eager", {"activation_checkpointing": "selective"}, marks=pytest.mark.slow),
        pytest.param(2, "aot_eager", {"mlp_chunk_tokens": 50}, marks=pytest.mark.slow),
        pytest.param(2, "inductor", {"mlp_chunk_tokens": 50}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_compiled(llama, tmp_path, ranks, backend, settings):
    def work():
        FSDP2Trainer(
            str(llama),
            arguments(tmp_path, torch_compile_backend=backend),
            train_dataset=ROWS,
            data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=80),
            sharding=ShardingConfig(compile=True, context_parallel=ranks, **settings),
        ).train()
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    graphs = 2 if "mlp_chunk_tokens" in settings else 1  # for rows of one chunk, and of two
    assert run_ranks(ranks, work) == [(graphs, {})] * ranks
    losses, norms, _ = reference.train(llama, ROWS, 6, RATE, eps=EPS)
    assert curve(tmp_path) == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in tiny.read_jsonl(tmp_path / "metrics.jsonl")] == pytest.approx(norms, rel=1e-4)


def test_a_run_in_groups_of_four_evaluates_exports_and_resumes_in_other_groups(llama, tmp_path):
    held_out, rates = (
        tiny.chats(5, seed=1),
        {"learning_rate": RATE, "adam_epsilon": EPS, "lr_scheduler_type": "constant"},
    )

    def finish(size, checkpoint=None, **sharding):
        trainer = FSDP2Trainer(
            str(llama),
            TrainingArguments(str(tmp_path / str(size)), num_train_epochs=1, logging_steps=1, save_steps=1, **rates),
            train_dataset=ROWS,
            eval_dataset=held_out,
            data=DataConfig(batch_size=6, shuffle=False, max_length=130, eval_generations=2 * (size == 4)),
            sharding=ShardingConfig(context_parallel=size, **sharding),
        )
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer.evaluate()["eval_loss"]

    saved = str(tmp_path / "4" / "checkpoint-1")
    evaluated = run_ranks(4, lambda: finish(4))
    evaluated += run_ranks(2, lambda: [finish(1, saved), finish(2, saved, mlp_chunk_tokens=16)])[0]

    losses, _, model = reference.train(llama, ROWS, 6, RATE, eps=EPS)
    tokenizer = AutoTokenizer.from_pretrained(llama)
    wanted = reference.mean_loss(model, [reference.tokenise(tokenizer, row) for row in held_out])
    assert evaluated == pytest.approx([wanted] * 6, rel=1e-5)
    for size in "412":
        assert curve(tmp_path / size)[-2:] == pytest.approx(losses[1:], rel=1e-5)
        result = AutoModelForCausalLM.from_pretrained(tmp_path / size)
        torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=5e-5, rtol=1e-4)
    answers = tiny.read_jsonl(tmp_path / "4" / "metrics.jsonl")[-1]["eval_generations"]
    room = 2 * max(len(row["messages"][1]["content"]) for row in held_out[:2]) + 8
    for row, given in zip(held_out[:2], answers, strict=True):
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=room)[0, prompt["input_ids"].shape[1] :]
        assert given["answer"] == tokenizer.decode(written, skip_special_tokens=True)


def test_an_image_that_only_one_rank_of_a_group_can_read_ends_the_run(tmp_path):
    folder = tiny_vision.save_vision_model(tmp_path / "model")
    tiny_vision.picture().save(tmp_path / "a.png")
    rows = [tiny_vision.row(("image", str(tmp_path / "a.png")), "What?"), *[tiny_vision.row("Who?")] * 30]

    def work():
        from hf_fsdp2_trainer.data.media import images
        from hf_fsdp2_trainer.data.types import BadRow

        def unreadable(*_):
            raise BadRow("a.png can't be read.")

        data, sharding = DataConfig(on_bad_row="skip"), ShardingConfig(context_parallel=2)
        trainer = FSDP2Trainer(str(folder), arguments(tmp_path), train_dataset=rows, data=data, sharding=sharding)
        if torch.distributed.get_rank():
            images.load = unreadable
        with pytest.raises(ValueError, match=r"a\.png can't be read.\nOther ranks of its context group could read it"):
            trainer.train()

    run_ranks(2, work)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"precision": "fp32"}, {}, {"activation_offload": True, "mlp_chunk_tokens": 16}, {"compile": True}],
    ids=str,
)
def test_on_gpus(tmp_path, settings):
    """Three heads on two ranks, which leaves one a head of zeros. In bf16 that is flash attention."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    heads = {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 40}
    folder = tiny.save_model(tmp_path / "model", "mistral", **heads)

    def work():
        data = DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=80)
        sharding = ShardingConfig(context_parallel=2, **settings)
        FSDP2Trainer(str(folder), arguments(tmp_path), train_dataset=ROWS, data=data, sharding=sharding).train()

    run_ranks(2, work, gpu=True)
    losses, norms = run_ranks(0, lambda: reference.train(folder, ROWS, 6, RATE, eps=EPS)[:2])[0]
    lines, rel = tiny.read_jsonl(tmp_path / "metrics.jsonl"), 1e-4 if "precision" in settings else 3e-2
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=rel)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=2 * rel)
