"""Tagged sets, scores of generated answers, and early stopping, in real runs."""

import json
import logging
import shlex
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.reporting import tables
from hf_fsdp2_trainer.reporting.logged_run import read_runs
from tests import tiny
from tests.checkpoint.runs import assert_same_run, finish, make, metrics, result, run, write_recipe
from tests.data.support import assistant, user
from tests.parts import part
from tests.ranks import run_ranks
from tests.weights.sharded import assert_same

SETS = "data.eval=[eval.jsonl, {path: sums.jsonl, tag: sums}, {path: talks.jsonl, tag: talks}]"
SUMS = [{"question": f"{number} + 1?", "answer": f"#### {number + 1}"} for number in range(3)]
TALKS = [{"messages": [user("a"), assistant("up"), user("b"), assistant("far")]}] * 2


@pytest.fixture
def recipe(tmp_path):
    tiny.write_jsonl(tmp_path / "sums.jsonl", SUMS)
    tiny.write_jsonl(tmp_path / "talks.jsonl", TALKS)
    (tmp_path / "checks.py").write_text("def size(answer, references):\n    return len(answer)\n")
    return write_recipe(tmp_path, num_hidden_layers=1)


def stock_loss(folder, pairs):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for question, answer in pairs:
        asked = tokenizer.encode(
            tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, tokenize=False)
        )
        ids = torch.tensor(asked + tokenizer.encode(f"{answer}<|im_end|>"))
        logits = model(ids[None]).logits[0, len(asked) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(asked) :], reduction="none").tolist()
    return sum(losses) / len(losses)


def test_sets_are_logged_apart_and_the_printed_commands_score_and_report(recipe, capfd, monkeypatch):
    out = recipe.parent / "my run"
    monkeypatch.chdir(recipe.parent / "base")  # the data and the metric are found beside the recipe
    asked = [
        SETS,
        "data.metrics=[last_number, 'checks:size']",
        "data.eval_generations=2",
        "training.num_train_epochs=1",
    ]
    assert run_ranks(2, lambda: cli.run(["train", str(recipe), f"training.output_dir={out}", *asked])) == [0, 0]
    untagged, sums, talks = metrics(out)[-3:]
    assert set(untagged) == {"step", "epoch", "eval_loss", "eval_size", "eval_generations"}
    assert "eval_talks_last_number" not in talks and "eval_talks_loss" in talks
    assert sums["eval_sums_loss"] == pytest.approx(stock_loss(out, [row.values() for row in SUMS]), rel=1e-5)
    answers = [each["answer"].strip() for each in sums["eval_generations"]]
    assert (sums["eval_sums_size"], sums["eval_sums_last_number"]) == (sum(map(len, answers)) / 2, 0)

    said = capfd.readouterr().err
    line = next(each for each in metrics(out) if each["step"] == 3)
    assert f"loss {line['loss']:.4f}  lr 0.001  grad norm {line['grad_norm']:.3g}  memory " in said
    assert f"eval_sums_loss {sums['eval_sums_loss']:.4f}  eval_sums_last_number 0.0000" in said
    report, evaluate = (shlex.split(each, comments=True)[1:] for each in said.splitlines() if "  hf-fsdp2 " in each)

    def work():
        return [cli.run([*evaluate, *more]) for more in (["data.metrics=[]"], [], ["data.eval_turns=all", "--json"])]

    assert run_ranks(1, work) == [[0, 0, 0]]
    first, second, latest = (tiny.read_jsonl(out / f"predictions{end}.jsonl") for end in ("-1", "-2", ""))
    assert (len(first), len(second), len(latest)) == (8, 8, 10) and "size" not in first[0]
    assert [(each["turn"], *each["references"]) for each in latest[-2:]] == [(1, "up"), (2, "far")]
    assert all(each["size"] == len(each["prediction"]) and each["model"] == str(out) for each in latest)
    scores = json.loads(capfd.readouterr().out)
    assert {tag: each["examples"] for tag, each in scores["sets"].items()} == {"sums": 3, "talks": 4}
    assert scores["sets"]["talks"]["size"] == sum(each["size"] for each in latest[-4:]) / 4
    assert (scores["examples"], scores["last_number"], scores["sets"]["talks"]["last_number"]) == (10, 0, None)

    assert cli.run(report) == 0
    page = (recipe.parent / "base" / "report.html").read_text()
    assert all(f"<figcaption>{key}<" in page for key in ("eval_sums_loss", "eval_talks_size", "Peak memory (GiB)"))
    assert tables.summary(read_runs([str(out)]))["Status"] == ["finished"]


def script(trainer, losses):
    """Set the loss of the set `sums` at each step."""

    def scripted(*args, loop=trainer.evaluation_loop, **kwargs):
        output = loop(*args, **kwargs)
        if "eval_sums_loss" in output.metrics:
            output.metrics["eval_sums_loss"] = losses[trainer.state.global_step]
        return output

    trainer.evaluation_loop = scripted


def test_early_stopping_gives_the_best_model_also_across_resumes(recipe, capfd):
    folder = recipe.parent
    # By step. Step 0 does not count, and step 5 gains less than the threshold that one run has.
    losses = [0.1, 3.0, 2.0, 2.5, 2.2, 1.99, 1.0, 1.5, 1.6, 1.7, 1.8, 1.9, 2.0]
    base = [SETS, "training.num_train_epochs=4", "training.metric_for_best_model=sums_loss"]
    each_step = [*base, "training.eval_steps=1", "training.eval_on_start=true", "early_stopping.patience=2"]

    def steps(name, *overrides, stop_at=None, dies=False):
        trainer = make(recipe, folder / name, *overrides)
        script(trainer, losses)
        if dies:  # between the last checkpoint and the result
            trainer.save_model = lambda: sys.exit(1)
            with pytest.raises(SystemExit):
                trainer.run_to_end()
        else:
            finish(trainer, stop_at)
        return trainer.state.global_step, trainer.state.best_global_step

    def work():
        logging.getLogger("transformers").addHandler(logging.StreamHandler())
        assert steps("whole", *each_step) == (4, 2)
        steps("resumed", *each_step, stop_at=3)
        assert steps("resumed", *each_step) == (4, 2)
        # The best model is saved although it falls between the run's own saves.
        assert steps("sparse", *each_step, "training.save_steps=3") == (4, 2)

        steps("patient", *each_step, stop_at=3)
        assert steps("patient", *each_step, "early_stopping.patience=3", "data.metrics=[valid_json]") == (9, 6)
        assert steps("threshold", *each_step, "early_stopping={patience: 3, threshold: 0.1}") == (5, 5)

        by_epoch = [*base, "training.save_strategy=epoch", "early_stopping.patience=1"]
        steps("killed", *by_epoch, dies=True)
        assert steps("killed", *by_epoch) == (9, 6)

        steps("added", SETS, "training.num_train_epochs=4", "training.eval_steps=1", stop_at=1)
        assert steps("added", *each_step) == (4, 2)

        steps("other data", *each_step, stop_at=2)
        other = "data.eval=[{path: talks.jsonl, tag: sums}]"
        steps("other data", *each_step, other, stop_at=4)
        assert steps("other data", *each_step, other) == (8, 6)

    run_ranks(1, work)
    assert_same_run(folder / "resumed", folder / "whole")
    assert_same(result(folder / "sparse"), result(folder / "whole"))
    assert cli.run(["export", str(folder / "whole" / "checkpoint-2"), str(folder / "best")]) == 0
    assert_same(result(folder / "whole"), result(folder / "best"))
    said = capfd.readouterr().err
    assert "after step 4: eval_sums_loss has not improved in 2 evaluations. Its best is 2.0000, at step 2." in said
    assert said.count("Only new evaluations count") == 1
    assert not any(word in said.lower() for word in ("warning", "disabled", "ignoring"))


def test_an_evaluation_after_the_run_stops_nothing_and_a_tag_may_end_in_an_underscore(recipe, capfd):
    sets = "data.eval=[eval.jsonl, {path: sums.jsonl, tag: sums}, {path: talks.jsonl, tag: sums_}]"
    asked = ["training.metric_for_best_model=sums_loss", "training.eval_steps=1", "early_stopping.patience=1"]

    def work():
        script(trainer := make(recipe, recipe.parent / "out", sets, *asked), [0, 1.0, 2.0])
        trainer.run_to_end()
        return {key for key in trainer.evaluate() if key.endswith("loss")}

    assert run_ranks(0, work) == [{"eval_loss", "eval_sums_loss", "eval_sums__loss"}]
    assert capfd.readouterr().err.count("Stopping early") == 1


def test_early_stopping_with_one_evaluation_is_warned_of(recipe, capfd):
    stream = ["data.streaming=true", "training.max_steps=2"]
    cases = [stream, ["training.num_train_epochs=1"], [*stream, "training.eval_steps=1"], []]

    def work():
        for overrides in cases:
            print("<case>", file=sys.stderr)
            assert cli.run(["prepare", str(recipe), "early_stopping={}", *overrides]) == 0

    run_ranks(0, work)
    said = capfd.readouterr().err.split("<case>")[1:]
    assert [each.count("early_stopping can't act") for each in said] == [1, 1, 0, 0]


def test_two_ranks_stop_together_on_a_metric_that_should_rise(recipe):
    asked = ["data.metrics=[exact_match]", "data.eval_generations=1", "training.metric_for_best_model=exact_match"]
    run_ranks(
        2, lambda: run(recipe, recipe.parent / "out", *asked, "training.eval_steps=1", "early_stopping.patience=1")
    )
    assert [line["eval_exact_match"] for line in metrics(recipe.parent / "out") if "eval_loss" in line] == [0, 0]


def test_pairs_log_the_names_that_are_offered_for_the_best_model(recipe):
    tiny.write_jsonl(
        recipe.parent / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "a", "rejected": "b"} for n in range(4)]
    )
    asked = ["objective=dpo", "data.train=pairs.jsonl", "data.eval={path: pairs.jsonl, tag: p}", "early_stopping={}"]

    def work():
        trainer = make(recipe, recipe.parent / "out", *asked, "training.metric_for_best_model=p_rewards/margins")
        trainer.run_to_end()
        return set(part(trainer, "feed").data.measures.measured_on), trainer.state.best_metric

    ((offered, best),) = run_ranks(0, work)
    lines = [line for line in metrics(recipe.parent / "out") if "eval_p_loss" in line]
    assert offered == lines[0].keys() - {"step", "epoch"}
    assert best == max(line["eval_p_rewards/margins"] for line in lines)


BAD_INPUT = {
    "data.eval=[{path: sums.jsonl, tag: a}, {path: talks.jsonl, tag: a}]": 'two sets have the tag "a"',
    "data.eval=[{path: sums.jsonl, tag: a b}]": "letters, digits",
    "data.train={path: sums.jsonl, tag: a}": "tag is for the sets in data.eval",
    "data.metrics=['nowhere:f']": "nowhere:f can't be imported",
    "data.metrics=['operator:abs'] | data.eval_generations=1": "the metric operator:abs raised TypeError",
    "data.eval={path: sums.jsonl, tag: a} | early_stopping.patience=1": "never measured. Use one of: eval_a_loss",
    "data.metrics=[exact_match] | training.metric_for_best_model=exact_match": "data.eval_generations",
    "data.metrics=[last_number] | data.eval_generations=1 | training.metric_for_best_model=last_number": "never meas",
    "early_stopping.patience=0": "early_stopping.patience: Input should be greater than 0",
    "early_stopping.wait=1": "no key early_stopping.wait",
    "early_stopping=3": "early_stopping is a section",
    "early_stopping={} | data.eval=null": "early_stopping needs evaluations",
}


def test_bad_input_is_refused_before_weights_load(recipe, capfd):
    (recipe.parent / "base" / "model.safetensors").unlink()
    cases = [(command, overrides) for overrides in BAD_INPUT for command in ("train", "inspect")]

    def work():
        for command, overrides in cases:
            print("<case>", file=sys.stderr)
            assert cli.run([command, str(recipe), *overrides.split(" | ")]) == 2, (command, overrides)

    run_ranks(0, work)
    for (_, overrides), said in zip(cases, capfd.readouterr().err.split("<case>")[1:], strict=True):
        assert said.count("error:") == 1 and BAD_INPUT[overrides] in said, said
