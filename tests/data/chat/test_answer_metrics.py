"""`data.metrics`."""

import json
import math

import numpy as np
import pytest

from hf_fsdp2_trainer.data.cache.preparation import prepare_data
from hf_fsdp2_trainer.data.chat.answer_metrics import AnswerMetrics, means
from hf_fsdp2_trainer.data.chat.answers import visible_text
from hf_fsdp2_trainer.data.chat.structured_scoring import last_number, tool_call_match, valid_json
from hf_fsdp2_trainer.data.types import Prompt
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.data.support import TOKENIZER, WEATHER, assistant, call, result, tokenizer_for, user

PROMPT = Prompt(np.array([1]), (), "rows.jsonl, line 7", "6*7?", ("42",), ("</think>",))


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("So 3 + 4 is 7.", "3+4=<<3+4=7>>7\n#### 7", True),
        ("7, or maybe 8", "#### 7", False),
        ("It costs $1,200.00", "#### 1200", True),
        ("1,2,3", "3", True),
        ("12,3456", "3456", True),
        ("pages 3-5", "5", True),
        ("x = -5", "5", False),
        ("a loss of -$5", "−5", True),
        ("\\boxed{.5}", "0.50", True),
        ("Wait...5", "5", True),
        ("9007199254740993", "9007199254740992", False),
        ("none", "0", False),
        ("7", "seven", None),
    ],
)
def test_last_number(answer, reference, right):
    assert last_number(answer, [reference]) is right


def test_valid_json():
    assert all(map(valid_json, ['{"a": [1, 2.5, null]}', " []\n", '{"a": 1e999}']))
    assert not any(
        map(valid_json, ["", "42", "{'a': 1}", '{"a": NaN}', '{"a": 1} ok', "```json\n{}\n```", "[" * 10**5])
    )


def test_calls_in_json_are_compared_by_value():
    def written(*calls, key="arguments"):
        return "".join(f"<tool_call>{json.dumps({'name': name, key: values})}</tool_call>" for name, values in calls)

    rome, oslo = ("weather", {"city": "Rome", "days": 1}), ("weather", {"city": "Oslo"})
    wanted = [written(rome, oslo)]
    same = ("weather", json.dumps({"days": 1.0, "city": "Rome"}))
    assert tool_call_match(f"I will {{look}}. {written(oslo, same, key='parameters')}", wanted, "")
    for wrong in (
        [rome],
        [rome, oslo, oslo],
        [("climate", rome[1]), oslo],
        [("weather", rome[1] | {"days": True}), oslo],
    ):
        assert tool_call_match(written(*wrong), wanted, "") is False
    assert tool_call_match(written(rome), ['{"name": "Rome"}'], "") is None


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "deepseekv3", "glm4moe", "qwen3_6", "gemma4"])
def test_every_turn_and_its_calls_as_real_templates_write_them(name):
    tokenizer = tokenizer_for(name)
    turns = [user("Rome?"), assistant("", tool_calls=[call({"city": "Rome"})]), result("21"), assistant("It is 21.")]
    rows = [{"messages": turns, "tools": [WEATHER]}]
    examples = prepare_data(DataConfig(eval_turns="all"), tokenizer, eval_rows=rows, need_train=False).eval
    calling, answering = examples.prompts(0)
    assert (calling.turn, answering.turn, answering.references) == (1, 2, ("It is 21.",))
    assert "21" not in tokenizer.decode(calling.input_ids) and "21" in tokenizer.decode(answering.input_ids)

    metrics, right = AnswerMetrics(["tool_call_match"]), calling.references[0]
    wrong = [right.replace("Rome", "Oslo"), right.replace("weather", "wet_weather"), right + right, "Rome", ""]
    assert [metrics.score(calling, text)["tool_call_match"] for text in (right, *wrong)] == [True, *[False] * 5]
    assert metrics.score(answering, right) == {"tool_call_match": None}
    assert (metrics.rehearse([answering]), metrics.rehearse([answering, calling])) == ([], ["tool_call_match"])


def test_every_turn_means_those_that_are_learned():
    turns = [assistant("Hi"), user("a"), assistant("A"), user("b"), assistant("B", weight=0), user("c"), assistant("C")]

    def prompts(which):
        config = DataConfig(eval_turns=which)
        return prepare_data(config, TOKENIZER, eval_rows=[{"messages": turns}], need_train=False).eval.prompts(0)

    assert [(one.turn, one.question, *one.references) for one in prompts("all")] == [(2, "a", "A"), (4, "c", "C")]
    assert [one.turn for one in prompts("last")] == [4]
    expected = TOKENIZER.apply_chat_template(turns[:2], add_generation_prompt=True, tokenize=False)
    assert TOKENIZER.decode(prompts("all")[0].input_ids) == expected
    assert visible_text(TOKENIZER, prompts("all")[1].input_ids.tolist(), ()).count("B") == 1


@pytest.fixture
def checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back
    (tmp_path / "beside_checks.py").write_text("FACTOR = 2")
    (tmp_path / "broken.py").write_text("def f(:")
    (tmp_path / "datasets.py").write_text(  # also the name of an installed package
        "import numpy, beside_checks\n"
        "def size(answer, references): return numpy.float32(beside_checks.FACTOR * len(answer)) if answer else None\n"
        "def loss(answer, references): return 1\n"
        "def wordy(answer, references): return 'good'\n"
        "def alone(answer): return 1\n"
    )


def test_a_users_function(checks):
    metrics = AnswerMetrics(["datasets:size", "operator:ne", "exact_match"])
    scores = [metrics.score(PROMPT, text) for text in ("<think>Hm.</think>\n42", "41.5", "")]
    assert json.dumps(scores[0]) == '{"size": 4.0, "ne": true, "exact_match": true}'
    assert means(scores, ["size", "exact_match"]) == {"size": 6, "exact_match": 1 / 3}
    assert math.isnan(means(scores[2:], ["size"])["size"])


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("exact-match", "there is no metric exact-match. Did you mean exact_match?"),
        ("nowhere:f", "nowhere:f can't be imported: ModuleNotFoundError"),
        ("nowhere.py:f", "can't be imported: FileNotFoundError"),
        ("broken:f", "can't be imported: SyntaxError"),
        ("datasets:nothing", "can't be imported: AttributeError"),
        ("datasets:loss", "logged as loss, which is taken"),
        ("datasets:wordy", "line 7: the metric datasets:wordy returned 'good'"),
        ("datasets.py:alone", "line 7: the metric datasets.py:alone raised TypeError"),
    ],
)
def test_a_metric_that_cannot_be_used(checks, name, said):
    with pytest.raises(UserError) as caught:
        AnswerMetrics([name]).rehearse([PROMPT])
    assert said in str(caught.value)
