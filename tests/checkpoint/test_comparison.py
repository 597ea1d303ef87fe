"""A resume compares every setting that is not marked as free to change."""

import copy
import dataclasses
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer
from hf_fsdp2_trainer.checkpoint.comparison import compare
from hf_fsdp2_trainer.checkpoint.identity import describe_built
from hf_fsdp2_trainer.recipe import marks
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.checkpoint.runs import make, run, write_recipe
from tests.checkpoint.test_resume import drop_in, stopped
from tests.ranks import run_ranks
from tests.tiny import save_model

RELEASED = Path(__file__).parent / "1b3cc0c"


def released(name, **changes):
    """The run as it was recorded, and as it is described now."""
    old = json.loads((RELEASED / name / "checkpoint-2" / "run.json").read_text())
    new = copy.deepcopy(old)
    new["fixed"] |= changes
    return old, new


def test_every_mark_is_on_a_setting():
    keys = {f"{name}.{field.name}" for name, kind in marks.SECTIONS.items() for field in dataclasses.fields(kind)}
    assert {key for key in marks.MARKS if not key.endswith("*")} <= keys


def test_a_new_setting_is_compared_and_an_old_checkpoint_has_its_default(monkeypatch, tmp_path):
    later = dataclasses.make_dataclass("Later", [("noise", float, 0.0)], bases=(DataConfig,))
    monkeypatch.setitem(marks.SECTIONS, "data", later)
    assert not compare(*released("full", **marks.marked({"data": later()}, marks.Mark.FIXED)), tmp_path)
    changes = compare(*released("full", **marks.marked({"data": later(noise=0.5)}, marks.Mark.FIXED)), tmp_path)
    assert changes.fixed == ["data.noise was 0.0 and is now 0.5"]


def test_a_setting_that_the_release_did_not_record(tmp_path):
    old, new = released("full", **{"training.dataloader_drop_last": True})
    changes = compare(old, new, tmp_path)
    assert not changes.fixed  # so naming the checkpoint goes on
    assert changes.adjustable[0].startswith("training.dataloader_drop_last was false and is now true (")
    (tmp_path / "recipe.yaml").write_text("training: {dataloader_drop_last: true}")
    assert not compare(old, new, tmp_path)


def test_a_released_script_that_names_its_columns_resumes(tmp_path):
    columns = {"remove_unused_columns": False, "label_names": ["labels"], "length_column_name": "tokens"}
    assert not compare(*released("collated", **{f"training.{key}": columns[key] for key in columns}), tmp_path)


def test_a_config_field_of_a_later_transformers_is_no_change():
    class LaterConfig(LlamaConfig):
        new_field: int = 7

    def described(kind, **values):
        with torch.device("meta"):
            return describe_built(LlamaForCausalLM(kind(num_hidden_layers=1, **values)), None)

    assert described(LaterConfig) == described(LlamaConfig) != described(LlamaConfig, attention_dropout=0.1)
    assert described(LaterConfig) != described(LaterConfig, new_field=8)


def test_a_key_that_only_one_config_has(tmp_path):
    old, new = released("full")
    del old["fixed"]["the model's mlp_bias"], old["fixed"]["the model's rope_parameters"]
    old["fixed"]["the model's rope_theta"] = 10000.0
    assert not compare(old, new, tmp_path)
    new["fixed"]["the model's rope_parameters"] = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    assert [line.split(" was ")[0] for line in compare(old, new, tmp_path).fixed] == ["the model's rope_parameters"]


def test_recipes(tmp_path):
    recipe, out = write_recipe(tmp_path), tmp_path / "out"
    best = ["training.load_best_model_at_end=true", "training.save_strategy=epoch"]

    def work():
        run(recipe, out, stop_at=1)
        for override in ("training.dataloader_drop_last=true", "training.optim_args=amsgrad=false"):
            with pytest.raises(UserError, match=override.partition("=")[0]):
                run(recipe, out, override)
        free = ["data.on_bad_row=skip", "data.max_length=300"]
        run(recipe, out, *free, *best, "training.logging_steps=2", "training.full_determinism=true", stop_at=4)
        best.append("training.greater_is_better=true")
        with pytest.raises(UserError, match="greater_is_better was false and is now true"):
            run(recipe, out, *best)
        trainer = make(recipe, out, *best, "training.resume_from_checkpoint=checkpoint-4")
        trainer.run_to_end()
        assert trainer.state.best_global_step == 6  # and not 3, whose loss is greater

    run_ranks(0, work)


def test_scripts(tmp_path):
    base = save_model(tmp_path / "base")
    build = partial(drop_in, base, tmp_path / "out")
    rows = [{"input_ids": [n, 1], "labels": [n, 1]} for n in range(8)]

    def with_sgd(momentum):
        args = TrainingArguments(tmp_path / "sgd", max_steps=1, disable_tqdm=True)
        optimizer = (torch.optim.SGD, {"lr": 0.1, "momentum": momentum})
        model = AutoModelForCausalLM.from_pretrained(base)
        return FSDP2Trainer(model, args, train_dataset=rows, optimizer_cls_and_kwargs=optimizer)

    def work():
        stopped(build, 1, None)
        for name, value in {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0}.items():
            with pytest.raises(UserError, match=f"training.{name} was .* and is now {value}"):
                build(**{name: value}).train(resume_from_checkpoint=True)
        with pytest.raises(UserError, match=r'config was \{\} and is now \{"attention_dropout": 0.2\}'):
            build(noisy=True).train(resume_from_checkpoint=True)
        with_sgd(0.9).train()
        with pytest.raises(UserError, match="optimizer_cls_and_kwargs was"):
            with_sgd(0.5).train(resume_from_checkpoint=True)

    run_ranks(0, work)
