"""Preference tuning beside mixes, tagged sets, adapters and files that come and go."""

import json

import pytest
from peft import LoraConfig

from hf_fsdp2_trainer.data.media import images
from hf_fsdp2_trainer.data.types import BadRow
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import pair_reference, tiny, tiny_vision
from tests.checkpoint.runs import assert_close_run, metrics, run, write_recipe
from tests.ranks import run_ranks
from tests.trainer.test_preference import DPO, ROWS, assert_close, lines_of, plain, trainer_for, vision_pairs


@pytest.fixture
def recipe(tmp_path):
    path = write_recipe(tmp_path)
    tiny.write_jsonl(tmp_path / "train.jsonl", ROWS)
    tiny.write_jsonl(tmp_path / "eval.jsonl", pair_reference.pairs(3, seed=1))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"objective": "dpo"}))
    return path


def test_a_mix_with_tagged_sets_resumes_in_a_context_group(recipe, tmp_path):
    few, held_out = tiny.write_jsonl(tmp_path / "few.jsonl", pair_reference.pairs(2, seed=5)), tmp_path / "eval.jsonl"
    train = [{"path": str(few), "weight": 3}, str(tmp_path / "train.jsonl")]
    sets = [{"path": str(few), "tag": "seen"}, {"path": str(held_out), "tag": "new"}]
    settings = [f"data.train={json.dumps(train)}", f"data.eval={json.dumps(sets)}", "training.adam_epsilon=1e-4"]
    settings += ["training.metric_for_best_model=new_rewards/accuracies"]

    def alone():
        run(recipe, tmp_path / "whole", *settings)
        run(recipe, tmp_path / "stopped", *settings, stop_at=2)
        rows, base = tiny.read_jsonl(held_out), tmp_path / "base"
        return pair_reference.step(plain(tmp_path / "whole"), plain(base), tiny.byte_tokenizer(), rows, **DPO)

    (wanted,) = run_ranks(1, alone)
    assert_close([line for line in metrics(tmp_path / "whole") if "eval_new_loss" in line][-1], wanted, "eval_new_")
    run_ranks(2, lambda: run(recipe, tmp_path / "stopped", *settings, "sharding.context_parallel=2"))
    assert_close_run(tmp_path / "stopped", tmp_path / "whole", 1e-3)


def test_a_pair_that_only_the_reference_could_not_read_stays_out(tmp_path):
    folder, good = tiny_vision.save_vision_model(tmp_path / "model"), vision_pairs(tmp_path, video=False)[:1]
    tiny_vision.picture().save(tmp_path / "away.png")
    question = tiny_vision.row(("image", str(tmp_path / "away.png")), "What?")["messages"][0]
    rows = [{side: [question, chat[1]] for side, chat in good[0].items()}, *good * 21]

    def work():
        load, faults = images.load, [BadRow("away.png can't be read.")]

        def fails_once(source, name):
            if name.endswith("away.png") and faults:
                raise faults.pop()
            return load(source, name)

        data = {"on_bad_row": "skip", "max_length": 1024, "batch_size": 22}
        trainer = trainer_for(folder, tmp_path / "out", DPO, rows, data=data)
        images.load = fails_once
        trainer.train()
        assert not faults
        return lines_of(trainer)

    ((line,),) = run_ranks(1, work)
    assert (line["examples"], line["loss"]) == (21, pytest.approx(0.693147))


def test_a_run_from_another_adapter_is_another_run(recipe, tmp_path):
    """Its reference is the adapter, and so it can neither go on from the first run, nor be called finished."""

    def save_adapter():
        plain(tmp_path / "base", LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")

    def work():
        settings = f"model.name={tmp_path / 'adapter'}", "training.max_steps=1"
        save_adapter()
        assert run(recipe, tmp_path / "out", *settings)
        assert not run(recipe, tmp_path / "out", *settings)
        save_adapter()
        with pytest.raises(UserError, match=r"the adapter in model\.name was"):
            run(recipe, tmp_path / "out", *settings)

    run_ranks(0, work)


def test_the_models_own_block_classes_are_not_asked_of_another_kind_of_reference(recipe, tmp_path):
    other = tiny.save_model(tmp_path / "other", "mistral", intermediate_size=48)
    settings = [f"objective.reference={other}", "sharding.blocks=[LlamaDecoderLayer]", "training.max_steps=1"]

    def work():
        assert Job.of(load_recipe(recipe, settings)).of_reference().sharding.blocks is None
        run(recipe, tmp_path / "out", *settings, "data.shuffle=false", "data.eval=null")
        return pair_reference.step(plain(tmp_path / "base"), plain(other), tiny.byte_tokenizer(), ROWS[:4], **DPO)

    (wanted,) = run_ranks(0, work)
    assert_close(metrics(tmp_path / "out")[0], wanted)


def test_an_adapter_that_acts_only_in_training_mode_is_refused(tmp_path):
    folder, sharding = tiny.save_model(tmp_path / "model"), {"activation_checkpointing": "none"}
    variants = {"velora_config": {"init_type": "random", "num_groups": 4}, "monteclora_config": {"num_samples": 2}}

    def work():
        for key, value in variants.items():
            with pytest.raises(UserError, match=f"{key} acts only in training mode"):
                trainer_for(folder, tmp_path / "out", DPO, sharding=sharding, peft_config=LoraConfig(**{key: value}))

    run_ranks(0, work)


@pytest.mark.parametrize("name", ["llama-70b-dpo-1node", "llama-70b-dpo-lora"])
def test_another_objective_in_a_recipe_gets_its_own_defaults(name):
    assert load_recipe(name, ["objective.name=simpo"]).objective.beta == 2
    assert not load_recipe(name, ["objective.name=sft"]).objective.pairs
