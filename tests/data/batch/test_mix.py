from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_fsdp2_trainer.checkpoint.identity import describe_examples
from hf_fsdp2_trainer.data.batch.mix import mix_lines, schedule_of
from hf_fsdp2_trainer.data.batch.schedule import Schedule, batch_size_of
from hf_fsdp2_trainer.data.read.shares import Shares
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from tests.data.support import answers, prepare, refusal
from tests.tiny import write_jsonl


@pytest.fixture(autouse=True)
def _two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": f"a{number}"} for number in range(5)])
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Q" * 100, "completion": f"b{number}"} for number in range(21)])


def mix(a=3, b=None, **settings):
    return prepare([{"path": "a.jsonl", "weight": a}, {"path": "b.jsonl", "weight": b}], **settings).train


def steps_of(examples, schedule, epochs):
    keys = [(epoch, step) for epoch in range(epochs) for step in range(len(schedule))]
    return [answers(examples[index] for index in schedule.examples_of(*key)) for key in keys]


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8), st.integers(0, 10**12))
def test_each_next_example_goes_to_one_source_and_none_strays_from_its_share(weights, count):
    shares = Shares.of([], weights)
    before, after = shares.among_first(count), shares.among_first(count + 1)
    assert sum(before) == count
    assert sorted(b - a for a, b in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [1]
    for own, weight in zip(before, weights, strict=True):
        assert abs(own - count * weight / sum(weights)) <= len(weights) / 2 + 0.01


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_source_repeats_only_when_all_of_it_has_been_seen(drop_last):
    examples = mix()
    steps = steps_of(examples, schedule_of(examples, 4, 7, drop_last), epochs=7)
    assert [len(step) for step in steps[:7]] == [4] * 6 + [4 if drop_last else 2]
    for letter, size, share in (("a", 5, 0.75), ("b", 21, 0.25)):
        drawn = [answer for step in steps for answer in step if answer[0] == letter]
        assert len(drawn) == pytest.approx(share * sum(map(len, steps)), abs=0.5)
        passes = [tuple(drawn[start : start + size]) for start in range(0, len(drawn) - size + 1, size)]
        assert all(len(set(one)) == size for one in passes)
        assert len(set(passes)) > 1


def test_a_step_depends_on_the_seed_and_its_number_alone():
    examples = mix()
    steps = steps_of(examples, schedule_of(examples, 4, 7, False), epochs=3)
    for number in (20, 3, 11):
        alone = schedule_of(mix(0.75, 0.25), 4, 7, False).examples_of(*divmod(number, 7))
        assert answers(examples[index] for index in alone) == steps[number]
    assert steps_of(examples, schedule_of(examples, 4, 8, False), epochs=3) != steps
    in_order = steps_of(examples, schedule_of(examples, 4, None, False), epochs=1)
    assert in_order[:2] == [["a0", "a1", "a2", "b0"], ["a3", "a4", "a0", "b1"]]


def test_without_weights_nothing_changes_and_a_resume_sees_other_weights():
    plain = mix(None)
    assert schedule_of(plain, 4, 7, False) == Schedule(26, 4, 7, False)
    assert describe_examples(plain, 4)["data.train"] == f"26 examples, hash {plain.fingerprint}"
    assert describe_examples(mix(3), 4) == describe_examples(mix(0.3, 0.1), 4) != describe_examples(mix(2), 4)
    assert describe_examples(mix(1), 4) != describe_examples(plain, 4)


def test_the_summary_and_batch_tokens_go_by_the_shares():
    examples = mix()
    short, long = (examples.lengths[span].mean() for span in (slice(5), slice(5, None)))
    mean = 0.75 * short + 0.25 * long
    assert batch_size_of(DataConfig(batch_tokens=1000), examples) == round(1000 / mean)
    assert mix_lines(examples, schedule_of(examples, 4, 0, False), 5) == [
        f"a.jsonl: 75.0% of the examples and {0.75 * short / mean:.1%} of the tokens; 3.00 passes over its 5 examples",
        f"b.jsonl: 25.0% of the examples and {0.25 * long / mean:.1%} of the tokens; 0.24 passes over its 21 examples",
    ]


def test_held_out_examples_are_never_drawn():
    prepared = prepare([{"path": "a.jsonl", "weight": 3}, "b.jsonl"], eval=0.3)
    steps = steps_of(prepared.train, schedule_of(prepared.train, 4, 0, False), epochs=8)
    drawn = Counter(answer for step in steps for answer in step)
    assert drawn.keys() == set(answers(prepared.train)) and not drawn.keys() & set(answers(prepared.eval))
    assert Fraction(sum(times for answer, times in drawn.items() if answer[0] == "a"), drawn.total()) == 0.75
    assert prepared.eval.shares is None
    tiny = [{"path": "a.jsonl", "weight": 3, "max_rows": 1}, "b.jsonl"]
    assert "holds out every example of a.jsonl" in refusal(tiny, eval=0.95)


def test_max_rows_takes_the_first_rows_and_reads_no_further(tmp_path):
    with (tmp_path / "b.jsonl").open("a") as file:
        file.write("not JSON\n")
    prepared = prepare([{"path": "b.jsonl", "max_rows": 2}, "a.jsonl"], eval={"path": "b.jsonl", "max_rows": "3"})
    assert answers(prepared.train) == ["b0", "b1", "a0", "a1", "a2", "a3", "a4"]
    assert answers(prepared.eval) == ["b0", "b1", "b2"]
    assert len(prepare({"path": "a.jsonl", "max_rows": 10**30}).train) == 5


@pytest.mark.parametrize(
    ("key", "value"),
    [("weight", each) for each in (0, -1, True, "heavy", float("nan"), float("inf"), [1])]
    + [("max_rows", each) for each in (0, -5, 1.5, False, "10%")],
)
def test_a_number_that_is_not_positive_is_refused(key, value):
    assert f"data.train: {key} of a.jsonl must be a" in refusal([{"path": "a.jsonl", key: value}, "b.jsonl"])


def test_an_evaluation_set_has_no_weight():
    assert "weight is for the sources in data.train" in refusal("a.jsonl", eval={"path": "b.jsonl", "weight": 2})
