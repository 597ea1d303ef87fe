import json

import pytest

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.recipe.loading import load_recipe
from tests.data.support import TOKENIZER, answers
from tests.tiny import write_jsonl


def recipe_in(folder, **data):
    (folder / "r.yaml").write_text(json.dumps({"model": {"name": "m"}, "data": data, "training": {"output_dir": "o"}}))
    return load_recipe(folder / "r.yaml")


@pytest.mark.parametrize(
    "source",
    [
        "json/a.jsonl",
        "json/*.jsonl",
        ["json/a.jsonl"],
        {"path": "json/a.jsonl"},
        {"path": "json", "data_files": "json/a.jsonl"},
        {"path": "json", "data_files": ["json/*.jsonl"]},
        {"path": "json", "data_files": {"train": "json/a.jsonl", "validation": ["json/a.jsonl"]}},
        {"path": "json", "data_files": {"mine": "json/a.jsonl"}, "split": "mine"},
        {"path": "json", "data_dir": "json", "data_files": "a.jsonl"},
    ],
)
def test_data_is_found_beside_the_recipe(source, tmp_path):
    (tmp_path / "run [1]" / "json").mkdir(parents=True)
    write_jsonl(tmp_path / "run [1]" / "json" / "a.jsonl", [{"prompt": "Q", "completion": "A"}])
    prepared = prepare_data(recipe_in(tmp_path / "run [1]", train=source, eval=source).data, TOKENIZER)
    assert answers(prepared.train) == answers(prepared.eval) == ["A"]


def test_the_working_directory_wins_and_a_repository_keeps_its_own_files(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for path in ("a.jsonl", "../a.jsonl", "../b.jsonl"):
        open(path, "w").close()
    on_the_hub = {"path": "someone/rows", "data_files": "b.jsonl"}
    assert recipe_in(tmp_path, train=["a.jsonl", on_the_hub]).data.train == ["a.jsonl", on_the_hub]
