import json
import re
import shlex
import shutil

import pytest
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer.commands import inspect, prepare, recipes
from hf_fsdp2_trainer.data.cache import workers
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.weights import pretrained
from tests.data.support import TOKENIZER, assistant, user
from tests.tiny import chats, save_model, write_jsonl
from tests.tiny_vision import mixed_rows, picture, row, save_vision_model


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


def test_no_direction_control_reaches_the_terminal(model, tmp_path, capsys):
    rows = [{"prompt": "a\u202eb שלום", "completion": "\u2066c", "x\u202e": 1}, {"y\u202e": 1}]
    for as_json in (False, True):
        with pytest.raises(UserError):
            inspect.run(recipe(tmp_path, model, rows, name="z\u202e.jsonl"), json=as_json)
    said = "".join(capsys.readouterr())
    assert "a\\u202eb שלום" in said and not {"\u202e", "\u2066"} & set(said)


def test_inspect_says_once_that_every_row_has_the_same_fault(model, tmp_path, capsys):
    with pytest.raises(UserError, match="The same goes for all 30 rows"):
        inspect.run(recipe(tmp_path, model, [{"question": "Q", "response": "A"}] * 30))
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


@pytest.mark.parametrize("command", [inspect, prepare])
def test_an_image_that_is_damaged_below_its_header_is_found(command, tmp_path, capsys):
    picture().save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-400])
    rows = [row(("image", "cut.png" if number == 35 else "a.png"), "Q") for number in range(40)]
    model = save_vision_model(tmp_path / "model")
    with pytest.raises(UserError, match=r"line 36: image cut\.png is damaged"):
        command.run(recipe(tmp_path, model, rows))
    assert command.run(recipe(tmp_path, model, rows[20:], "data.on_bad_row=skip")) == 0
    assert "line 16: image cut.png is damaged" in capsys.readouterr().err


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


def test_prepare_downloads_one_copy_of_the_weights(model, tmp_path, monkeypatch):
    remote, local = shutil.copytree(model, tmp_path / "remote"), tmp_path / "commit"
    (remote / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(remote, max_shard_size="50KB")
    needed = sorted(path.name for path in remote.iterdir())
    assert "model.safetensors.index.json" in needed
    spare = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "onnx/config.json"]

    def download(name, revision, **patterns):
        local.mkdir(exist_ok=True)
        for file in filter_repo_objects([*needed, *spare], **patterns):
            assert file in needed
            shutil.copy(remote / file, local)
        return local

    def download_one(name, file, revision):
        if file not in (*needed, *spare):
            raise EntryNotFoundError(file)
        return download(name, revision, allow_patterns=[file]) / file

    monkeypatch.setattr("hf_fsdp2_trainer.models.source.snapshot_download", download)
    monkeypatch.setattr(pretrained, "snapshot_download", download)
    monkeypatch.setattr(pretrained, "hf_hub_download", download_one)
    assert prepare.run(recipe(tmp_path, "owner/model", chats(2))) == 0
    assert sorted(path.name for path in local.iterdir()) == needed


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Add\n1 2", "response": "3"},
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"instruction": "Add", "input": "1 2", "response": "3"},
        {"prompt": "Add\n1 2", "completion 1": "3"},
    ],
)
def test_advice_on_columns_can_be_pasted_into_a_shell(row, model, tmp_path, capsys):
    with pytest.raises(UserError) as caught:
        inspect.run(recipe(tmp_path, model, [row]), json=True)
    advice = re.search(r"[Ss]et (data.columns.*)\.\n", str(caught.value))[1]
    inspect.run(recipe(tmp_path, model, [row], *shlex.split(advice)))
    assert "Add\n1 2<|im_end|>\n<|im_start|>assistant\n⟦3<|im_end|>⟧" in capsys.readouterr().out


def test_inspect_reads_training_values_as_training_does(model, tmp_path, capsys):
    spelled = ['training.num_train_epochs="2"', 'training.seed="1"', "training.dataloader_drop_last=no"]
    inspect.run(recipe(tmp_path, model, chats(10), "data.eval=0.1", "data.batch_size=4", *spelled))
    assert "Steps: 6 of 4 examples" in capsys.readouterr().out


def test_a_copy_of_a_bundled_recipe_finds_its_data(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes.run("quickstart")
    (tmp_path / "mine.yaml").write_text(capsys.readouterr().out)
    inspect.run(load_recipe("mine.yaml", [f"model.name={model}"]), limit=1)
    assert "You take orders." in capsys.readouterr().out
