"""Recipes with an objective, through the commands."""

import json
import math

import pytest
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.commands import evaluate, export, inspect, prepare
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.recipe.objective_config import ObjectiveConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny, tiny_vision
from tests.checkpoint.runs import result, run
from tests.planning.commands import plan_json
from tests.ranks import Ranks, run_ranks
from tests.weights.sharded import assert_same

ROWS = [{"question": f"{number} + 1?", "chosen": f"It is {number + 1}", "rejected": "It is red"} for number in range(4)]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    tiny.save_model(folder / "model")
    tiny.write_jsonl(folder / "pairs.jsonl", ROWS)
    (folder / "recipe.yaml").write_text(f"""
model: {{name: model}}
objective: dpo
data: {{train: pairs.jsonl, max_length: 64, batch_size: 2}}
training: {{output_dir: {folder / "out"}}}
""")
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ([], ObjectiveConfig("dpo", 0.1)),
        (["objective.beta=0.3", "objective.loss=IPO"], ObjectiveConfig("dpo", 0.3, "ipo")),
        (["objective=SimPO"], ObjectiveConfig("simpo", 2, margin=0.5)),
        (["objective={name: simpo, margin: 0}"], ObjectiveConfig("simpo", 2, margin=0)),
        (["objective.name=orpo"], ObjectiveConfig("orpo", 0.1)),
        (["objective=null"], ObjectiveConfig("sft")),
    ],
)
def test_an_objective_is_a_name_or_a_section(recipe, overrides, wanted):
    loaded = load_recipe(recipe, overrides)
    assert loaded.objective == wanted
    assert loaded.training["learning_rate"] == (1e-6 if wanted.pairs else 1e-5)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["objective.margin=1"], "dpo does not use margin. Remove it, or set objective.name to simpo"),
        (["objective=simpo", "objective.reference=model"], "simpo does not use reference"),
        (["objective=simpo", "objective.loss=hinge"], "simpo does not use loss"),
        (["objective=orpo", "objective.sft_weight=1"], "orpo does not use sft_weight"),
        (["objective=sft", "objective.beta=0.1"], "sft does not use beta"),
        (["objective=kto"], "objective.name: Input should be 'sft', 'dpo', 'simpo' or 'orpo'"),
        (["objective.beta=0"], "objective.beta: Input should be greater than 0"),
        (["objective.sft_weight=.nan"], "objective.sft_weight: Input should be a finite number"),
        (["objective.betta=1"], "Did you mean objective.beta"),
        (["training.beta=1"], "Did you mean objective.beta"),
        (["data.train_on=all"], "scores only the last answer"),
    ],
)
def test_what_an_objective_cannot_use_is_refused(recipe, overrides, said):
    with pytest.raises(UserError, match=said):
        load_recipe(recipe, overrides).training_values()


def test_inspect_shows_the_prompt_and_both_answers(recipe, capfd):
    run_ranks(0, lambda: inspect.run(load_recipe(recipe), limit=1))
    page = capfd.readouterr().out
    prompt = "prompt: <|im_start|>user\n0 + 1?<|im_end|>\n<|im_start|>assistant\n"
    assert f"{prompt}\nchosen: ⟦It is 1<|im_end|>⟧\nrejected: ⟦It is red<|im_end|>⟧\n" in page
    assert "Steps: 2 of 2 pairs each" in page
    run_ranks(0, lambda: inspect.run(load_recipe(recipe), json=True))
    records = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    for record, row in zip(records, ROWS, strict=True):
        for side in ("chosen", "rejected"):
            scored = [label for label in record[side]["labels"] if label != -100]
            assert tiny.byte_tokenizer().decode(scored) == f"{row[side]}<|im_end|>"


def test_prepare_checks_the_reference_and_the_images(recipe, tmp_path):
    other = tiny.save_model(tmp_path / "other")
    tiny.byte_tokenizer(["<|tool|>"]).save_pretrained(other)
    seeing = tiny_vision.save_vision_model(tmp_path / "seeing")
    tiny_vision.picture().save(tmp_path / "a.png")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"image": "a.png"} for row in ROWS])

    def work():
        with pytest.raises(UserError, match="has another tokenizer"):
            prepare.run(load_recipe(recipe, [f"objective.reference={other}"]))
        with pytest.raises(UserError, match=r"line 1: the pair, with its prompt counted twice, has 68 tokens"):
            prepare.run(load_recipe(recipe, ["data.micro_batch_tokens=64"]))
        settings = [f"model.name={seeing}", f"objective.reference={seeing}", f"data.train={rows}"]
        return prepare.run(load_recipe(recipe, settings))

    assert run_ranks(0, work) == [0]


def test_a_run_exports_and_evaluates(recipe, tmp_path):
    def work():
        run(recipe, tmp_path / "out", "training.learning_rate=1e-2")
        held_out = f"data.eval={recipe.parent / 'pairs.jsonl'}"
        evaluate.run(
            load_recipe(recipe, [f"model.name={tmp_path / 'out'}", held_out, f"training.output_dir={tmp_path}"])
        )

    run_ranks(0, work)
    run_ranks(0, lambda: export.run(str(tmp_path / "out" / "checkpoint-2"), str(tmp_path / "exported")))
    assert_same(result(tmp_path / "exported"), result(tmp_path / "out"))
    before, after = (AutoModelForCausalLM.from_pretrained(each) for each in (recipe.parent / "model", tmp_path / "out"))
    assert not before.lm_head.weight.equal(after.lm_head.weight)
    predictions = tiny.read_jsonl(tmp_path / "predictions.jsonl")
    assert [line["references"] for line in predictions] == [[row["chosen"]] for row in ROWS]


@pytest.mark.slow
def test_the_plan_counts_pairs_and_the_reference(recipe, tmp_path):
    large = tiny.save_model(tmp_path / "large", hidden_size=256, intermediate_size=2048, num_hidden_layers=3)
    machine = [recipe, "hardware.gpus=2", "hardware.memory=16GiB", "hardware.gpu=H100"]
    dpo, simpo, other = (
        plan_json(*map(str, machine), override)
        for override in ("objective=dpo", "objective=simpo", f"objective.reference={large}")
    )
    assert dpo["estimate"]["tokens_per_second"] * dpo["estimate"]["step_seconds"] == pytest.approx(2 * 2 * 64)
    assert 0.1 < dpo["estimate"]["reference_seconds"] / dpo["estimate"]["step_seconds"] < 0.5
    assert "reference_seconds" not in simpo["estimate"]
    assert simpo["peak_bytes"] == pytest.approx(dpo["peak_bytes"], rel=0.01)
    # The larger reference decides the peak, in bf16 and with nothing of the policy beside it.
    weights = AutoModelForCausalLM.from_pretrained(large).num_parameters()
    assert other["peak_bytes"] > dpo["peak_bytes"]
    assert (other["breakdown"]["weights"], other["breakdown"]["optimizer"]) == (pytest.approx(weights, rel=0.01), 0)


@pytest.mark.slow
def test_the_quickstart_learns_held_out_pairs(tmp_path):
    command = ["train", "quickstart-dpo", f"training.output_dir={tmp_path}"]
    assert Ranks(2, lambda: cli.run(command)).results(timeout=900) == [0, 0]
    before, *_, after = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert (before["eval_rewards/margins"], before["eval_loss"]) == (0, pytest.approx(math.log(2)))
    assert after["eval_rewards/accuracies"] > 0.8
