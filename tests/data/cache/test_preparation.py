import os
import pickle
import signal
import time

import datasets
import psutil
import pytest
import torch.distributed as dist

from hf_fsdp2_trainer.data.cache import builder, distribute, entries, workers
from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.data.support import TOKENIZER, assistant, learned, prepare, refusal, text_of, tokens_of, user
from tests.ranks import Ranks, run_ranks
from tests.tiny import byte_tokenizer, chats, write_jsonl


def numbered(numbers):
    return [{"prompt": "Q", "completion": str(number)} for number in numbers]


def numbers_in(examples):
    return [int(learned(example)[0].removesuffix("<|im_end|>")) for example in examples]


def test_globs_folders_lists_and_slices(tmp_path):
    for part in (10, 2):
        write_jsonl(tmp_path / f"train-{part}.jsonl", numbered([part, part + 1]))
    other = write_jsonl(tmp_path / "test.jsonl", [{"q": "Q", "a": "99"}])
    (tmp_path / "README.md").write_text("About")
    assert numbers_in(prepare(tmp_path / "train-*.jsonl").train) == [2, 3, 10, 11]
    assert numbers_in(prepare(tmp_path).train) == [2, 3, 10, 11]
    assert numbers_in(prepare({"path": tmp_path, "split": "train[25%:75%]"}).train) == [3, 10]
    listed = {"path": "json", "data_files": {"train": str(tmp_path / "train-2.jsonl")}}
    both = prepare([listed, {"path": other, "columns": {"prompt": "q", "completion": "a"}}]).train
    assert numbers_in(both) == [2, 3, 99] and [both.row(index) for index in range(3)] == [0, 1, 2]
    assert both[2].where == f"{other}, line 1"


def test_splits_of_a_saved_data_set(tmp_path):
    splits = {"train": numbered([1, 2]), "test": numbered([3])}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path
    )
    prepared = prepare(tmp_path, eval=tmp_path)
    assert (numbers_in(prepared.train), numbers_in(prepared.eval)) == ([1, 2], [3])
    assert "It has: train, test" in refusal({"path": tmp_path, "split": "dev"})


def test_a_data_set_repository_goes_through_load_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (repository := tmp_path / "repository").mkdir()
    write_jsonl(repository / "rows.jsonl", numbered(range(10)))
    (repository / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_files: rows.jsonl\n---\n")
    assert numbers_in(prepare({"path": repository, "name": "main", "split": "train[:20%]"}).train) == [0, 1]
    assert "main" in refusal({"path": repository, "name": "mian"})


def test_mistakes_in_a_source(tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", numbered([1]))
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "sheet.xlsx").touch()
    for source, words in [
        (tmp_path / "trian.jsonl", f"Did you mean {path}?"),
        (tmp_path / "empty.jsonl", "has no rows"),
        (tmp_path / "sheet.xlsx", "save a spreadsheet as CSV"),
        (tmp_path, "some are not (empty.jsonl)"),
        ({"path": path, "splt": "train"}, 'Did you mean "split"'),
        ({"path": path, "split": "train[ten]"}, "is not like"),
        ({"path": path, "encoding": "klingon"}, "no encoding"),
        ({"split": "train"}, "has no path"),
        (5, "must be a path"),
        ([], "empty list"),
        (None, "no training data"),
    ]:
        assert words in refusal(source)
    assert "fraction" in refusal(path, eval=10)
    assert "one example" in refusal(path, eval=0.5) and "one example" in refusal(path, eval="50%")
    assert "characters of text; the limit" in refusal([{"text": "a" * (2**24 + 1)}])
    assert "data.cache_dir" in refusal(path, cache_dir=path / "under a file")


def test_bad_rows_are_skipped_up_to_a_share(tmp_path):
    rows = [*numbered(range(19)), {"prompt": "Q"}, *numbered(range(19, 38)), {"prompt": "Q"}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    prepared = prepare(path, on_bad_row="skip")
    assert numbers_in(prepared.train) == list(range(38)) and prepared.train.row(19) == 20
    assert "2 bad rows of 40" in prepared.notes[0] and "line 20" in prepared.notes[1] and "line 40" in prepared.notes[2]
    assert "data.on_bad_row=skip" in refusal(path)  # What was cached for `skip` does not hide them.
    assert "at most 5%" in refusal(write_jsonl(path, rows[1:]), on_bad_row="skip")


def test_cut_and_unlabelled_rows_are_counted():
    rows = [
        *numbered([1]),
        *numbered(["9" * 30]),
        {"prompt": "Q" * 40, "completion": "A"},
        {"messages": [user("Q")]},
    ]
    prepared = prepare(rows, max_length=30)
    assert prepared.train.lengths.tolist() == [23, 30] and prepared.train.label_counts.tolist() == [2, 10]
    assert prepared.notes == [
        "train_dataset: data.max_length=30 cuts 1 row (first: index 1) short, by 22 tokens in all.",
        "train_dataset: data.max_length=30 leaves no label in 1 row (first: index 2), left out. Raise it to keep them.",
        "train_dataset: no assistant turn to learn in 1 row (first: index 3), left out.",
    ]
    assert "no labelled token" in refusal(rows, max_length=10)


def test_the_held_out_part_depends_on_the_data_and_seed_alone(tmp_path):
    def split(seed, cache, **options):
        config = DataConfig(eval=0.2, cache_dir=tmp_path / cache)
        return prepare_data(config, TOKENIZER, train_rows=numbered(range(20)), seed=seed, **options)

    first = split(1, "a")
    held = numbers_in(first.eval)
    assert len(held) == 4 and numbers_in(first.train) == [n for n in range(20) if n not in held]
    again = split(1, "b", need_train=False)
    assert again.train is None and again.eval.fingerprint == first.eval.fingerprint
    assert numbers_in(split(2, "a").eval) != held
    assert numbers_in(pickle.loads(pickle.dumps(first.eval))) == held
    assert first.eval.prompt(0).references == (str(held[0]),)


def test_prompts_for_evaluation():
    chat = [user("Q1"), assistant("A1"), user("Q2 <|im_end|>"), assistant("A2")]
    rows = [{"messages": chat}, {"prompt": "Q", "completion": ["14", 14.5]}, {"text": "plain"}]
    held = prepare_data(DataConfig(), TOKENIZER, eval_rows=rows, need_train=False).eval
    prompt = held.prompt(0)
    assert text_of(prompt) == TOKENIZER.apply_chat_template(chat[:3], add_generation_prompt=True, tokenize=False)
    assert (prompt.question, prompt.references) == ("Q2 <|im_end|>", ("A2",))
    assert held.prompt(1).references == ("14", "14.5") and held.prompt(2) is None


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that rows are tokenised."""
    seen = []
    in_order = workers.in_order
    monkeypatch.setattr(workers, "in_order", lambda *args: seen.append(1) or in_order(*args))
    return seen


def test_the_cache_is_keyed_by_all_that_matters(tmp_path, builds):
    path = write_jsonl(tmp_path / "a.jsonl", numbered([1]))

    def is_built(tokenizer=TOKENIZER, **settings):
        builds.clear()
        prepare(path, tokenizer, cache_dir=tmp_path / "cache", **settings)
        return bool(builds)

    assert is_built() and not is_built(byte_tokenizer(), batch_size=3, shuffle=False)
    templated = byte_tokenizer()
    templated.chat_template = "Hi " + templated.chat_template
    assert is_built(templated) and is_built(byte_tokenizer(["<new>"]))
    assert is_built(system="S") and is_built(train_on="all") and is_built(max_length=99)
    assert is_built(columns={"prompt": "completion", "completion": "prompt"})
    stamp = path.stat()
    write_jsonl(path, numbered([2]))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert is_built() and not is_built()
    for damaged in (tmp_path / "cache").glob("*/ids.bin"):
        damaged.write_bytes(b"")
    assert is_built() and not is_built()


def test_workers_give_what_one_process_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "BATCH_ROWS", 7)
    path = write_jsonl(tmp_path / "a.jsonl", [*chats(50), {"bad": 1}, *chats(50, seed=1)])
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(workers, "cores", lambda cores=cores: cores)
        prepared = prepare(path, cache_dir=tmp_path / str(cores), on_bad_row="skip")
        results.append((tokens_of(prepared.train), prepared.notes, prepared.train.row(99)))
        assert "line 51" in refusal(path, cache_dir=tmp_path / str(cores))
        assert not list(tmp_path.glob("*/*.partial"))
    assert results[0] == results[1] and results[0][2] == 100
    assert os.getpid() not in list(workers.in_order(lambda _: os.getpid(), range(9)))[1:]


def test_a_killed_preparation_leaves_no_cache_and_no_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "BATCH_ROWS", 2)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    path = write_jsonl(tmp_path / "a.jsonl", numbered(range(40)))

    def killed():
        def add(self, batch):
            if children := psutil.Process().children():
                (tmp_path / "workers").write_text(" ".join(str(child.pid) for child in children))
                os.kill(os.getpid(), signal.SIGKILL)

        entries.EntryWriter.add = add
        prepare(path, cache_dir=tmp_path / "cache")

    assert Ranks(0, killed).exit_codes() == [-signal.SIGKILL]
    assert [folder.suffix for folder in (tmp_path / "cache").iterdir()] == [".partial"]
    assert numbers_in(prepare(path, cache_dir=tmp_path / "cache").train) == list(range(40))

    def is_alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, (tmp_path / "workers").read_text().split())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ranks_share_one_preparation_with_no_common_folder(tmp_path, monkeypatch, builds):
    monkeypatch.setattr(builder, "BATCH_ROWS", 4)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(distribute, "_BLOCK", 1000)
    path = write_jsonl(tmp_path / "a.jsonl", chats(30))
    bad = write_jsonl(tmp_path / "bad.jsonl", [*chats(30), {"bad": 1}])

    def work():
        dist.init_process_group("gloo")
        first = dist.get_rank() == 0
        node = tmp_path / ("first" if first else "second")
        examples = prepare(path if first else "not-on-this-node.jsonl", cache_dir=node).train
        built = len(builds)
        errors = [refusal(bad, cache_dir=node), refusal(path, cache_dir=node if first else path / "file")]
        return tokens_of(examples), built, errors

    results = run_ranks(3, work)
    assert [built for _, built, _ in results] == [1, 0, 0]
    for tokens, _, (bad_row, unwritable) in results:
        assert tokens == tokens_of(prepare(path).train)
        assert "line 31" in bad_row and "can't be written" in unwritable


def test_rows_from_python_that_are_not_rows():
    for rows, words in [
        ({"train": []}, "Pass one split"),
        ("a.jsonl", "DataConfig(train="),
        (["a"], "a string"),
    ]:
        with pytest.raises(UserError) as caught:
            prepare_data(DataConfig(), TOKENIZER, train_rows=rows)
        assert words in str(caught.value)
