import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from hf_fsdp2_trainer.data.chat.formats import read_row
from hf_fsdp2_trainer.data.chat.labels import Labeller
from hf_fsdp2_trainer.data.chat.quick_labels import QuickLabeller
from hf_fsdp2_trainer.data.chat.template import TODAY, Template, with_fixed_date
from hf_fsdp2_trainer.data.read.columns import Row
from hf_fsdp2_trainer.data.types import BadRow
from tests.data.support import (
    TOKENIZER,
    TRL_TEMPLATES,
    WEATHER,
    assistant,
    call,
    control_tokens,
    learned,
    prepare,
    refusal,
    result,
    text_of,
    tokenizer_for,
    user,
)
from tests.tiny import CHAT_TEMPLATE, byte_tokenizer

TWO_TURNS = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
OSLO, ROME = call({"city": "Oslo"}), call({"city": "Rome"})
CHATS = {
    "one turn": {"messages": TWO_TURNS[:2]},
    "turns": {"messages": TWO_TURNS},
    "system": {"messages": TWO_TURNS, "system": "S1"},
    "reasoning": {"messages": [*TWO_TURNS[:3], assistant("A2", reasoning="R2")]},
    "call": {"messages": [user("Q1"), assistant("", tool_calls=[OSLO])], "tools": [WEATHER]},
    "result": {
        "messages": [user("Q1"), assistant("", tool_calls=[OSLO]), result("T1"), *TWO_TURNS[1:]],
        "tools": [WEATHER],
    },
    "parallel": {
        "messages": [
            user("Q1"),
            assistant("B1", tool_calls=[OSLO, ROME]),
            *[result("T1"), result("T2"), assistant("A1")],
        ],
        "tools": [WEATHER],
    },
}
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>"}
PLAIN = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
# As docs/data.md lists them.
REJECTED = {
    **{name: {"result", "parallel"} for name in ("cohere", "cohere2", "gemma3", "llava_next", "mistral")},
    **{name: {"system", "result", "parallel"} for name in ("gemma", "mistral_v3")},
    **{name: {"parallel"} for name in ("llama3_1", "llama3_2")},
    "mistral_v2": {"call", "result", "parallel"},
}


def comparable(spans):
    """Less what the counterparts and we treat differently on purpose (docs/data.md)."""
    text = re.sub(r"\s|</?think>|<\|channel>thought", "", "".join(spans))
    return text.replace("<|end|></s>", "<|end|>")


@pytest.mark.parametrize("name", PLAIN)
def test_real_templates_are_labelled_as_their_training_twins_are(name):
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    counterpart = TRL_TEMPLATES / f"{name}_training.jinja"
    if not counterpart.exists():  # a later version may share the counterpart of the first
        counterpart = TRL_TEMPLATES / f"{re.sub(r'_v[0-9]+$', '', name)}_training.jinja"
    rejected, compared = set(), set()
    template = Template(source, VARIABLES, control_tokens(source))
    assert template.warning is None
    for case, row in CHATS.items():
        chat = read_row(Row(row, {}), system=None, sees=False)
        try:
            labelled = Labeller(template).label(chat)
        except BadRow as bad:
            assert "template rejects" in str(bad), case
            rejected.add(case)
            continue
        assert QuickLabeller(template).label(chat) == labelled, case
        ours = [labelled.text[start:end] for spans in labelled.spans.values() for start, end in spans]
        assert not re.search(r"[QST]\d", "".join(ours)), case
        assert re.findall(r"[ABR]\d|Oslo|Rome", "".join(ours)) == re.findall(r"[ABR]\d|Oslo|Rome", labelled.text), case
        assert all(template.stop.search(span) for span in ours[-1:]), case
        if not counterpart.exists() or "tool calls" in labelled.left_out:
            continue
        (text,), (spans,) = render_jinja_template(
            [template.messages(chat.turns)],
            tools=chat.tools or None,
            chat_template=with_fixed_date(counterpart.read_text()),
            return_assistant_tokens_mask=True,
            **VARIABLES,
        )
        thinking_is_off = case == "reasoning" and name in ("laguna", "laguna_v2")
        if text.rstrip() == labelled.text.rstrip() and not thinking_is_off:
            assert comparable(ours) == comparable(text[start:end] for start, end in spans), case
            compared.add(case)
    assert rejected == REJECTED.get(name, set())
    if name in ("qwen2_5", "llama3_1", "gptoss", "glm4moe"):  # their counterparts write every chat alike
        assert compared == CHATS.keys() - rejected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "llama3_1", "gptoss", "mistral", "phi3", "gemma3"])
def test_tokens_are_those_of_apply_chat_template(name, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY))
    tokenizer = tokenizer_for(name)
    (example,) = prepare([{"messages": TWO_TURNS}], tokenizer).train
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(TWO_TURNS)["input_ids"]
    assert [re.findall(r"[AQ]\d", run) for run in learned(example, tokenizer)] == [["A1"], ["A2"]]


@pytest.mark.parametrize("name", ["phi3", "llama3_1", "qwen3"])
def test_the_assistant_may_speak_first(name):
    tokenizer = tokenizer_for(name)
    (example,) = prepare([{"messages": [assistant("Hi"), *TWO_TURNS[:2]]}], tokenizer).train
    assert re.fullmatch(r"Hi<\|\w+\|>", learned(example, tokenizer)[0])


def test_gsm8k_with_a_real_tokenizer(gsm8k):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = gsm8k / "gsm8k-test.jsonl"
    examples = prepare(path, tokenizer, columns={"prompt": "question", "completion": "answer"}).train
    for example, line in zip(examples, path.read_text().splitlines(), strict=True):
        row = json.loads(line)
        chat = [user(row["question"]), assistant(row["answer"])]
        assert example.input_ids.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
        assert learned(example, tokenizer) == [row["answer"] + "<|im_end|>"]


def test_train_on_and_weights():
    def labels(messages, **settings):
        return learned(prepare([{"messages": messages}], **settings).train[0])

    assert labels(TWO_TURNS) == ["A1<|im_end|>", "A2<|im_end|>"]
    assert labels(TWO_TURNS, train_on="last_turn") == ["A2<|im_end|>"]
    whole = TOKENIZER.apply_chat_template(TWO_TURNS, tokenize=False)
    assert labels(TWO_TURNS, train_on="all") == [whole.removeprefix("<|im_start|>")]
    weighted = [user("Q1"), assistant("A1", weight=0), *TWO_TURNS[2:]]
    assert labels(weighted) == ["A2<|im_end|>"]
    assert "A1" not in "".join(labels(weighted, train_on="all"))
    assert labels([assistant("Hi"), *TWO_TURNS[:2]]) == ["Hi<|im_end|>", "A1<|im_end|>"]
    assert labels([user(""), assistant("A1"), assistant("A2"), user("Q")]) == ["A1<|im_end|>", "A2<|im_end|>"]


def test_the_end_token_is_learned_where_it_is_also_the_pad_token():
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bcd"], padding=True, truncation=True, max_length=2)  # This leaves settings in it.
    assert learned(prepare([{"messages": TWO_TURNS[:2]}], tokenizer).train[0]) == ["A1<|im_end|>"]


@pytest.mark.parametrize("inline", [False, True])
def test_earlier_turns_that_change(inline):
    def thought(number):
        if inline:
            return assistant(f"<think>\nR{number}\n</think>\n\nA{number}")
        return assistant(f"A{number}", reasoning_content=f"R{number}")

    tokenizer = tokenizer_for("qwen3")
    prepared = prepare([{"messages": [user("Q1"), thought(1), user("Q2"), thought(2)]}], tokenizer)
    assert learned(prepared.train[0], tokenizer) == ["A1<|im_end|>", "<think>\nR2\n</think>\n\nA2<|im_end|>"]
    assert tokenizer.convert_tokens_to_ids("<think>") in prepared.train[0].labels
    assert "leaves out the reasoning of earlier turns in 1 row" in prepared.notes[0]


@pytest.mark.parametrize(
    ("name", "case", "lost"),
    [
        ("smollm2", "result", ["tool calls", "tool definitions"]),
        ("llama3_1", "reasoning", ["reasoning"]),
        ("gptoss", "parallel", ["parallel tool calls", "text beside a tool call"]),
        ("phi3", "result", ["tool calls", "tool definitions", "tool results"]),
        ("qwen2_5", "parallel", []),
    ],
)
def test_what_a_template_leaves_out_is_counted(name, case, lost):
    notes = prepare([CHATS[case], CHATS["turns"], CHATS[case]], tokenizer_for(name)).notes
    assert [re.search("leaves out (.*) in 2 rows", note)[1] for note in notes] == lost
    assert all("model.chat_template" in note for note in notes)


def test_what_a_template_rejects_is_a_bad_row():
    message = refusal([CHATS["turns"], CHATS["parallel"]], tokenizer_for("llama3_1"))
    assert "index 1" in message and "single tool-calls" in message and "model.chat_template" in message


def with_template(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize(
    ("turn", "labels", "note"),
    [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>", ["A1<|im_end|>", "A2<|im_end|>"], None),
        ("{{ m.role }}: {{ m.content }} END\n", [" A1 END", " A2 END"], "not a token"),
        ("{{ m.role }}: {{ m.content }}{{ '\n' }}", [" A1", " A2\n<|im_end|>"], "no end token"),
    ],
)
def test_homemade_templates_with_no_generation_prompt(turn, labels, note):
    prepared = prepare([CHATS["turns"]], with_template(f"{{% for m in messages %}}{turn}{{% endfor %}}"))
    assert learned(prepared.train[0]) == labels
    assert note in prepared.notes[0] if note else not prepared.notes


def test_a_template_that_edits_the_system_prompt():
    edits = "(message.content.replace('/no_think', '').rstrip())"
    tokenizer = with_template(CHAT_TEMPLATE.replace("message.content", edits))
    (example,) = prepare([CHATS["turns"]], tokenizer, system="Be brief. /no_think").train
    assert learned(example) == ["A1<|im_end|>", "A2<|im_end|>"]


@pytest.mark.parametrize(
    "template", ["{% for", "Hello", CHAT_TEMPLATE.replace("message.content", "message.content[:3]")]
)
def test_a_template_that_cannot_be_labelled_is_refused(template):
    assert "model.chat_template" in refusal([{"prompt": "Question", "completion": "Answer"}], with_template(template))
    assert len(prepare([{"text": "needs none"}], with_template(template)).train) == 1


def sentencepiece_like():
    """Adds a BOS and a leading space, and has an end token that swallows the white space after it."""
    vocabulary = {symbol: index for index, symbol in enumerate(["<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))])}
    core = Tokenizer(models.BPE(vocabulary | {"▁A": len(vocabulary)}, [("▁", "A")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Replace("▁", " ")
    core.add_special_tokens(["<s>", AddedToken("</s>", rstrip=True, special=True)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def test_there_is_one_bos():
    tokenizer = sentencepiece_like()
    rows = [{"text": "x y"}, {"text": "<s>x y</s>"}, {"prompt": "Q: ", "completion": "Ax"}]
    plain, marked, pair = prepare(rows, tokenizer).train
    assert (text_of(plain, tokenizer), text_of(marked, tokenizer)) == ("<s> x y</s>", "<s>x y</s>")
    assert text_of(pair, tokenizer) == "<s> Q: Ax</s>"
    assert learned(pair, tokenizer) == [" Ax</s>"]  # The token that holds the answer's start is learned.
    tokenizer.chat_template = (TRL_TEMPLATES / "mistral.jinja").read_text()
    chat = [user("Q</s>"), assistant("A<s> z"), user("Q"), assistant("B")]
    (example,) = prepare([{"messages": chat}], tokenizer).train
    assert [example.input_ids.tolist().count(special) for special in (0, 1)] == [1, 2]
    assert text_of(example, tokenizer) == "<s> [INST] Q</s> [/INST] A<s> z</s>[INST] Q [/INST] B</s>"
    assert learned(example, tokenizer) == [" A<s> z</s>", " B</s>"]


def test_a_base_model_refuses_chats():
    base = with_template(None)
    assert "model.chat_template" in refusal([CHATS["turns"]], base, on_bad_row="skip")
    assert "model.chat_template" in refusal([{"prompt": "a", "completion": "b"}], base, system="S")


def test_a_slow_tokenizer():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    assert not tokenizer.is_fast
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<|im_end|>\n", "</s>").replace("<|im_start|>", "#")
    chat = [user("Qü"), assistant("Aé"), user("Q2"), assistant("A2")]
    plain, spelled = prepare([{"messages": chat}, {"prompt": "</s>", "completion": "a</s>b"}], tokenizer).train
    assert plain.input_ids.tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    assert learned(plain, tokenizer) == ["Aé</s>", "A2</s>"]
    assert learned(spelled, tokenizer) == ["a</s>b</s>"]
    assert spelled.input_ids.tolist().count(tokenizer.eos_token_id) == 2


HARD = ["<|im_end|>", "<|im_start|>assistant\n", "<|eot_id|>", "<tool_call>", "\n", " ", "{{ x }}", '"', "\\"]
TEXT = st.lists(st.sampled_from(HARD) | st.text(max_size=6), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(st.tuples(TEXT, TEXT.filter(str.strip), st.booleans()), min_size=1, max_size=4))
def test_labels_decode_to_exactly_the_assistants_text(exchanges):
    messages = [user("first"), assistant("always learned")]
    for question, answer, weight in exchanges:
        messages += [user(question), assistant(answer, weight=int(weight))]
    (example,) = prepare([{"messages": messages}]).train
    answers = ["always learned", *(answer for _, answer, weight in exchanges if weight)]
    assert learned(example) == [f"{answer}<|im_end|>" for answer in answers]
    assert text_of(example) == TOKENIZER.apply_chat_template(messages, tokenize=False)
    for token in ("<|im_start|>", "<|im_end|>"):
        assert example.input_ids.tolist().count(TOKENIZER.convert_tokens_to_ids(token)) == len(messages)


REAL = {name: tokenizer_for(name) for name in ("llama3_1", "qwen2_5", "qwen3")}
TRIMMED = TEXT.map(str.strip).filter(bool)


@given(st.sampled_from(sorted(REAL)), TEXT, st.lists(st.tuples(TEXT, TRIMMED), min_size=1, max_size=3), TRIMMED)
def test_labels_decode_back_with_real_templates(name, system, exchanges, thought):
    tokenizer, end = REAL[name], "<|eot_id|>" if name == "llama3_1" else "<|im_end|>"
    messages = [turn for question, answer in exchanges for turn in (user(question), assistant(answer))]
    messages[-1]["reasoning_content"] = thought
    (example,) = prepare([{"messages": messages, "system": system, "tools": [WEATHER]}], tokenizer).train
    expected = [answer + end for _, answer in exchanges]
    if name == "qwen3":
        expected[-1] = f"<think>\n{thought}\n</think>\n\n{expected[-1]}"
    assert learned(example, tokenizer) == expected


@settings(max_examples=100)
@given(st.sampled_from(sorted(REAL)), st.dictionaries(TEXT, VALUES, max_size=4), st.booleans())
def test_tool_calls_parse_back(name, arguments, as_string):
    tokenizer = REAL[name]
    called = call(json.dumps(arguments) if as_string else arguments)
    row = {"messages": [user("Q"), assistant(None, tool_calls=[called]), result("T"), assistant("A")]}
    (example,) = prepare([row | {"tools": [WEATHER]}], tokenizer).train
    written, _ = learned(example, tokenizer)
    parsed, _ = json.JSONDecoder().raw_decode(written, written.index("{"))
    assert parsed["name"] == "weather"
    assert json.dumps(parsed["parameters" if name == "llama3_1" else "arguments"]) == json.dumps(arguments)
