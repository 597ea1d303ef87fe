"""What is on disk gives the trained model's logits, whatever a script did to its weights."""

import errno
import json
import os
import random
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, set_seed

from hf_fsdp2_trainer import ModelConfig, ShardingConfig
from hf_fsdp2_trainer.checkpoint.format import WEIGHTS, Checkpoint
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from hf_fsdp2_trainer.weights.stored import flush_folder
from tests import tiny
from tests.checkpoint.runs import result, run, write_recipe
from tests.ranks import run_ranks
from tests.weights.sharded import assert_same
from tests.weights.trained import ROWS, assert_on_disk, exported, load, logits, reloaded, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


def lora(**settings):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)


def finished(trainer, **options):
    trainer.train(**options)
    trainer.save_model()
    return logits(trainer.model)


class TakeTurns(TrainerCallback):
    """One layer learns in steps 1 and 2, and the other after."""

    def on_step_begin(self, args, state, control, model=None, **_):
        for index, layer in enumerate(model.model.layers):
            layer.requires_grad_(index == state.global_step // 2)


def test_frozen_weights_that_a_script_has_changed(base, tmp_path):
    def edited():
        model = load(base)
        table = model.get_input_embeddings().weight.requires_grad_(False)
        table[[64, 257]] = table[[257, 64]]
        return model

    def edited_late(out):
        trainer = trainer_for(str(base), out, peft_config=lora())
        trainer.model.get_base_model().model.norm.weight.data.mul_(1.5)
        return trainer

    def with_norms(out):
        model = get_peft_model(load(base), lora())
        model.get_base_model().model.norm.requires_grad_()
        return trainer_for(model, out)

    makers = {
        "edited": lambda out: trainer_for(edited(), out),
        "edited-lora": lambda out: trainer_for(edited(), out, peft_config=lora()),
        "edited-late": edited_late,
        "norms": with_norms,
        "untouched": lambda out: trainer_for(load(base), out, peft_config=lora()),
    }

    def work():
        trained = {name: finished(make(tmp_path / name)) for name, make in makers.items()}
        further = trainer_for(str(tmp_path / "edited-lora"), tmp_path / "further")
        torch.testing.assert_close(logits(further.model), trained["edited-lora"])
        return trained | {"further": finished(further)}

    for name, trained in run_ranks(2, work)[0].items():
        assert_on_disk(trained, tmp_path / name, base)
    assert all("lora_" in name for name in Checkpoint(tmp_path / "untouched/checkpoint-3").tensors(WEIGHTS))
    assert all("lora_" in name for name in result(tmp_path / "untouched"))


def test_layers_that_take_turns(base, tmp_path):
    def make(out, **args):
        model = load(base)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        model.model.layers.requires_grad_(False)
        options = {"callbacks": [TakeTurns()], "optimizers": (optimizer, None), "eval_dataset": ROWS}
        return trainer_for(model, tmp_path / out, args={"max_steps": 4, "save_steps": 1, **args}, **options)

    def work():
        whole = finished(make("whole"))
        assert finished(make("resumed"), resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3")).equal(whole)
        worst = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
        return whole, finished(make("best", eval_strategy="steps", eval_steps=1, **worst))

    whole, best = run_ranks(2, work)[0]
    assert_on_disk(whole, tmp_path / "whole", base, step=4)
    assert_on_disk(best, tmp_path / "best", base, step=1)


def test_a_model_whose_load_failed_is_never_saved(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    (tmp_path / "out/checkpoint-1").mkdir(parents=True)  # so the weights are not read at once

    def work():
        trainer = trainer_for(str(copy), tmp_path / "out")
        (copy / "model.safetensors").write_bytes(b"cut")
        with pytest.raises(UserError, match="can't be read"):
            trainer.evaluate(ROWS)
        for use in (trainer.save_model, lambda: logits(trainer.model)):
            with pytest.raises(Failure, match="loading them failed"):
                use()

    run_ranks(0, work)
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_the_options_of_save_pretrained(base, tmp_path):
    def work():
        model = get_peft_model(load(base), lora(init_lora_weights="pissa", rank_pattern={"1.self_attn.q_proj": 2}))
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(tmp_path / f"start-{os.environ['RANK']}")
        trainer_for(model, tmp_path / "run").train()
        model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=tmp_path / "start-0")
        model.save_pretrained(tmp_path / "embeddings", save_embedding_layers=True, selected_adapters=["default"])
        with pytest.raises(UserError, match="is saved in"):
            model.save_pretrained(tmp_path / "no-start", path_initial_model_for_weight_conversion=tmp_path / "none")
        full = load(base)
        trainer_for(full, tmp_path / "full").train()
        full.save_pretrained(tmp_path / "split", max_shard_size="50KB", state_dict=full.state_dict(), variant=None)
        with pytest.raises(UserError, match="can't follow variant"):
            full.save_pretrained(tmp_path / "variant", variant="fp32")
        return {("converted", "embeddings", "no-start"): logits(model), ("split", "variant"): logits(full)}

    for names, trained in run_ranks(2, work)[0].items():
        for name in names:
            torch.testing.assert_close(logits(reloaded(tmp_path / name, base)), trained, atol=2e-5, rtol=0)
    assert all("lora_" in key for key in result(tmp_path / "converted"))
    assert any("embed_tokens" in key for key in result(tmp_path / "embeddings"))
    assert len(list((tmp_path / "split").glob("*.safetensors"))) > 1


@pytest.mark.parametrize(
    ("value", "options", "said"),
    [
        (torch.nan, {}, "not finite"),
        (torch.inf, {"merge": True}, "not finite"),
        (1e6, {"dtype": "float16"}, "too large"),
        (1e9, {"dtype": "float16", "merge": True}, "too large"),
    ],
)
def test_an_export_writes_no_weight_that_is_not_finite(base, tmp_path, value, options, said):
    get_peft_model(load(base), lora()).save_pretrained(tmp_path / "adapter")
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    tensors[max(tensors)][0, 0] = value
    save_file(tensors, file)
    with pytest.raises(Failure, match=said):
        exported(tmp_path / "adapter", tmp_path / "out", **options)
    assert not list((tmp_path / "out").rglob("*.*"))


def test_damage_after_a_run_is_noticed(tmp_path, capfd):
    recipe = write_recipe(tmp_path)
    cut = ["model.safetensors", "tokenizer.json"]
    versions = [7, 0, "1", None]

    def work():
        run(recipe, tmp_path / "whole", "training.save_steps=3", "training.save_strategy=steps")
        for number, damage in enumerate([*cut, *versions]):
            out = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
            if damage in cut:
                os.truncate(out / damage, 1000)
            else:
                manifest = json.loads((file := out / "checkpoint-6/manifest.json").read_text())
                file.write_text(json.dumps(manifest | {"format_version": damage}))
                (out / "model.safetensors").unlink()
            assert run(recipe, out, "training.save_steps=3", "training.save_strategy=steps")
            assert_same(result(out), result(tmp_path / "whole"))
            assert (out / "tokenizer.json").read_bytes() == (tmp_path / "whole/tokenizer.json").read_bytes()

    run_ranks(0, work)
    said = " ".join("".join(capfd.readouterr()).split())
    assert said.count("the finished model is damaged") == len(cut)
    assert said.count("says format version") == len(versions)


def test_a_folder_that_can_not_be_flushed(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    number = errno.EINVAL
    flush_folder(tmp_path)
    number = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        flush_folder(tmp_path)


@pytest.mark.parametrize("bare", [False, True])
def test_a_config_that_holds_infinity(tmp_path, bare):
    recipe = write_recipe(tmp_path, family="mamba2", num_heads=8, n_groups=1, state_size=8, chunk_size=16)
    config = json.loads((file := tmp_path / "base/config.json").read_text())
    if bare:  # as transformers 4 wrote it
        file.write_text(json.dumps(config | {"time_step_limit": [0.0, float("inf")]}))
    assert "Infinity" in file.read_text()
    run_ranks(
        0, lambda: run(recipe, tmp_path / "out", "training.max_steps=1", *["model.config.use_cache=false"] * (not bare))
    )
    for folder in (tmp_path / "out", exported(tmp_path / "out/checkpoint-1", tmp_path / "exported")):
        assert list(load(folder).config.time_step_limit) == [0.0, float("inf")]


def draw_run(draw):
    adapter = {
        "target_modules": ["q_proj", *draw.sample(["embed_tokens", "lm_head", "down_proj"], draw.randint(0, 2))],
        "modules_to_save": draw.choice([None, None, ["norm"], ["lm_head"], ["embed_tokens"]]),
        "trainable_token_indices": draw.choice([None, None, None, [64, 258]]),
        "init_lora_weights": draw.choice([True, True, False, "gaussian", "olora"]),
        **{key: draw.random() < 0.3 for key in ("ensure_weight_tying", "use_dora", "use_rslora")},
    }
    return {
        "adapter": adapter if draw.random() < 0.75 else None,
        "precision": draw.choice(["fp32", "fp32", "mixed", "bf16"]),
        **{key: draw.random() < 0.5 for key in ("tied", "packed", "by_name", "frozen", "edited")},
    }


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_any_mix_of_options_is_saved_as_trained_or_refused(tmp_path, seed):
    draw = random.Random(seed)
    runs = [draw_run(draw) for _ in range(8)]
    # No row of zeros for padding: DoRA divides by each row's norm.
    bases = [
        tiny.save_model(tmp_path / f"b{tied}", tie_word_embeddings=tied, pad_token_id=None) for tied in (False, True)
    ]
    for folder in bases:  # values that bf16 holds, so that frozen weights are the same in every precision
        load(folder).bfloat16().float().save_pretrained(folder)

    def one(out, adapter, precision, tied, packed, by_name, frozen, edited):
        model = ModelConfig(str(bases[tied]), freeze=["embeddings"] * frozen) if by_name else load(bases[tied])
        if not by_name:
            model.get_input_embeddings().weight.requires_grad_(not frozen).data[257] *= 1 + edited
        set_seed(0)
        try:
            options = {"peft_config": adapter and lora(**adapter), "sharding": ShardingConfig(precision=precision)}
            trainer = trainer_for(model, out, packed=packed, **options)
        except UserError:
            return None
        return finished(trainer)

    def work():
        return [one(tmp_path / str(number), **settings) for number, settings in enumerate(runs)]

    results = run_ranks([2, 1, 3, 4][seed % 4], work)[0]
    assert any(trained is not None for trained in results)
    for number, (settings, trained) in enumerate(zip(runs, results, strict=True)):
        print(settings)
        if trained is not None:
            # Logits that were computed in bf16 are about 1% off.
            atol = 1e-4 if settings["precision"] == "fp32" else 0.04 * trained.abs().max()
            assert_on_disk(trained, tmp_path / str(number), bases[settings["tied"]], atol=atol)
