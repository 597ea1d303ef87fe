"""Where a row of preference data keeps its prompt and its two answers.

Each answer is then read as a supervised row would be, through a `columns` setting that is worked out here.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .values import fields_of, is_blank, key_of

SIDES = ("chosen", "rejected")
_ANSWERS = (SIDES, ("chosen_response", "rejected_response"), ("preferred_output", "non_preferred_output"))
_CHATS = ("conversations", "conversation", "messages")
_PROMPTS = ("prompt", *_CHATS, "question", "query", "problem", "instruction", "input")
_CHAT_IN_A_CELL = re.compile(r'\s*\[\s*\{.*?"(?:role|from)"\s*:\s*"(?:user|human)"', re.DOTALL | re.IGNORECASE)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def answer_columns(keys: Collection[str], columns: Mapping[str, str]) -> tuple[str, str] | None:
    """The file's names for the chosen and the rejected answer, if it has or `columns` names them."""
    if not columns.keys().isdisjoint(SIDES):
        return key_of(columns.get("chosen", "chosen")), key_of(columns.get("rejected", "rejected"))
    return next((names for names in _ANSWERS if names[0] in keys and names[1] in keys), None)


def unfolded(fields: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """A pair that packs several things into one value, with a column for each. Any other row as it is."""
    match fields:
        case {"instruction": _, "output": [str(chosen), str(rejected)], **rest} if "output" not in map(
            key_of, columns.values()
        ):
            return {"instruction": fields["instruction"], "chosen": chosen, "rejected": rejected} | rest
        case {"input": {"messages": messages, **asked}, "preferred_output": _}:  # OpenAI's
            return (
                {key: fields[key] for key in fields.keys() - {"input"}}
                | {"prompt": messages}
                | fields_of(asked, '"input"')
            )
        case {"chosen": str(), "rejected": str()} if columns.keys().isdisjoint(("text", "completion")):
            if all((start := _SPEAKER.match(fields[side])) and start[1] == "Human" for side in SIDES):
                return fields | {side: _dialogue(fields[side]) for side in SIDES}
    return fields


def _dialogue(text: str) -> list[dict[str, str]]:
    """As Anthropic's HH-RLHF writes a chat."""
    parts = _SPEAKER.split(text)
    return [{"role": role, "content": content} for role, content in zip(parts[1::2], parts[2::2], strict=True)]


def columns_for(answer: str, fields: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, str] | None:
    """What to add to `columns` to read the prompt with the answer in that column. None if there is no prompt."""
    if named := next((columns[key] for key in _PROMPTS[:4] if key in columns), None):
        return {"prompt": named, "completion": answer}
    value = fields.get(answer)
    if _is_whole_chat(value) and not isinstance(fields.get("prompt"), list):
        return {"messages": answer}
    present = [key for key in _PROMPTS if key in fields]
    prompt = min(present, key=lambda key: is_blank(fields[key]), default=None)
    if "instruction" in columns or (prompt == "input" and "instruction" in fields):
        prompt = columns.get("instruction", "instruction")
    if prompt is None:
        return {"prompt": columns["input"], "completion": answer} if "input" in columns else None
    # Only Alpaca has an input and a history. Beside a "prompt", they are more likely what it was made from.
    extras = [
        key for key in ("input", "history") if key in columns or (key in fields and prompt not in (key, "prompt"))
    ]
    if extras and prompt not in ("input", *_CHATS) and not isinstance(value, list | dict):
        return {"instruction": prompt, "output": answer}
    return {"prompt": prompt, "completion": answer}


def _is_whole_chat(value: Any) -> bool:
    if isinstance(value, str):
        return _CHAT_IN_A_CELL.match(value) is not None
    messages = value.tolist() if hasattr(value, "tolist") else value
    return isinstance(messages, list | tuple) and any(
        key_of(key) in ("role", "from") and key_of(role) in ("user", "human")
        for message in messages
        if isinstance(message, Mapping)
        for key, role in message.items()
    )
