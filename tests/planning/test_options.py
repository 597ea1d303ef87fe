"""Each memory option in the real trainer: its numbers, its result, and the message when memory runs out."""

import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.models import nf4
from hf_fsdp2_trainer.runtime.errors import Failure
from tests import reference, tiny
from tests.ranks import run_ranks

ROWS = tiny.chats(24)
RATE, EPS = 1e-2, 1e-4
LORA = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=100)


def build(model, out, *, lora=None, optim="adamw_torch_fused", saves="no", callbacks=None, **sharding):
    rates = {"learning_rate": RATE, "adam_epsilon": EPS, "lr_scheduler_type": "constant"}
    arguments = TrainingArguments(
        str(out), num_train_epochs=1, logging_steps=1, optim=optim, save_strategy=saves, save_steps=2, **rates
    )
    return FSDP2Trainer(
        str(model),
        arguments,
        train_dataset=ROWS,
        data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=160),
        sharding=ShardingConfig(**sharding),
        peft_config=lora,
        callbacks=callbacks,
    )


def finish(trainer, **options):
    trainer.train(**options)
    trainer.save_model()
    return trainer


def losses(out):
    return [line["loss"] for line in tiny.read_jsonl(out / "metrics.jsonl")]


def saved(out):
    return reference.whole_weights(AutoModelForCausalLM.from_pretrained(out))


def test_activation_offload_changes_no_number_and_resumes(llama, tmp_path):
    modes = ("none", "selective", "full")

    def work():
        for mode in modes:
            finish(
                build(
                    llama,
                    tmp_path / mode,
                    saves="steps",
                    activation_offload=True,
                    activation_checkpointing=mode,
                )
            )
        again = build(llama, tmp_path / "resumed", activation_offload=True)
        finish(again, resume_from_checkpoint=str(tmp_path / "full" / "checkpoint-2"))

    run_ranks(2, work)
    expected, _, model = reference.train(llama, ROWS, 6, RATE, eps=EPS)
    for mode in modes:
        assert losses(tmp_path / mode) == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(saved(tmp_path / mode), reference.whole_weights(model), atol=5e-5, rtol=1e-4)
    torch.testing.assert_close(saved(tmp_path / "resumed"), saved(tmp_path / "full"), atol=0, rtol=0)


def test_nf4_is_lora_over_the_rounded_weights_on_any_number_of_ranks(llama, tmp_path):
    rounded = AutoModelForCausalLM.from_pretrained(llama)
    pairs = nf4.pair_table(torch.float32, torch.device("cpu"))
    for name, weight in rounded.named_parameters():
        if "_proj" in name:
            weight.data = nf4.unpack(nf4.pack(weight.data, torch.float32), weight.shape[1], pairs).contiguous()
    rounded.save_pretrained(tmp_path / "rounded")
    AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path / "rounded")
    expected, _, model = reference.train(tmp_path / "rounded", ROWS, 6, RATE, lora=LORA, eps=EPS)

    for ranks in (1, 3):
        out = tmp_path / str(ranks)

        def work(out=out):
            return (
                finish(build(llama, out, lora=LORA, quantize="nf4"))
                .model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
                .weight.to_local()
                .nbytes
            )

        assert sum(run_ranks(ranks, work)) == 100 * 36  # 32 bytes of codes, a scale, a mask, and padding to 4
        assert losses(out) == pytest.approx(expected, rel=1e-5)
        result = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "rounded"), out)
        torch.testing.assert_close(*map(reference.whole_weights, (result, model)), atol=5e-5, rtol=1e-4)


def test_bf16_and_eight_bit_states_track_fp32_and_replicas_stay_equal(llama, tmp_path):
    def work():
        trainer = finish(build(llama, tmp_path, optim="adamw_torch_8bit", precision="bf16", replicas=2))
        named = dict(trainer.model.named_parameters())
        coded = {name for name, weight in named.items() if "root_codes" in trainer.optimizer.state[weight]}
        shards = {name: weight.to_local().detach() for name, weight in named.items()}
        return shards, coded, reference.whole_weights(trainer.model)

    (first, coded, whole), _, (counterpart, _, _), _ = run_ranks(4, work)
    torch.testing.assert_close(first, counterpart, atol=0, rtol=0)
    assert {weight.dtype for weight in first.values()} == {torch.bfloat16}
    assert coded == {name for name in first if "mlp" in name}  # not the embedding, the head or small weights
    assert losses(tmp_path) == pytest.approx(reference.train(llama, ROWS, 6, RATE, eps=EPS)[0], rel=5e-3)
    torch.testing.assert_close(saved(tmp_path), whole, atol=0, rtol=0, check_dtype=False)


def test_out_of_memory_says_what_was_there_and_what_to_try(llama, tmp_path):
    class RunOut(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total")

    def work():
        trainer = build(llama, tmp_path, callbacks=[RunOut()], activation_checkpointing="none")
        with pytest.raises(torch.OutOfMemoryError) as caught:
            trainer.train()
        return str(caught.value), sum(weight.numel() for weight in trainer.model.parameters())

    [(message, count)] = run_ranks(1, work)
    lines = [" ".join(line.split()) for line in message.splitlines()]
    assert lines[0].endswith("Tried to allocate 2.00 GiB.")
    for kind, each in (("weights", 4), ("gradients", 4), ("optimizer", 8)):
        assert f"{kind} {count * each / 1024:.1f} KiB" in lines
    assert lines[lines.index("Settings to try, in this order:") + 1].startswith(
        "sharding.activation_checkpointing=full"
    )
    assert "quantize" not in message


class NoRoomFor(TorchFunctionMode):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ == self.name and result.ndim == 2 and not result.is_meta:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total")
        return result


@pytest.mark.parametrize(
    ("fails", "lora", "last"),
    [
        ("empty_like", None, ["sharding.precision=bf16", "lora.r=16"]),
        ("empty_like", LORA, ["sharding.quantize=nf4"]),
        ("empty_like", LoraConfig(r=4, use_dora=True), []),
        ("copy_", LORA, ["sharding.quantize=nf4"]),
    ],
    ids=["shards-full", "shards-lora", "shards-dora", "load-lora"],
)
def test_out_of_memory_before_the_first_step_names_what_shrinks_weights(llama, tmp_path, fails, lora, last):
    def work():
        with pytest.raises(Failure) as caught, NoRoomFor(fails):
            build(llama, tmp_path, lora=lora, precision="mixed")
        return str(caught.value)

    [message] = run_ranks(1, work)
    settings = message.split("Settings to try, in this order:\n")[1].splitlines()[:-1]
    assert [line.split("  ")[1] for line in settings] == ["sharding.cpu_offload=true", *last, "more GPUs"]
