import json

import pytest

from hf_fsdp2_trainer.commands import inspect, prepare
from hf_fsdp2_trainer.data import workers
from hf_fsdp2_trainer.errors import UserError
from hf_fsdp2_trainer.recipe import load_recipe
from tests.data.support import TOKENIZER, assistant, user
from tests.tiny import chats, save_model, write_jsonl
from tests.tiny_vision import mixed_rows, save_vision_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def recipe(folder, model, rows, *overrides, name="train.jsonl"):
    write_jsonl(folder / name, rows)
    sections = {"model": {"name": str(model)}, "data": {"train": name}, "training": {"output_dir": "out"}}
    (folder / "recipe.yaml").write_text(json.dumps(sections))
    return load_recipe(folder / "recipe.yaml", list(overrides))


def test_inspect_json_lists_what_training_would_use(model, tmp_path, capsys):
    rows = [*chats(2), {"messages": [user("no answer")]}, {"bad": 1}, *chats(20, seed=1)]
    skipping = recipe(tmp_path, model, rows, "data.on_bad_row=skip")
    assert inspect.run(skipping, json=True) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["row"] for line in lines] == [0, 1, *range(4, 24)]
    ids = TOKENIZER.apply_chat_template(rows[0]["messages"])["input_ids"]
    answer = len(rows[0]["messages"][1]["content"]) + 1
    labels = [-100] * (len(ids) - answer - 1) + ids[-answer - 1 : -1] + [-100]
    assert lines[0] == {"row": 0, "input_ids": ids, "labels": labels, "images": 0, "videos": 0}
    inspect.run(skipping, json=True, limit=3)
    assert len(capsys.readouterr().out.splitlines()) == 3


def test_inspect_shows_labels_counts_and_every_bad_row(model, tmp_path, capsys):
    first = {"messages": [user("[bold]Q[/red]\x1b[2J"), assistant("A :smile:")]}
    rows = [first, {"prompt": "Q", "completion": "A" * 200}, *chats(8), *[{"bad": 1}] * 12]
    overrides = ["data.batch_size=4", "data.max_length=150", "training.num_train_epochs=2"]
    with pytest.raises(UserError, match="line 11"):
        inspect.run(recipe(tmp_path, model, rows, *overrides, name="[red]train.jsonl"))
    page = capsys.readouterr().out
    assert "[bold]Q[/red]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦A :smile:<|im_end|>⟧\n" in page
    assert "[red]train.jsonl: 22 rows; format: messages (9), prompt and completion (1)" in page
    assert "Training: 10 examples" in page and "Steps: 6 of 4 examples each" in page
    assert "cuts 1 row (first: line 2) short" in page and "longest 150" in page
    assert all(f"line {line}: no known format" in page for line in range(11, 23))


def test_inspect_says_once_that_every_row_has_the_same_fault(model, tmp_path, capsys):
    with pytest.raises(UserError, match="The same goes for all 30 rows"):
        inspect.run(recipe(tmp_path, model, [{"question": "Q", "answer": "A"}] * 30))
    assert not capsys.readouterr().out


def test_inspect_counts_images_and_videos(tmp_path, capsys):
    save_vision_model(tmp_path / "model")
    rows = mixed_rows(tmp_path)
    loaded = recipe(tmp_path, tmp_path / "model", [rows[name] for name in ("text", "image", "video")])
    inspect.run(loaded, json=True)
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["images"], line["videos"]) for line in lines] == [(0, 0), (1, 0), (0, 1)]
    inspect.run(loaded)
    assert "<|image_pad|>(x" in capsys.readouterr().out


def test_prepare_fills_the_cache_and_inspect_needs_no_weights(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "model")
    loaded = recipe(tmp_path, folder, chats(10), "data.eval=0.2", f"data.cache_dir={tmp_path / 'cache'}")
    assert prepare.run(loaded) == 0
    monkeypatch.setattr(workers, "in_order", lambda *_: pytest.fail("tokenised again"))
    (folder / "model.safetensors").unlink()
    assert inspect.run(loaded) == 0
    with pytest.raises(UserError, match="no weights"):
        prepare.run(loaded)


@pytest.mark.parametrize("command", [inspect, prepare])
def test_an_example_over_the_micro_batch_fails_as_training_would(command, model, tmp_path):
    with pytest.raises(UserError, match="micro_batch_tokens allows 8 in a forward pass"):
        command.run(recipe(tmp_path, model, chats(2), "data.micro_batch_tokens=8"))
