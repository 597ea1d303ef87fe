"""`hf-fsdp2 import`, on configs in each peer's style. They lie beside this file."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.importing.translation import recipe_text
from tests import tiny, tiny_vision
from tests.checkpoint.runs import make
from tests.ranks import run_ranks

HERE = Path(__file__).parent
CONFIGS = sorted(str(path.relative_to(HERE)) for path in HERE.glob("*/*.yaml"))


def parsed(text):
    return YAML(typ="safe", pure=True).load(text)


@pytest.fixture(scope="module")
def _folder(tmp_path_factory):
    """As a user of either peer has it: models, data, and configs in a folder below."""
    folder = tmp_path_factory.mktemp("a project")
    for peer in ("llama_factory", "axolotl"):
        shutil.copytree(HERE / peer, folder / "examples" / peer)
    tiny.save_model(folder / "models" / "text", hidden_size=64, num_hidden_layers=1)
    tiny_vision.save_vision_model(folder / "models" / "vision")
    data = folder / "data"
    (data / "stories").mkdir(parents=True)
    shutil.copy(HERE / "llama_factory" / "dataset_info.json", data)
    (data / "sums.json").write_text(
        json.dumps([{"task": "Add", "given": f"{n}, 1", "result": n + 1} for n in range(8)])
    )
    tiny.write_jsonl(data / "alpaca.jsonl", [{"instruction": f"Say {n}", "input": "", "output": n} for n in range(8)])
    tiny.write_jsonl(data / "stories" / "a.jsonl", [{"story": f"Fox {n} ran far. " * 6} for n in range(8)])
    asked = [{"from": "human", "value": f"Say {n}"} for n in range(8)]
    good, bad = ({"from": "gpt", "value": text} for text in ("Gladly.", "No."))
    tiny.write_jsonl(data / "chats.jsonl", [{"conversations": [one, good]} for one in asked])
    tiny.write_jsonl(data / "pairs.jsonl", [{"conversations": [one], "chosen": good, "rejected": bad} for one in asked])
    tiny_vision.picture().save(data / "fox.png")
    seen = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A fox."}]
    tiny.write_jsonl(data / "pictures.jsonl", [{"messages": seen, "images": ["fox.png"]}] * 4)
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    (folder / "ds_z3_offload_config.json").write_text(json.dumps({"zero_optimization": zero}))
    return folder


@pytest.fixture
def project(_folder, monkeypatch):
    monkeypatch.chdir(_folder)
    return _folder


def variant(config, folder, **changes):
    """`config` with some keys changed. None removes one."""
    values = parsed((HERE / config).read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: one for key, one in values.items() if one is not None}))
    return str(folder / "config.json")


def test_each_imports_and_trains_from_another_folder(project, tmp_path, monkeypatch):
    names = [config.replace("/", "-") for config in CONFIGS]
    for config, name in zip(CONFIGS, names, strict=True):
        (tmp_path / name).write_text(recipe_text(f"examples/{config}"))
    monkeypatch.chdir(tmp_path)

    def work():
        trained = {}
        for name in names:
            trainer = make(name, f"out-{name}")
            trainer.run_to_end()
            learning = [key for key, weight in trainer.model.named_parameters() if weight.requires_grad]
            trained[name] = len(trainer.train_dataset), learning
        return trained

    (trained,) = run_ranks(1, work)
    assert len(trained) == 12
    for name, (examples, learning) in trained.items():
        lines = tiny.read_jsonl(tmp_path / f"out-{name}" / "metrics.jsonl")
        losses = [line["loss"] for line in lines if "loss" in line]
        assert len(losses) >= 2 and all(map(math.isfinite, losses)), name
        is_lora = "\nlora:" in (tmp_path / name).read_text()
        assert is_lora == all("lora_" in key for key in learning), name
        assert not any("visual.blocks" in key for key in learning), name
        if "dpo" in name:
            assert (examples, losses[0]) == (8, pytest.approx(math.log(2), abs=1e-4)), name
    assert trained["llama_factory-full.yaml"][0] == 6 + 6 - 2
    assert any("merger" in key for key in trained["llama_factory-vision.yaml"][1])


@pytest.mark.parametrize("config", CONFIGS)
def test_every_key_is_kept_or_listed(project, config):
    text = recipe_text(f"examples/{config}")
    theirs, ours = parsed((HERE / config).read_text()), parsed(text)
    comments = set(re.findall(r"\w+", text.partition("\n\n")[0]))
    for key, value in theirs.items():
        assert key in comments or any(section.get(key) == value for section in ours.values()), key
    assert "hf_not_to_be_printed" not in text and text.isascii()


def test_llama_factorys_values_and_defaults(project):
    text = recipe_text("examples/llama_factory/full.yaml")
    sums = {
        "path": f"{project}/data/sums.json",
        "columns": {"instruction": "task", "input": "given", "output": "result"},
    }
    chats = {"path": f"{project}/data/chats.jsonl", "columns": {"messages": "conversations"}}
    assert parsed(text) == {
        "model": {"name": f"{project}/models/text", "trust_remote_code": True},
        "data": {
            "train": [sums | {"split": "train[2:]", "max_rows": 4}, chats | {"max_rows": 6}],
            "eval": [sums | {"max_rows": 2}],
            "max_length": 256,
            "batch_size": 4,
        },
        "sharding": {"precision": "mixed", "cpu_offload": True},
        "training": {
            **{"output_dir": "saves/full", "learning_rate": 0.002, "num_train_epochs": 1, "warmup_steps": 0.1},
            **{"lr_scheduler_type": "cosine", "logging_steps": 1, "save_steps": 200, "report_to": "none"},
            **{"eval_strategy": "steps", "eval_steps": 2},
        },
    }
    assert "plot_loss: `hf-fsdp2 report` draws the curves." in text and "the batch on ONE GPU" in text

    qlora = parsed(recipe_text("examples/llama_factory/qlora.yaml"))
    assert (qlora["lora"], qlora["data"]["batch_tokens"]) == ({"r": 8, "lora_alpha": 16}, 2 * 128)
    assert qlora["sharding"] == {"quantize": "nf4"}
    expected = {"learning_rate": 5e-5, "num_train_epochs": 3, "warmup_steps": 0, "optim": "adamw_torch_8bit"}
    assert qlora["training"].items() >= expected.items()
    dpo = parsed(recipe_text("examples/llama_factory/dpo.yaml"))
    assert dpo["objective"] == {"name": "dpo", "beta": 0.2, "loss": "sigmoid"}


def test_axolotls_values_and_defaults(project):
    full = parsed(recipe_text("examples/axolotl/full.yaml"))
    assert (full["data"]["eval"], full["data"]["batch_tokens"]) == (0.25, 2 * 128)
    assert full["sharding"] == {"activation_checkpointing": "full"}
    assert full["training"] == {
        **{"output_dir": "./outputs/full", "learning_rate": 2e-5, "num_train_epochs": 2, "warmup_steps": 0.1},
        **{"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
        **{"save_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 0.25},
        **{"optim": "adamw_torch_fused", "weight_decay": 0, "logging_steps": 1},
    }
    lora = parsed(recipe_text("examples/axolotl/lora.yaml"))
    assert lora["lora"] == {"r": 4, "lora_alpha": 8, "lora_dropout": 0.05, "target_modules": ["q_proj", "v_proj"]}
    assert (lora["data"]["system"], lora["early_stopping"]) == ("Réponds: # vite", {"patience": 3})
    assert (lora["training"]["lr_scheduler_type"], lora["training"]["load_best_model_at_end"]) == ("cosine", True)


@pytest.mark.parametrize(
    ("config", "changes", "section", "expected"),
    [
        (
            "llama_factory/qlora.yaml",
            {"dataset": "on_the_hub", "max_samples": 900},
            "data",
            {
                "train": [
                    {
                        "path": "someone/rows",
                        "name": "en",
                        "split": "train",
                        "max_rows": 500,
                        "columns": {"instruction": "instruction"},
                    }
                ]
            },
        ),
        ("llama_factory/qlora.yaml", {"model_name_or_path": "someone/model"}, "model", {"name": "someone/model"}),
        ("llama_factory/dpo.yaml", {"pref_loss": "simpo"}, "objective", {"name": "simpo", "beta": 0.2, "margin": 0.5}),
        ("axolotl/dpo.yaml", {"rl": "ipo"}, "objective", {"name": "dpo", "loss": "ipo"}),
        ("axolotl/dpo.yaml", {"rl": "orpo", "orpo_alpha": 0.3}, "objective", {"name": "orpo", "beta": 0.3}),
        ("axolotl/lora.yaml", {"tokens": ["<|a|>"]}, "model", {"add_tokens": ["<|a|>"]}),
        ("llama_factory/lora.yaml", {"add_special_tokens": "<a>, <b>"}, "model", {"add_tokens": ["<a>", "<b>"]}),
        (
            "llama_factory/pretraining.yaml",
            {"streaming": True, "buffer_size": 50, "val_size": 2},
            "data",
            {"streaming": True, "shuffle_buffer": 50, "eval": None},
        ),
        (
            "axolotl/full.yaml",
            {"gradient_checkpointing": "no", "activation_offloading": "off", "torch_compile": "auto", "gptq": "No"},
            "sharding",
            {"activation_checkpointing": "none", "activation_offload": None, "compile": "auto"},
        ),
        ("axolotl/full.yaml", {"torch_compile": "yes"}, "sharding", {"compile": True}),
        (
            "axolotl/full.yaml",
            {"save_strategy": "no", "evals_per_epoch": 0},
            "training",
            {"save_strategy": "no", "eval_steps": None},
        ),
        ("axolotl/qlora.yaml", {"batch_size": 16}, "data", {"batch_size": 16}),
        (
            "axolotl/qlora.yaml",
            {"wandb_project": "p", "wandb_name": "n"},
            "training",
            {"report_to": ["wandb"], "run_name": "n"},
        ),
        ("axolotl/full.yaml", {"fsdp_config": {"offload_params": True}}, "sharding", {"cpu_offload": True}),
        ("axolotl/full.yaml", {"context_parallel_size": 2}, "sharding", {"context_parallel": 2}),
        ("axolotl/full.yaml", {"tensor_parallel_size": 2}, "sharding", {"tensor_parallel": 2}),
        ("axolotl/full.yaml", {"fp8": True}, "sharding", {"fp8": True}),
        ("llama_factory/full.yaml", {"fp8": True}, "sharding", {"fp8": True}),
        (
            "axolotl/qlora.yaml",
            {"datasets": [{"path": "someone/rows", "name": "en", "split": "train[:5%]", "type": "chat_template"}]},
            "data",
            {"train": [{"path": "someone/rows", "name": "en", "split": "train[:5%]"}]},
        ),
    ],
)
def test_other_keys(project, tmp_path, config, changes, section, expected):
    ours = parsed(recipe_text(variant(config, tmp_path, **changes)))[section]
    assert {key: ours.get(key) for key in expected} == expected


def test_dpo_on_an_adapter_keeps_llama_factorys_reference(project, tmp_path):
    ours = parsed(recipe_text(variant("llama_factory/dpo.yaml", tmp_path, adapter_name_or_path="someone/adapter")))
    assert (ours["model"]["name"], ours["objective"]["reference"]) == ("someone/adapter", f"{project}/models/text")


NOT_QUANTISED = {"adapter": "lora", "load_in_4bit": False}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"lora_target_modules": ["q_proj", "lm_head"]}, "There is no adapter on lm_head"),
        ({"context_parallel_size": 2}, "context_parallel_size: For the batch, so many GPUs count as one."),
        ({"tensor_parallel_size": 2, **NOT_QUANTISED}, "tensor_parallel_size: For the batch, so many GPUs count as"),
    ],
)
def test_what_would_train_otherwise_is_said(project, tmp_path, changes, said):
    assert said in recipe_text(variant("axolotl/qlora.yaml", tmp_path, **changes))


def test_an_interleaved_mix_gets_weights(project, tmp_path):
    def weights(**changes):
        config = variant("llama_factory/full.yaml", tmp_path, mix_strategy="interleave_over", **changes)
        return [source["weight"] for source in parsed(recipe_text(config))["data"]["train"]]

    assert (weights(interleave_probs="0.8, 0.2"), weights()) == ([0.8, 0.2], [1, 1])


def test_the_data_is_found_above_the_config_and_a_key_stays_in_its_comment(project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = variant("llama_factory/qlora.yaml", project / "examples", **{"a\nprofile: true\u2028b: 1\x1b": 1})
    assert cli.run(["import", config]) == 0
    text = capsys.readouterr().out
    assert list(parsed(text)) == ["model", "lora", "data", "sharding", "training"] and "\x1b" not in text
    assert parsed(text)["data"]["train"][0]["path"] == f"{project}/data/sums.json"


@pytest.mark.parametrize(
    ("config", "changes", "said"),
    [
        ("llama_factory/lora.yaml", {"stage": "ppo"}, "stage: ppo can't be done here"),
        ("llama_factory/lora.yaml", {"finetuning_type": "freeze"}, "Use lora or full"),
        ("llama_factory/full.yaml", {"use_galore": True}, "GaLore can't be done here"),
        ("llama_factory/lora.yaml", {"dataset": "chat"}, 'has no entry "chat". Did you mean chats?'),
        ("llama_factory/lora.yaml", {"dataset": "pairs"}, "ranking: It must be false for the stage sft"),
        ("llama_factory/lora.yaml", {"dataset": "odd_roles"}, 'tags.user_tag: "customer" can\'t be read'),
        ("llama_factory/lora.yaml", {"dataset": "elsewhere"}, "Only local files and the Hugging Face Hub"),
        ("llama_factory/lora.yaml", {"dataset_dir": "nowhere"}, "There is no nowhere/dataset_info.json"),
        ("llama_factory/lora.yaml", {"dataset": None, "export_dir": "merged"}, "This file does not train"),
        ("llama_factory/lora.yaml", {"lora_rank": "many"}, "lora_rank: Input should be a valid integer"),
        ("llama_factory/lora.yaml", {"save_steps": [1]}, "can't be used: training.save_steps"),
        ("llama_factory/lora.yaml", {"model_name_or_path": None}, "not a config of a known kind"),
        ("llama_factory/lora.yaml", {"base_model": "m"}, "This one has both"),
        ("axolotl/pretraining.yaml", {"max_steps": None}, "A stream has no epochs"),
        ("axolotl/dpo.yaml", {"rl": "grpo"}, "rl: grpo can't be done here"),
        ("axolotl/full.yaml", {"optimizer": "muon"}, "muon does not work on sharded weights"),
        ("axolotl/full.yaml", {"chat_template_jinja": "{{ messages }}"}, "Save it as one"),
        (
            "axolotl/full.yaml",
            {"datasets": [{"path": "a/b", "type": "input_output"}]},
            "datasets[0].type: input_output",
        ),
        ("axolotl/full.yaml", {"datasets": [{"path": "a/b", "roles_to_train": ["user"]}]}, "roles_to_train"),
        ("axolotl/full.yaml", {"datasets": [3]}, "datasets: Input should be"),
        ("axolotl/full.yaml", {"base_model": None, "model": {"name": "m"}, "data": {}}, "is a recipe already"),
    ],
)
def test_what_is_refused(project, tmp_path, capfd, config, changes, said):
    assert cli.run(["import", variant(config, tmp_path, **changes)]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("error:")) == ("", 1)
    assert said in err


@pytest.mark.parametrize(("text", "said"), [(None, "There is no file"), ("", "known kind"), ("a: [", "line 1")])
def test_a_file_that_is_no_config(tmp_path, capfd, text, said):
    if text is not None:
        (tmp_path / "a.yaml").write_text(text)
    assert cli.run(["import", str(tmp_path / "a.yaml")]) == 2
    assert said in capfd.readouterr().err
