"""`inspect` and `prepare` refuse what training would."""

import pytest
from transformers import T5Config

from hf_fsdp2_trainer.commands import inspect, prepare
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.commands.test_inspect_and_prepare import recipe
from tests.tiny import byte_tokenizer, chats, save_model, write_jsonl

LONG, STRANGE = {"prompt": "word " * 60, "completion": "yes"}, {"prompt": "zebra", "completion": "yes"}
REFUSALS = {
    "training.optim=adafactor": "not an optimizer that works",
    "training.optim=sgd sharding.precision=bf16": "can't round stochastically",
    "training.adam_beta1=2": "adam_",
    "training.report_to=nothing": "there is no tracker",
    "training.warmup_steps=-1": "warmup_steps",
    "training.save_strategy=best": "needs a metric",
    "training.metric_for_best_model=accuracy": "never measured",
    "training.eval_on_start=true": "nothing to evaluate on",
    "data.eval=text.jsonl data.eval_generations=1": "needs rows with a prompt",
    "training.dataloader_drop_last=true": "leaves no step",
    "lora.target_modules=[nothing]": "nothing",
    "model.freeze=[vision]": "has no such part",
    "model.freeze=[language]": "leaves nothing to train",
    "model.learning_rates.vision=1e-5": "has no such part",
    "model.learning_rates.embeddings=1e-5 lora.r=4": "no weight of that part is trained",
    "sharding.blocks=[Nothing]": "no module of the class",
    "lora.use_dora=true sharding.quantize=nf4": "DoRA",
    "model.name=t5": "not a causal language model",
    "model.name=gpt2 data.train=long.jsonl": "line 3: the example has 3.. tokens, and the model has positions for 256",
    "model.name=gpt2 data.eval=long.jsonl": "long.jsonl, line 3: .* positions for 256",
    "data.train=strange.jsonl": "line 3: the example has the token .* embeddings have",
    "data.eval=strange.jsonl": "strange.jsonl, line 3: .* embeddings have",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    save_model(folder / "llama", max_position_embeddings=64)
    save_model(folder / "gpt2", "gpt2", n_positions=256)
    T5Config().save_pretrained(folder / "t5")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["zebra"])
    for name in ("llama", "t5"):
        tokenizer.save_pretrained(folder / name)
    write_jsonl(folder / "text.jsonl", [{"text": "plain"}])
    for name, row in (("long", LONG), ("strange", STRANGE)):
        write_jsonl(folder / f"{name}.jsonl", [*[{"prompt": "Q", "completion": "A"}] * 2, row])
    return folder


@pytest.mark.parametrize("overrides", REFUSALS)
def test_what_would_stop_training_is_refused(overrides, folder):
    for command in (inspect, prepare):
        with pytest.raises(UserError, match=REFUSALS[overrides]):
            command.run(recipe(folder, "llama", chats(4), *overrides.split()))


@pytest.mark.parametrize(
    "overrides",
    [
        "data.train=long.jsonl",  # Rotary positions go on past max_position_embeddings.
        "model.name=gpt2",
        "training.tf32=true training.ddp_backend=nccl sharding.replicas=4 sharding.compile=true",
        "lora.r=4 sharding.quantize=nf4 sharding.cpu_offload=true",
    ],
)
def test_what_trains_on_some_machine_passes(overrides, folder, capsys):
    assert prepare.run(recipe(folder, "llama", chats(4), *overrides.split())) == 0
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [line for line in warnings if "the model was trained for 64 positions" not in line] == []
