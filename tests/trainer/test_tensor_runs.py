"""Whole runs with `sharding.tensor_parallel`: evaluated and exported, on pairs, in float8, and on GPUs."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig, cli
from hf_fsdp2_trainer.parallel import oom
from tests import reference, tiny
from tests.parallel import test_fp8
from tests.parallel.test_tensor import lora
from tests.ranks import run_ranks
from tests.trainer import test_preference
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments

HELD_OUT = tiny.chats(3, seed=1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), head_dim=16)


def trainer_for(folder, out, adapter=None, generations=0, **sharding):
    return FSDP2Trainer(
        str(folder),
        arguments(out),
        train_dataset=ROWS,
        eval_dataset=HELD_OUT,
        data=DataConfig(batch_size=6, shuffle=False, max_length=130, eval_generations=generations),
        sharding=ShardingConfig(tensor_parallel=2, **sharding),
        peft_config=adapter,
    )


def greedy_answers(model, tokenizer):
    room = 2 * max(len(row["messages"][1]["content"]) for row in HELD_OUT) + 8
    for row in HELD_OUT:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=room)[0, prompt["input_ids"].shape[1] :]
        yield tokenizer.decode(written, skip_special_tokens=True)


def assert_whole_run(make_trainer, ranks, base, folder, adapter):
    """Its curve, result, evaluation and answers are those of the unsharded model."""

    def work():
        trainer = make_trainer()
        trainer.train()
        trainer.save_model()
        trainer.evaluate()

    run_ranks(ranks, work)
    *lines, evaluation = tiny.read_jsonl(folder / "metrics.jsonl")
    losses, norms, model = reference.train(base, ROWS, 6, RATE, lora=adapter, eps=EPS)
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    result = AutoModelForCausalLM.from_pretrained(base if adapter else folder)
    result = PeftModel.from_pretrained(result, folder) if adapter else result
    torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=5e-5, rtol=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(base)
    wanted = reference.mean_loss(model, [reference.tokenise(tokenizer, row) for row in HELD_OUT])
    assert evaluation["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert [each["answer"] for each in evaluation["eval_generations"]] == list(greedy_answers(model, tokenizer))


@pytest.mark.parametrize(
    ("ranks", "adapter"),
    [(2, None), pytest.param(4, lora(target_modules=LINEARS), marks=pytest.mark.slow)],
    ids=["full", "lora"],
)
def test_a_run_trains_evaluates_answers_and_exports(llama, tmp_path, ranks, adapter):
    assert_whole_run(lambda: trainer_for(llama, tmp_path, adapter, generations=3), ranks, llama, tmp_path, adapter)


@pytest.mark.slow
def test_the_evaluate_command(llama, tmp_path):
    rows = str(tiny.write_jsonl(tmp_path / "rows.jsonl", HELD_OUT))
    recipe = {"model": {"name": str(llama)}, "data": {"train": rows, "eval": rows}, "sharding": {"tensor_parallel": 2}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"training": {"output_dir": str(tmp_path / "out")}}))
    assert run_ranks(4, lambda: cli.run(["evaluate", str(tmp_path / "recipe.yaml")])) == [0] * 4
    wanted = greedy_answers(AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama))
    assert [line["prediction"] for line in tiny.read_jsonl(tmp_path / "out" / "predictions.jsonl")] == list(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dpo", "lora", "reference", "context"])
def test_pairs(llama, tmp_path, case):
    sharding = {"tensor_parallel": 2, "context_parallel": 2 if case == "context" else 1}
    objective, options = dict(test_preference.DPO), {}
    if case == "lora":
        options["peft_config"] = LoraConfig(r=4, target_modules=LINEARS)
    if case == "reference":
        objective["reference"] = str(other := tiny.save_model(tmp_path / "other", "qwen3"))
        options["frozen"] = test_preference.plain(other)

    def work():
        test_preference.check(llama, tmp_path / "out", objective, sharding=sharding, **options)

    run_ranks(2 * sharding["context_parallel"], work)


@pytest.mark.parametrize("adapter", [None, test_preference.slow(test_fp8.LORA)], ids=["full", "lora"])
def test_float8(llama, tmp_path, adapter):
    """A rank scales its own part. Scales are powers of two, so only the smallest values are rounded otherwise."""
    [ours] = run_ranks(2, lambda: test_fp8.train(llama, tmp_path, ROWS[:1], adapter, tensor_parallel=2))[0][1]
    rounded, exact = (test_fp8.plain_gradients(llama, ROWS[0], adapter, fp8=each) for each in (True, False))
    assert test_fp8.distance(ours, rounded) < 0.5 * test_fp8.distance(exact, rounded)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"precision": "fp32"}, {}, {"cpu_offload": True, "mlp_chunk_tokens": 16}, {"compile": True}],
    ids=str,
)
def test_on_gpus(tmp_path, settings):
    if (gpus := torch.cuda.device_count()) < 2:
        pytest.skip("needs 2 GPUs")
    folder = tiny.save_model(tmp_path / "model", "qwen3", head_dim=64)
    run_ranks(4 if gpus >= 4 else 2, lambda: trainer_for(folder, tmp_path, **settings).train() and None, gpu=True)
    losses, norms = run_ranks(0, lambda: reference.train(folder, ROWS, 6, RATE, eps=EPS)[:2])[0]
    lines, rel = tiny.read_jsonl(tmp_path / "metrics.jsonl"), 1e-4 if "precision" in settings else 3e-2
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=rel)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=2 * rel)


@pytest.mark.parametrize("size", [1, 2])
def test_out_of_memory_advice_offers_nf4_only_where_it_is_taken(size):
    model = torch.nn.Module()
    model.peft_config = {"default": lora()}
    advice = oom.explain(torch.OutOfMemoryError(), ShardingConfig(tensor_parallel=size), None, model=model)
    assert ("quantize=nf4" in advice) == (size == 1)
