"""Whole runs with `sharding.expert_parallel`: loaded, evaluated and exported, beside other options, and on GPUs."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.parallel import oom
from hf_fsdp2_trainer.weights import pretrained
from hf_fsdp2_trainer.weights.stored import Stored
from tests import expert_reference, reference, tiny
from tests.parallel import test_fp8
from tests.parallel.test_expert import lora
from tests.ranks import run_ranks
from tests.trainer import test_drop_in, test_preference
from tests.trainer.test_packed import EPS, RATE, ROWS, arguments
from tests.trainer.test_tensor_runs import HELD_OUT, assert_whole_run
from tests.weights import test_quantised

EXPERTS = {"num_experts": 4, "output_router_logits": False, "head_dim": 16}
DIVIDED = {"expert_parallel": 2}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return expert_reference.save_model(tmp_path_factory.mktemp("qwen"), "qwen3_moe", **EXPERTS)


def trainer_for(folder, out, adapter=None, generations=0, **sharding):
    return FSDP2Trainer(
        str(folder),
        arguments(out),
        train_dataset=ROWS,
        eval_dataset=HELD_OUT,
        data=DataConfig(batch_size=6, shuffle=False, max_length=130, eval_generations=generations),
        sharding=ShardingConfig(**DIVIDED | sharding),
        peft_config=adapter,
    )


@pytest.mark.parametrize(
    ("ranks", "adapter", "sharding"),
    [(2, None, {}), test_fp8.slow(4, lora(), {"tensor_parallel": 2, "expert_parallel": 4})],
    ids=["full", "lora"],
)
def test_a_run_trains_evaluates_answers_and_exports(qwen, tmp_path, ranks, adapter, sharding):
    def make_trainer():
        return trainer_for(qwen, tmp_path, adapter, generations=3, **sharding)

    assert_whole_run(make_trainer, ranks, qwen, tmp_path, adapter)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dpo", "lora", "reference"])
def test_pairs(qwen, tmp_path, case):
    objective, options = dict(test_preference.DPO), {}
    if case == "lora":
        options["peft_config"] = LoraConfig(**expert_reference.LORA)
    if case == "reference":
        other = expert_reference.save_model(tmp_path / "other", "gpt_oss", num_local_experts=2)
        objective["reference"], options["frozen"] = str(other), test_preference.plain(other)
    run_ranks(2, lambda: test_preference.check(qwen, tmp_path, objective, sharding=DIVIDED, **options) and None)


def test_your_own_collator_and_your_own_loop(qwen, tmp_path):
    def train(trainer_class, size, **options):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, "optim": "sgd"}
        settings |= {"learning_rate": 0.1, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
        trainer = trainer_class(
            model=expert_reference.plain(qwen),
            args=transformers.TrainingArguments(str(tmp_path), **settings),
            train_dataset=test_drop_in.rows(13),  # the last batch leaves a rank with none
            data_collator=DataCollatorForSeq2Seq(test_drop_in.TOKENIZER),
            **options,
        )
        trainer.train()
        return reference.whole_weights(trainer.model) if options else trainer.model.state_dict()

    def work():
        model, plain = shard_model(str(qwen), ShardingConfig(**DIVIDED)), expert_reference.plain(qwen)
        batches = [torch.arange(10).view(2, 5), torch.arange(20, 27)[None]]
        model(input_ids=batches[dist.get_rank()], labels=batches[dist.get_rank()]).loss.backward()
        (sum(plain(input_ids=ids, labels=ids).loss for ids in batches) / 2).backward()
        for name, weight in model.named_parameters():
            torch.testing.assert_close(weight.grad.full_tensor(), plain.get_parameter(name).grad, msg=name)
        manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
        exec(manual.partition("This clips at 1:\n\n```python")[2].partition("```")[0], {"model": model, "torch": torch})
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 1) > 1
        for name, weight in model.named_parameters():
            torch.testing.assert_close(weight.grad.full_tensor(), plain.get_parameter(name).grad, msg=name)
        return train(FSDP2Trainer, 2, sharding=ShardingConfig(**DIVIDED))

    torch.testing.assert_close(run_ranks(2, work)[0], run_ranks(0, lambda: train(transformers.Trainer, 4))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "adapter"), [({"fp8": True}, None), ({"quantize": "nf4"}, lora())], ids=["float8", "nf4"]
)
def test_what_rounds_the_linear_layers_gives_its_own_numbers(tmp_path, option, adapter):
    folder = expert_reference.save_model(tmp_path / "base", "qwen3_moe", **EXPERTS | {"head_dim": 64})

    def first_line(size):
        trainer = trainer_for(folder, tmp_path / str(size), adapter, expert_parallel=size, **option)
        trainer.train()
        return {key: trainer.state.log_history[0][key] for key in ("loss", "grad_norm")}

    divided, whole = run_ranks(2, lambda: [first_line(2), first_line(1)])[0]
    assert divided == pytest.approx(whole, rel=1e-3 if "fp8" in option else 1e-5)


@pytest.mark.parametrize("make", [test_quantised.gpt_oss, test_quantised.qwen3_moe], ids=["mxfp4", "fp8"])
def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch, make):
    folder, reads, dequantised = make(tmp_path), set(), pretrained.dequantised

    def noting(key, stored):
        def read(start, stop):
            reads.update([int(key.split(".")[5])] if key.split(".")[5].isdigit() else range(start, stop))
            return stored.read(start, stop)

        return Stored(stored.shape, stored.dtype, read) if ".experts." in key else stored

    def watched(files, *rest):
        return dequantised({key: noting(key, each) for key, each in files.items()}, *rest)

    monkeypatch.setattr(pretrained, "dequantised", watched)

    def work():
        weights = reference.whole_weights(shard_model(str(folder), ShardingConfig(expert_parallel=3)))
        torch.testing.assert_close(weights, test_quantised.stock(folder).state_dict(), rtol=0, atol=0)
        return reads

    assert run_ranks(3, work) == [{0}, {1}, {2}]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"precision": "fp32"}, {}, {"cpu_offload": True, "mlp_chunk_tokens": 16}, {"compile": True}],
    ids=str,
)
def test_on_gpus(qwen, tmp_path, settings):
    if (gpus := torch.cuda.device_count()) < 2:
        pytest.skip("needs 2 GPUs")
    run_ranks(4 if gpus >= 4 else 2, lambda: trainer_for(qwen, tmp_path, **settings).train() and None, gpu=True)
    losses, norms = run_ranks(0, lambda: reference.train(qwen, ROWS, 6, RATE, eps=EPS)[:2])[0]
    lines, rel = tiny.read_jsonl(tmp_path / "metrics.jsonl"), 1e-4 if "precision" in settings else 3e-2
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=rel)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=3 * rel)


@pytest.mark.parametrize(("count", "now", "advised"), [(8, 1, 2), (8, 2, 4), (8, 4, None), (3, 1, None)])
def test_out_of_memory_advice_offers_the_next_size_that_divides(qwen, monkeypatch, count, now, advised):
    monkeypatch.setattr(oom.ranks, "world_size", lambda: count)
    model, sharding = AutoModelForCausalLM.from_pretrained(qwen), ShardingConfig(expert_parallel=now)
    words = oom.explain(torch.OutOfMemoryError(), sharding, None, model=model).split()
    assert [word for word in words if "expert_parallel" in word] == [f"sharding.expert_parallel={advised}"] * bool(
        advised
    )
