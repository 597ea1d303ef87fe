import functools
import gzip
import itertools
import json
import threading
from collections import Counter

import datasets
import pyarrow as pa
import pytest
import zstandard

from hf_fsdp2_trainer.data.read import arrow_rows, json_rows, streamed
from hf_fsdp2_trainer.data.stream import buffer, row_queue
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime import activity
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from tests.data.stream.streams import Read, assert_resumes, numbered, parquet
from tests.data.support import assistant, call, prepare, tokens_of, user
from tests.tiny import write_jsonl


@pytest.fixture(autouse=True)
def _small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streamed, "FIRST_ROWS", 4)
    monkeypatch.setattr(streamed, "_SHARD_ROWS", 16)
    monkeypatch.setattr(buffer, "_UNSHUFFLED_ROWS", 8)


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def feather(rows):
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), (table := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write_table(table, max_chunksize=6)
    return sink.getvalue().to_pybytes()


CONTAINERS = {
    "jsonl": lambda rows: lines(rows).encode(),
    "windows.jsonl": lambda rows: lines(rows, "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": lambda rows: lines(rows, "\r\n").encode("utf-16"),
    "jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "jsonl.zst": lambda rows: zstandard.compress(lines(rows).encode()),
    "json": lambda rows: json.dumps(rows).encode(),
    "csv": lambda rows: "\n".join(["prompt,completion", *(",".join(row.values()) for row in rows)]).encode(),
    "parquet": lambda rows: parquet(rows, 7),
    "arrow": feather,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_files_give_each_row_once_and_go_on_after_any_step(tmp_path, kind):
    for part, numbers in enumerate((range(24), range(24, 25), range(25, 55))):
        (tmp_path / f"part-{part}.{kind}").write_bytes(CONTAINERS[kind](numbered(numbers)))
    read = functools.partial(Read, f"part-*.{kind}", shuffle_buffer=12)
    whole = assert_resumes(read, after=range(1, 7))
    assert sorted(whole.all, key=int) == list(map(str, range(55))) != whole.all
    assert "gave 55 rows, enough for 6 steps" in whole.failure


def test_in_order_a_stream_has_the_examples_of_the_cache_also_where_a_step_cuts_a_document(tmp_path):
    rows = [{"text": "word " * (number * 7 % 40 + 1)} for number in range(12)]
    rows.insert(5, {"messages": [{"role": "user", "content": "no answer"}]})
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    read = functools.partial(Read, path, shuffle=False, max_length=32, batch_size=4, show=tokens_of)
    whole = assert_resumes(read, after=range(1, 12))
    assert whole.all == tokens_of(prepare(path, max_length=32).train)
    assert len(read(drop_last=True).all) == len(whole.all) // 4 * 4 < len(whole.all)


def test_the_order_follows_the_seed_and_not_the_batch(tmp_path):
    read = functools.partial(Read, write_jsonl(tmp_path / "a.jsonl", numbered(range(60))), shuffle_buffer=20)
    order = read().all
    assert order == read(batch_size=7).all != read(seed=1).all
    fillings = [[int(each) - start for each in order[start : start + 20]] for start in (0, 20, 40)]
    assert all(sorted(filling) == list(range(20)) for filling in fillings) and len(set(map(tuple, fillings))) == 3


def test_large_rows_fill_the_buffer_sooner(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "_LEAST_BYTES", 0)
    rows = [row | {"unused": "x" * 2**16} for row in numbered(range(12))]
    order = list(map(int, Read(write_jsonl(tmp_path / "a.jsonl", rows), shuffle_buffer=10).all))
    assert [number // 4 for number in order] == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet", "arrow"])
def test_a_resume_does_not_read_the_rows_before_its_buffer(tmp_path, monkeypatch, kind):
    (tmp_path / f"a.{kind}").write_bytes(CONTAINERS[kind](numbered(range(400))))
    whole, seen = Read(f"a.{kind}", shuffle_buffer=20, batch_size=50), []
    parse, rows_of = json_rows._parse, arrow_rows.rows_of
    monkeypatch.setattr(json_rows, "_parse", lambda text: seen.append(row := parse(text)) or row)
    monkeypatch.setattr(arrow_rows, "rows_of", lambda *args: (seen.append(row) or row for row in rows_of(*args)))
    assert Read(f"a.{kind}", shuffle_buffer=20, batch_size=50, start=whole.positions[6]).steps == whole.steps[7:]
    assert [int(row["completion"]) for row in seen] == [0, 1, 2, 3, *range(340, 400)]


class ByIndex:
    def __len__(self):
        return 70

    def __getitem__(self, index):
        return numbered([index])[0]


def one_dict_again_and_again():
    row = {}
    for each in numbered(range(70)):
        row.update(each)
        yield row


def iterable_dataset():
    return datasets.Dataset.from_list(numbered(range(70))).to_iterable_dataset(3)


PYTHON = {
    "list": (lambda: numbered(range(70)), True),
    "by index": (ByIndex, True),
    "Dataset": (lambda: datasets.Dataset.from_list(numbered(range(70))), True),
    "generator": (one_dict_again_and_again, False),
    "IterableDataset": (iterable_dataset, True),
    "mapped": (lambda: iterable_dataset().map(lambda rows: rows, batched=True, batch_size=9), True),
    "from a generator": (lambda: datasets.IterableDataset.from_generator(lambda: iter(numbered(range(70)))), True),
    "shuffled": (lambda: iterable_dataset().shuffle(seed=0, buffer_size=30), False),
    "interleaved": (
        lambda: datasets.interleave_datasets(
            [iterable_dataset().take(30), iterable_dataset().skip(30)],
            [0.4, 0.6],
            seed=0,
            stopping_strategy="all_exhausted_without_replacement",
        ),
        None,
    ),
}


@pytest.mark.parametrize("kind", PYTHON)
def test_rows_from_python(kind, capsys):
    make, seeks = PYTHON[kind]
    whole = assert_resumes(lambda **options: Read(rows=make(), shuffle_buffer=12, **options), after=[1, 2, 4, 6])
    assert sorted(whole.all, key=int) == list(map(str, range(70)))
    assert seeks in (None, "are read again" not in capsys.readouterr().err)


def test_reading_past_rows_counts_as_progress_for_the_watchdog():
    position, before = Read(rows=one_dict_again_and_again(), shuffle=False).positions[5], activity.count()
    Read(rows=one_dict_again_and_again(), shuffle=False, start=position)
    assert activity.count() - before >= 70


def test_an_endless_generator_is_read_on_the_callers_thread_and_only_a_little_ahead():
    threads = []

    def endless():
        for number in itertools.count():
            threads.append(threading.current_thread())
            yield numbered([number])[0]

    assert len(Read(rows=endless(), shuffle_buffer=25, most=10).all) == 100
    assert len(threads) == 125 and set(threads) == {threading.current_thread()}


def test_weights_repeat_a_source_and_max_rows_takes_the_first_rows(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", numbered(range(5), "a"))
    for part in range(4):
        write_jsonl(tmp_path / f"b{part}.jsonl", numbered(range(4 * part, 4 * part + 4), "b"))
    read = functools.partial(
        Read, [{"path": "a.jsonl", "weight": 3}, {"path": "b?.jsonl", "max_rows": 6}], batch_size=4
    )
    whole = assert_resumes(read, after=range(1, 10))
    assert all([answer[0] for answer in step] == list("aaab") for step in whole.steps)
    assert Counter(answer for answer in whole.all if answer[0] == "b") == {f"b{number}": 2 for number in range(6)}
    drawn = [answer for answer in whole.all if answer[0] == "a"]
    passes = {tuple(drawn[start : start + 5]) for start in range(0, 35, 5)}
    assert len(passes) > 1 and all(len(set(one)) == 5 for one in passes)


def test_sources_with_no_weights_take_turns_and_are_read_once(tmp_path):
    sizes = {"a": 3, "b": 20, "c": 8}
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", numbered(range(size), name)) for name, size in sizes.items()]
    whole = assert_resumes(functools.partial(Read, paths, batch_size=6), after=range(1, 7))
    assert [answer[0] for answer in whole.steps[0]] == list("aabbcc")
    assert list(map(len, whole.steps)) == [6] * 5 + [1] and len(set(whole.all)) == 31


def test_a_weight_lets_a_stream_that_has_ended_go_on(tmp_path):
    ended = Read(write_jsonl(tmp_path / "a.jsonl", numbered(range(20))))
    repeating = functools.partial(Read, {"path": "a.jsonl", "weight": 1})
    assert repeating(most=4).steps == ended.steps + repeating(start=ended.positions[-1], most=2).steps


def test_a_bad_row_stops_its_own_step_and_can_then_be_fixed_or_skipped(tmp_path, capsys):
    rows = numbered(range(50))
    path = write_jsonl(tmp_path / "a.jsonl", [*rows[:27], {"bad": 1}, *rows[28:]])
    read = functools.partial(Read, path, shuffle_buffer=20)
    stopped = read()
    assert "a.jsonl, line 28: " in stopped.failure and "data.on_bad_row=skip" in stopped.failure
    skipping = read(start=stopped.positions[-1], on_bad_row="skip")
    assert sorted(map(int, stopped.all + skipping.all)) == [*range(27), *range(28, 50)]
    assert "skipped (1 so far): a.jsonl, line 28" in capsys.readouterr().err
    write_jsonl(path, rows)
    fixed = read(start=stopped.positions[-1])
    assert "27" in fixed.steps[0] and stopped.steps + fixed.steps == read().steps


def test_streams_that_would_teach_nothing_for_ever_stop(monkeypatch):
    monkeypatch.setattr(row_queue, "_MOST_WITHOUT_LABELS", 100)
    for row, message in (({"bad": 1}, "51 of the 61 rows so far"), ({"text": "x", "f": lambda: 0}, "can't be sent")):
        rows = itertools.chain(numbered(range(10)), itertools.repeat(row))
        assert message in Read(rows=rows, shuffle=False, on_bad_row="skip").failure
    rows = itertools.chain(numbered(range(10)), itertools.repeat({"messages": [{"role": "user", "content": "Hi"}]}))
    assert "100 rows one after another have no labelled token" in Read(rows=rows, shuffle=False).failure


def test_what_only_later_rows_show_is_told_once(capsys):
    rows = [*numbered(range(10)), *[{"prompt": "Q", "completion": "A" * 100}] * 3]
    Read(rows=rows, shuffle=False, max_length=60)
    assert capsys.readouterr().err.count("data.max_length=60 cuts 1 row (first: index 10) short") == 1


def test_tool_calls_that_are_dropped_after_the_first_rows_get_the_warning_and_a_count(capsys):
    calling = {"messages": [user("Rome?"), assistant("I'll look.", tool_calls=[call({"city": "Rome"})])]}
    Read(rows=[*numbered(range(10)), *[calling] * 3], shuffle=False)
    said = capsys.readouterr().err
    assert said.count("WARNING: the chat template drops tool calls") == 2
    assert "tool calls in 3 rows (first: index 10) of 13" in said and said.rstrip().endswith("=====")


@pytest.mark.parametrize(("settings", "steps"), [({"shuffle": False}, 3), ({"shuffle_buffer": 20}, 2)])
def test_a_source_that_fails_gives_the_steps_that_are_sure(settings, steps):
    def failing(at):
        yield from numbered(range(at))
        raise OSError("the disk is gone")

    broken, whole = Read(rows=failing(35), **settings), Read(rows=failing(80), **settings)
    assert broken.steps == whole.steps[:steps]
    assert f"train_dataset can't be read after 35 rows: OSError: the disk is gone ({__file__}" in broken.failure
    assert Read(rows=failing(80), start=broken.positions[-1], **settings).steps == whole.steps[steps:]
    with pytest.raises(Failure, match="after 2 rows: OSError"):
        Read(rows=failing(2))


def test_a_resume_on_changed_data_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(range(10, 60)))
    position = Read(path, shuffle=False).positions[2]
    for numbers in ([*range(10, 20), *range(21, 60)], range(10, 20)):
        write_jsonl(path, numbered(numbers))
        assert "a.jsonl has changed" in Read(path, shuffle=False, start=position).failure


def test_what_a_stream_cannot_do_is_refused(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", numbered(range(9)))
    with pytest.raises(UserError, match=r"can't be sliced .* use max_rows"):
        Read({"path": "a.jsonl", "split": "train[:50%]"})
    with pytest.raises(UserError, match="holds out part of all the training rows"):
        Read("a.jsonl", eval=0.1)
    for settings in ({}, {"streaming": True, "shuffle": False}):
        with pytest.raises(ValueError, match="shuffle_buffer is used only with streaming and shuffle"):
            DataConfig(shuffle_buffer=5, **settings)
