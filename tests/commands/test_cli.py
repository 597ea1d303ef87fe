"""The command line, as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch.distributed as dist
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.step.runner import StepRunner
from tests import tiny
from tests.ranks import Ranks, free_port

CONFIGS = Path(__file__).parents[2] / "configs"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def recipe(tmp_path):
    tiny.save_model(tmp_path / "model")
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chats(16))
    (tmp_path / "recipe.yaml").write_text(f"""
model:
  name: model
data:
  train: rows.jsonl
  eval: 0.25
  batch_size: 4
training:
  output_dir: {tmp_path / "out"}
  learning_rate: 2e-3
  save_strategy: no
""")
    return tmp_path / "recipe.yaml"


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | ON_CPU | environment)


def losses(folder):
    return [line.get("loss") or line["eval_loss"] for line in tiny.read_jsonl(folder / "metrics.jsonl")]


def test_help_and_the_recipe_list_import_no_torch():
    check = "from hf_fsdp2_trainer import cli; cli.run(['recipes']); assert 'torch' not in cli.sys.modules"
    done = python("-c", check)
    assert done.returncode == 0, done.stderr
    assert "quickstart" in done.stdout


def test_nproc_and_accelerate_launch_give_one_curve(recipe):
    folder = recipe.parent
    ours = python("-m", "hf_fsdp2_trainer.train", recipe, "--nproc", 2, "training.seed=1")
    assert ours.returncode == 0, ours.stderr
    assert "mesh shard 2" in ours.stderr
    assert "register_constant" not in ours.stderr
    assert ours.stderr.splitlines()[-1] == f"Done. The model is in {folder / 'out'}"

    # The recipe that the run wrote says it all.
    launcher = ["-m", "accelerate.commands.launch", "--config_file", CONFIGS / "accelerate" / "one-node.yaml"]
    launcher += ["--num_processes", 2, "--main_process_port", free_port(), "-m", "hf_fsdp2_trainer.train"]
    theirs = python(*launcher, folder / "out" / "recipe.yaml", f"training.output_dir={folder / 'again'}")
    assert theirs.returncode == 0, theirs.stderr
    assert "mesh shard 2" in theirs.stderr
    assert len(losses(folder / "out")) == 4
    assert losses(folder / "again") == losses(folder / "out")


def test_a_bad_row_on_two_ranks_is_one_message_and_exit_2(recipe):
    with (recipe.parent / "rows.jsonl").open("a") as file:
        file.write("{oops\n")
    done = python("-m", "hf_fsdp2_trainer.train", recipe, "--nproc", 2)
    assert done.returncode == 2
    assert done.stderr.count("error:") == 1
    assert "rows.jsonl, line 17" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_error_on_one_rank_ends_all_and_is_read_once(recipe, capfd, monkeypatch):
    def train(self, step, own=StepRunner.train):
        return 1 / 0 if dist.get_rank() == 1 else own(self, step)

    monkeypatch.setattr(StepRunner, "train", train)
    monkeypatch.setenv("HF_FSDP2_FAILURE_FILE", str(recipe.parent / "failure"))
    assert Ranks(2, lambda: cli.main(["train", str(recipe)])).exit_codes(120) == [1, 1]
    output = capfd.readouterr().err
    assert output.count("Traceback") == output.count("ZeroDivisionError") == 1


BAD_INPUT = {
    "data.batchsize=4": "no key data.batchsize. Did you mean data.batch_size?",
    "training.max_length=4": "Did you mean data.max_length?",
    "training.learning_rat=1": "Did you mean training.learning_rate?",
    "lora.rank=4": "no key lora.rank",
    "lora.target_modules=[nothing]": "lora: ",
    "data.batch_size=many": "data.batch_size: Input should be a valid integer",
    "data.batch_size=true": "data.batch_size: Input should be a number",
    "training.learning_rate=fast": "training.learning_rate: Input should be a valid number",
    "training.lr_scheduler_type=wavy": "wavy",
    "sharding.precision=fp8": "'auto', 'mixed', 'bf16' or 'fp32'",
    "sharding.replicas=2": "does not divide the number of ranks",
    "sharding.quantize=nf4": "needs a lora section",
    "sharding.blocks=[Nothing]": "no module of the class Nothing",
    "model.freeze=[vision]": "this model has no such part",
    "model.name=./nowhere": "there is no folder ./nowhere",
    "model.chat_template=none.jinja": "model.chat_template must name a Jinja file",
    "data.train=missing.jsonl": "no file matches missing.jsonl",
    "data.max_length=4": "label",
    "data.micro_batch_tokens=8": "data.micro_batch_tokens allows 8",
    "training.per_device_train_batch_size=8": "Use data.batch_size",
    "training.bf16=true": "Use sharding.precision",
    "training.fsdp=true": "the sharding section",
    "training.deepspeed=ds.json": "FSDP2 does the sharding",
    "training.report_to=swanlab": "swanlab is not installed",
    "training.lr_scheduler_type=cosine_with_min_lr": "min_lr",
    "training.learning_rate=-1": "Invalid learning rate",
    "training.dataloader_persistent_workers=true": "needs num_workers",
    "training.metric_for_best_model=accuracy": "never measured",
    "training.seed=-1": "seed can't be used",
    "training.optim_args=foo": "optim_args",
    "training.output_dir=/dev/null": "can't be made",
    "lora.task_type=SEQ_CLS": "this is a causal model",
    "training.output_dir=": "training.output_dir is required",
    "max_steps": "Write key=value",
}


def test_bad_input_is_refused_before_weights_load(recipe, capfd):
    (recipe.parent / "model" / "model.safetensors").unlink()

    def work():
        codes = []
        for override in BAD_INPUT:
            print("<case>", file=sys.stderr)
            codes.append(cli.run(["train", str(recipe), override, "--nproc", "1"]))
        return codes

    (codes,) = Ranks(1, work).results()
    outputs = capfd.readouterr().err.split("<case>")[1:]
    for (override, expected), code, output in zip(BAD_INPUT.items(), codes, outputs, strict=True):
        assert (code, output.count("error:")) == (2, 1), (override, output)
        assert expected in output


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("ACCELERATE_USE_DEEPSPEED", "true", "DeepSpeed"),
        ("ACCELERATE_USE_FSDP", "true", "its own FSDP"),
        ("ACCELERATE_MIXED_PRECISION", "fp16", "mixed_precision: fp16"),
        ("ACCELERATE_MIXED_PRECISION", "bf16", "asks for bf16, and sharding.precision for fp32"),
    ],
)
def test_a_left_over_accelerate_config_is_refused(recipe, capfd, monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    assert Ranks(1, lambda: cli.run(["train", str(recipe), "sharding.precision=fp32"])).results() == [2]
    assert said in capfd.readouterr().err


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("data:", "Data:").replace("batch_size", "BATCH_SIZE").encode(),
        lambda text: text.replace("2e-3", '"2e-3"').encode(),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(recipe, respell):
    text = recipe.read_text().replace("  eval:", "  system: Réponds 简短\n  eval:")
    recipe.write_bytes(respell(text))
    read = load_recipe(recipe)
    assert (read.data.system, read.data.batch_size) == ("Réponds 简短", 4)
    assert (read.training_values()["learning_rate"], read.training["save_strategy"]) == (0.002, "no")


def test_overrides(recipe):
    read = load_recipe(
        recipe, ["data.batch_tokens=100", "lora.r=4", "data.system=Say: yes # or no", "model.revision=123"]
    )
    assert (read.data.batch_size, read.data.batch_tokens) == (None, 100)
    assert (read.lora, read.data.system, read.model.revision) == ({"r": 4}, "Say: yes # or no", "123")
    assert read.data.train == str(recipe.parent / "rows.jsonl")
    assert load_recipe(recipe, ["data.batch_tokens=100", "data.batch_size=2"]).data.batch_tokens is None


@pytest.mark.parametrize(
    ("error", "said"),
    [(GatedRepoError, "Accept its licence"), (RepositoryNotFoundError, "Check the spelling")],
)
def test_a_model_that_the_hub_refuses(recipe, capfd, monkeypatch, error, said):
    monkeypatch.setattr(
        "hf_fsdp2_trainer.models.source.snapshot_download", MagicMock(side_effect=error("no", response=MagicMock()))
    )
    assert Ranks(2, lambda: cli.run(["train", str(recipe), "model.name=someone/model"])).results() == [2, 2]
    assert capfd.readouterr().err.count(said) == 1
