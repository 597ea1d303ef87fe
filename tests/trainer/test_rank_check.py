"""Ranks that were given different things stop before the first step, and say what differs and where."""

import gc
import json
import os
import shutil

import datasets
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ObjectiveConfig
from hf_fsdp2_trainer.runtime import devices, ranks
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.trainer import rank_check
from hf_fsdp2_trainer.weights.stored import held
from tests.checkpoint.runs import make, write_recipe
from tests.ranks import run_ranks
from tests.tiny import chats, save_model, write_jsonl


def is_second():
    return os.environ["RANK"] == "1"


def edited_copy(base, to, *, weight=None, **config):
    shutil.copytree(base, to)
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | config))
    if weight:
        tensors = load_file(to / "model.safetensors")
        tensors[weight][3, 5] += 1
        save_file(tensors, to / "model.safetensors", {"format": "pt"})
    return to


def test_recipes_that_differ(tmp_path, monkeypatch):
    recipe, base = write_recipe(tmp_path), tmp_path / "base"
    weight = "model.layers.1.mlp.up_proj.weight"
    other_rows = write_jsonl(tmp_path / "other.jsonl", chats(11, seed=5))
    cases = {
        "training.learning_rate=0.5": "training.learning_rate is 0.5 there, and 0.001 on rank 0",
        "training.seed=1": "training.seed is 1 there, and 42 on rank 0",
        "training.save_steps=2": "training.save_steps is 2 there",
        "sharding.replicas=2": "sharding.replicas is 2 there, and 1 on rank 0",
        "data.batch_size=5": "data.batch_size is 5 there, and 4 on rank 0",
        "data.max_length=99": "data.max_length is 99 there",
        "lora.r=2": "lora.r is 2 there, and null on rank 0|and \\d+ more",
        "save_every_minutes=1": "save_every_minutes is 1.0 there",
        f"data.train={other_rows}": "data.train: .*other.jsonl has other contents there than .*train.jsonl",
        "data.train=someone/else": "data.train is someone/else there",
        f"model.name={edited_copy(base, tmp_path / 'a', weight=weight)}": f"the weight {weight}: .*/a has other",
        f"model.name={edited_copy(base, tmp_path / 'b', rms_norm_eps=0.1)}": "the model's rms_norm_eps is 0.1 there",
    }
    for node in "01":  # one relative path, and other files behind it
        (tmp_path / node).mkdir()
        edited_copy(base, tmp_path / node / "model", weight=weight * (node == "1"))
        write_jsonl(tmp_path / node / "rows.jsonl", chats(11, seed=int(node)))
    same = [
        f"model.name={edited_copy(base, tmp_path / 'copy')}",
        f"data.train={shutil.copy(tmp_path / 'train.jsonl', tmp_path / 'copy.jsonl')}",
        f"data.cache_dir={tmp_path / 'cache'}",
        "training.run_name=second",
        "training.log_level=error",
    ]

    def refused(said, *overrides):
        with pytest.raises(UserError, match=f"(?s)rank 1, on .*, differs from rank 0:.*({said})"):
            make(recipe, tmp_path / "out", *overrides)

    def work():
        for override, said in cases.items():
            refused(said, *[override] * is_second())
        os.chdir(tmp_path / os.environ["RANK"])
        refused(f"the weight {weight}", "model.name=model")
        refused("data.train: rows.jsonl has other contents there", "data.train=rows.jsonl")
        resuming = make(recipe, tmp_path / "out", *["training.resume_from_checkpoint=checkpoint-2"] * is_second())
        with pytest.raises(UserError, match="resume_from_checkpoint is checkpoint-2 there, and false on rank 0"):
            resuming.run_to_end()
        with pytest.raises(UserError, match=f"the weight {weight}"):
            pairs, dpo = [{"prompt": "Q", "chosen": "A", "rejected": "B"}], ObjectiveConfig("dpo", reference="model")
            args = TrainingArguments(tmp_path / "out")
            FSDP2Trainer(str(base), args, train_dataset=pairs, data=DataConfig(), objective=dpo)
        with monkeypatch.context() as patch:
            patch.setattr(rank_check, "_version", lambda name: "1" + ".1" * (name == "peft" and is_second()))
            refused("the version of peft is 1.1 there, and 1 on rank 0")
        return make(recipe, tmp_path / "out", "training.max_steps=1", *same * is_second()).train().global_step

    assert run_ranks(2, work) == [1, 1]


def test_scripts_that_differ(tmp_path):
    base = save_model(tmp_path / "base")
    rows = [{"input_ids": [n, 1, 2], "labels": [n, 1, 2]} for n in range(8)]

    def build(train=rows, evaluated=rows, frozen=False, **config):
        gc.freeze()
        model = AutoModelForCausalLM.from_pretrained(base, **config)
        model.lm_head.requires_grad_(not frozen)
        args = TrainingArguments(tmp_path / "out", max_steps=1, save_strategy="no", disable_tqdm=True)
        return FSDP2Trainer(model, args, train_dataset=train, eval_dataset=evaluated)

    def work():
        second = is_second()
        for said, options in {
            "the hash of a sample of train_dataset": {"train": rows[::-1]},
            "the rows in train_dataset is 7 there, and 8": {"train": rows[:7]},
            "the trained weights": {"frozen": True},
            "attention_dropout": {"attention_dropout": 0.5},
        }.items():
            with pytest.raises(UserError, match=said):
                build(**options if second else {}).train()
        with pytest.raises(UserError, match="the rows in eval_dataset is 3 there"):
            build(evaluated=rows[:3] if second else rows).evaluate()
        with pytest.raises(UserError, match="the hash of a sample of train_dataset"):
            args = TrainingArguments(tmp_path / "out")
            FSDP2Trainer(str(base), args, train_dataset=chats(4, seed=ranks.rank()), data=DataConfig())
        late = build()
        late.args.learning_rate *= 1 + second
        with pytest.raises(UserError, match=r"training\.learning_rate"):
            late.train()
        with pytest.raises(UserError, match="resume_from_checkpoint is true there, and false"):
            build().train(resume_from_checkpoint=second)

    run_ranks(2, work)


def test_rows_are_compared_whatever_they_hold():
    def with_images(*texts):
        damaged = [[{"bytes": b"no image", "path": f"/node{ranks.rank()}/a.png"}]] * len(texts)
        kinds = datasets.Features(text=datasets.Value("string"), images=[datasets.Image()])
        return datasets.Dataset.from_dict({"text": texts, "images": damaged}).cast(kinds)

    def work():
        devices.start()
        endless = []
        endless.append(endless)
        pixels = torch.zeros(3, 2000, 2000)
        odd = [{"text": endless, "notes": {(1, 2): {1, "a"}}, "pixels": pixels}, None]
        rank_check.compare_rows(train_dataset=with_images("a", "b"), eval_dataset=odd)
        for rows in (with_images("a", str(is_second())), [{"pixels": pixels + is_second()}], [(1, is_second())]):
            with pytest.raises(UserError, match="the hash of a sample of train_dataset"):
                rank_check.compare_rows(train_dataset=rows)

    run_ranks(2, work)


def test_a_large_weight_is_sampled_at_both_ends_and_the_middle():
    values, read = torch.zeros(3000, 8), []
    tensor = held(values)
    watched = type(tensor)(tensor.shape, tensor.dtype, lambda *rows: read.append(rows) or tensor.read(*rows))
    seen = {rank_check._tensor_digest(watched, 960)}
    assert sum(stop - start for start, stop in read) * 32 == 960
    for row in (0, 1500, 2999):
        values[row, 7] = 1
        seen.add(rank_check._tensor_digest(watched, 960))
    assert len(seen) == 4
