"""Files that could be misread with no sign of it: each is read right, or refused."""

import datasets
import pytest

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import (
    TOKENIZER,
    answers,
    prepare,
    refusal,
    text_of,
)
from tests.tiny import write_jsonl


def write_splits(folder, *names):
    for name in names:
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": "Q", "completion": f"{name} {n}"} for n in (0, 1)])


def test_a_glob_takes_the_named_split(tmp_path):
    write_splits(tmp_path, "test-0", "train-0", "train-1")
    pattern = str(tmp_path / "*.jsonl")
    for source in ({"path": pattern}, {"path": "json", "data_files": pattern}):
        assert answers(prepare(source | {"split": "train[:50%]"}).train) == ["train-0 0", "train-0 1"]
        assert answers(prepare(source | {"split": "test"}).train) == ["test-0 0", "test-0 1"]
        assert "It has: test, train" in refusal(source | {"split": "dev"})
    write_splits(tmp_path, "part-0", "part-1")
    assert answers(prepare({"path": tmp_path / "part-*", "split": "train[:1]"}).train) == ["part-0 0"]
    assert 'named for the split "dev"' in refusal({"path": tmp_path / "part-*", "split": "dev"})


def test_splits_that_start_alike_are_not_merged(tmp_path):
    write_splits(tmp_path, "train_sft-0", "train_gen-0", "test_sft-0")
    for source in (tmp_path, {"path": tmp_path / "*.jsonl", "split": "train"}):
        assert "train_gen, train_sft" in refusal(source)
    assert answers(prepare({"path": tmp_path, "split": "train_sft[:1]"}).train) == ["train_sft-0 0"]


def test_a_class_label_is_learned_as_its_name(tmp_path):
    label = datasets.ClassLabel(names=["neg", "pos"])
    features = datasets.Features(q=datasets.Value("string"), label=label, all=datasets.List(label))
    rows = datasets.Dataset.from_dict({"q": ["x", "y"], "label": [1, 0], "all": [[1], [0, 1]]}, features)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for column in ("label", "all"):
        columns = {"prompt": "q", "completion": column}
        for source in (tmp_path / "a.parquet", tmp_path / "saved"):
            assert answers(prepare(source, columns=columns).train) == ["pos", "neg"]
        from_python = prepare_data(DataConfig(columns=columns), TOKENIZER, train_rows=rows)
        assert answers(from_python.train) == ["pos", "neg"]


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('prompt\tcompletion\nq0\ta0\nq1\t"a1\nq2\ta2 5"\nq3\ta3\n')
    assert "line 3: a quote opens here and closes on line 4" in refusal(path, on_bad_row="skip")
    path.write_text('prompt\tcompletion\nq1\t"def f():\n\treturn 1"\nq2\ta 5" nail\n')
    assert answers(prepare(path).train) == ["def f():\n\treturn 1", 'a 5" nail']


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    "text",
    [
        "Привет мир",
        "مرحبا",
        "यह एक छोटा वाक्य है",
        "ไทย",
        "一个人\n",
        "最好的 天气",
        "北京欢迎你。",
        "a\nb\nc\n",
        "A北\n",
        "ab",
    ],
)
def test_unicode_with_no_byte_order_mark_is_never_misread(text, encoding, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert text_of(prepare({"path": path, "encoding": encoding}).train[0]) == text + "<|im_end|>"
    if encoding == "utf-8" or text[0].isascii() or (encoding == "utf-32-be" and {" ", "\n"} & set(text)):
        assert text_of(prepare(path).train[0]) == text + "<|im_end|>"
    else:
        assert "name its encoding" in refusal(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_named_encoding(encoding, tmp_path):
    (path := tmp_path / "a.txt").write_text("Привет", encoding)
    assert text_of(prepare({"path": path, "encoding": "cp1251"}).train[0]) == "Привет<|im_end|>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "suffix"),
    [("Prompt\tCompletion\nQ\tA\n", ".csv"), ('{"id": 1, "prompt": "Q", "completion": "A"}', ".jsonl")],
)
def test_rows_in_a_txt_file_are_not_a_document(text, suffix, encoding, tmp_path):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    assert f"ends in {suffix}" in refusal(path)
    assert text_of(prepare({"path": "text", "data_files": str(path)}).train[0]).startswith(text)
    assert answers(prepare(path.rename(path.with_suffix(suffix))).train) == ["A"]
