"""What the terminal and the trackers are told."""

import json
from importlib.metadata import version

import pytest
from transformers import TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.recipe.other_trainers import RENAMED
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny
from tests.checkpoint.runs import make, write_recipe
from tests.data.support import answers, assistant, call, prepare, refusal, result, text_of, user
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.packing=true", "Examples are always packed"),
        ("training.packing=true", "Examples are always packed"),
        ("data.max_samples=10", "Limit each source"),
        ("training.warmup_ratio=0.1", "training.warmup_steps takes a ratio too"),
        ("data.cutoff_len=10", "Here that is data.max_length."),
        ("sequence_len=10", "Here that is data.max_length."),
        ("data.gradient_accumulation_steps=2", "data.batch_size"),
        ("training.gradient_accumulation_steps=2", "data.batch_size"),
        ("lora.lora_rank=2", "Here that is lora.r."),
        ("base_model=m", "`hf-fsdp2 import`"),
    ],
)
def test_another_trainers_key_gets_our_equivalent(override, said):
    with pytest.raises(UserError) as caught:
        recipe = load_recipe("quickstart", [override])
        recipe.training_values(), recipe.peft_config()
    assert said in str(caught.value) and "Did you mean" not in str(caught.value)


def test_each_equivalent_is_a_key_of_ours():
    recipe = load_recipe("quickstart", ["lora.r=1"])
    sections = vars(recipe) | {"lora": recipe.peft_config(), "training": TrainingArguments}
    for section, key in (ours.split(".") for ours in RENAMED.values()):
        assert key in sections[section].__dataclass_fields__, key


def test_a_question_and_an_answer_need_no_columns():
    rows = [{"question": "6*7?", "answer": "42"}, {"id": 2, "Question": "1+1?", "Answer": 2, "system": "Be brief."}]
    examples = prepare(rows).train
    assert answers(examples) == ["42", "2"] and "user\n6*7?<|im_end|>" in text_of(examples[0])
    # Here the question may make no sense without the other column.
    assert "data.columns.output=answer" in refusal([rows[0] | {"context": "Tables."}])


def test_the_version_and_the_order_of_the_recipes(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"hf-fsdp2 {version('hf-fsdp2-trainer')}\n"
    assert cli.run(["recipes"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names[:3] == ["quickstart", "quickstart-dpo", "quickstart-vision"]


def test_dropped_tool_calls_are_the_last_thing_said(tmp_path, capfd):
    recipe = str(write_recipe(tmp_path))
    calling = [
        user("Rome?"),
        assistant("I'll look.", tool_calls=[call({"city": "Rome"})]),
        result("21"),
        assistant("21"),
    ]
    tiny.write_jsonl(tmp_path / "train.jsonl", [*tiny.chats(2), *[{"messages": calling}] * 3])
    for command, times in ((["inspect", recipe, "--limit", "0"], 1), (["train", recipe, "lora.r=2"], 2)):
        assert run_ranks(0, lambda command=command: cli.run(command)) == [0]
        out, err = capfd.readouterr()
        assert err.count("WARNING: the chat template drops tool calls") == times
        assert "train.jsonl: tool calls in 3 rows (first: line 3) of 5" in err and "model.chat_template" in err
        if times == 1:
            assert "Training: 5 examples" in out and "⟦" not in out
            assert err.rstrip().endswith("=====")
    assert f"hf-fsdp2 export {tmp_path / 'out'} {tmp_path / 'out'}-merged --merge" in err


def test_trackers_get_the_batch_that_is_used(tmp_path):
    class Tracker(TrainerCallback):
        """Reads the arguments as W&B, MLflow and TensorBoard do."""

        def on_train_begin(self, args, state, control, **_):
            self.seen = args.to_dict(), json.loads(args.to_json_string())

    def work():
        trainer = make(
            write_recipe(tmp_path), tmp_path / "out", "training.max_steps=1", callbacks=[tracker := Tracker()]
        )
        trainer.train()
        return tracker.seen, trainer.args.to_dict()

    ((seen, afterwards),) = run_ranks(0, work)
    for logged in seen:
        assert (logged["data_batch_size"], logged["data_micro_batch_tokens"]) == (4, 256)
        assert (logged["sharding_precision"], logged["learning_rate"]) == ("fp32", 1e-3)
        assert not {"per_device_train_batch_size", "gradient_accumulation_steps", "bf16"} & set(logged)
    assert "per_device_train_batch_size" in afterwards
