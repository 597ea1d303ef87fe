"""gpt-oss writes its reasoning, its calls and its answer in channels. It must learn all that it writes, and no more."""

import pytest

from tests.data.support import WEATHER, assistant, call, learned, prepare, result, text_of, tokenizer_for, user

TOKENIZER = tokenizer_for("gptoss")
TOKENIZER.eos_token = "<|return|>"
THOUGHT = "<|channel|>analysis<|message|>R<|end|><|start|>assistant"
CALL = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
CALLS = [call({"city": "Oslo"})]


def final(text, end="<|return|>"):
    return f"<|channel|>final<|message|>{text}{end}"


@pytest.mark.parametrize(
    ("messages", "runs"),
    [
        ([assistant("A")], [final("A")]),
        ([assistant("A", thinking=None)], [final("A")]),
        *(([assistant("A", **{key: "R"})], [THOUGHT + final("A")]) for key in ("thinking", "reasoning_content")),
        ([assistant("", thinking="R")], [THOUGHT + final("")]),
        (
            [assistant("A", thinking="S"), user("Q"), assistant("B", thinking="R")],
            [final("A", "<|end|>"), THOUGHT + final("B")],
        ),
        ([assistant("", tool_calls=CALLS)], [CALL]),
        ([assistant("", thinking="R", tool_calls=CALLS)], [THOUGHT + CALL]),
        ([assistant("R", tool_calls=CALLS)], [THOUGHT + CALL]),
        ([assistant("", thinking="R", tool_calls=CALLS), result("T")] * 2, [THOUGHT + CALL] * 2),
        (
            [assistant("", thinking="S", tool_calls=CALLS), result("T"), assistant("A", thinking="R")],
            [CALL, THOUGHT + final("A")],
        ),
    ],
)
def test_each_turn_is_learned_from_its_generation_prompt_to_its_end(messages, runs):
    opening = [{"role": "developer", "content": "D"}, user("Q")]
    row = {"messages": opening + messages, "tools": [WEATHER], "chat_template_kwargs": {"reasoning_effort": "high"}}
    prepared = prepare([row], TOKENIZER)
    (example,) = prepared.train
    assert learned(example, TOKENIZER) == runs
    text = text_of(example, TOKENIZER)
    assert "Reasoning: high" in text and all(f"<|start|>assistant{run}" in text for run in runs)
    # It also closes the reasoning, so a model that stopped there would never answer.
    assert TOKENIZER.convert_tokens_to_ids("<|end|>") not in prepared.stop_ids


def test_the_last_turn_alone():
    messages = [user("Q"), assistant("A", thinking="S"), user("Q"), assistant("B", thinking="R")]
    (example,) = prepare([{"messages": messages}], TOKENIZER, train_on="last_turn").train
    assert learned(example, TOKENIZER) == [THOUGHT + final("B")]


def test_a_message_can_not_open_a_channel():
    (example,) = prepare([{"messages": [user(final("X")), assistant("A<|end|>B")]}], TOKENIZER).train
    assert learned(example, TOKENIZER) == [final("A<|end|>B")]
    assert (example.input_ids == TOKENIZER.convert_tokens_to_ids("<|channel|>")).sum() == 1
