"""Rows of every format to a conversation, a document or tokens. Nothing after this knows of formats."""

import re
from typing import Any

from ..read.columns import Row, as_overrides
from ..read.values import PRINTED, as_text, check_nesting, fields_of, first_of, is_blank, key_of, kind_of, structured
from ..types import IGNORE, BadRow
from .attachments import attach, refuse_clip
from .conversation import Conversation, Tokenised, Turn
from .messages import ROLES, add_content, link_calls, read_tools, read_turns

_OBJECTS_IN_A_CELL = re.compile(r'\s*\[\s*\{\s*".*\}\s*\]\s*\Z', re.DOTALL)
_KNOWN_ROLE = re.compile(rf'"(?:role|from)"\s*:\s*"({"|".join(ROLES)})"', re.IGNORECASE)
_FIRST_KEY = re.compile(r'\s*\[\s*\{\s*"(?:role|from|content|value)"\s*:', re.IGNORECASE)
_MESSAGE_IN_A_CELL = re.compile(
    r'\s*\{(?=.*?"(role|from)"\s*:\s*"(assistant|gpt)")\s*"(role|from|content|value)"', re.DOTALL
)
_FIRST_MESSAGE = re.compile(r'\s*\[\s*\{\s*"role"\s*:\s*"[\w -]+"\s*,\s*"content"\s*:', re.IGNORECASE)
_PRINTED_MESSAGES = re.compile(r"""(?=\[?\{'\w+': ).*?'(role|from)': '(system|user|assistant|human|gpt)'""", re.DOTALL)
_PRINTED_ANY_ROLE = re.compile(r"""\[\{'((role|from)': '[\w -]+', '(content|value)': ['"]|content': .*?, 'role': ')""")


def read_row(row: Row, *, system: str | None, sees: bool) -> Conversation | Tokenised | str:
    """`sees` says that the model takes images. A string is plain text, all of it learned."""
    if row.format in ("text", "tokenised"):
        for column in ("images", "videos"):
            if not is_blank(row.get(column)):
                raise BadRow(
                    f'"{row.name(column)}" is given, but a {row.format} row has no place for it. '
                    "Use messages, or a prompt and a completion."
                )
        return _tokenised(row) if row.format == "tokenised" else _text(row, "text")
    if row.format == "prompt and completion":
        conversation = _pair(row)
    elif row.format == "Alpaca":
        conversation = _alpaca(row)
    else:
        column = "messages" if row.format == "messages" else "conversations"
        conversation = Conversation(read_turns(row.need(column), row.name(column)))
    _add_columns(conversation, row, system)
    attach(conversation, "image", row.name("images"), row.get("images"), sees=sees)
    attach(conversation, "video", row.name("videos"), row.get("videos"), sees=sees)
    if conversation.attachments:
        refuse_clip(row.fields, "the row")
    link_calls(conversation.turns)
    for number, turn in enumerate(conversation.turns, 1):
        if turn.role == "assistant" and turn.learn and not (turn.text.strip() or turn.calls or turn.reasoning):
            raise BadRow(f"the assistant's answer (turn {number}) is empty.")
    return conversation


def _text(row: Row, column: str) -> str:
    text = as_text(row.need(column), f'"{row.name(column)}"')
    if not text.strip():
        raise BadRow(f'"{row.name(column)}" is empty.')
    return text


def _optional_text(row: Row, column: str) -> str:
    value = row.get(column)
    return "" if is_blank(value) else as_text(value, f'"{row.name(column)}"')


def _add_columns(conversation: Conversation, row: Row, system: str | None) -> None:
    turns = conversation.turns
    own = _optional_text(row, "system")
    if turns[0].role == "system":
        if own and own != turns[0].text:
            raise BadRow(f'"{row.name("system")}" and the first message give two different system prompts.')
    elif text := own or (None if any(turn.role == "system" for turn in turns) else system):
        turns.insert(0, Turn("system", [text]))
        conversation.answers_from += 1
    if reasoning := _optional_text(row, "reasoning"):
        thought = turns[-1].reasoning or turns[-1].text.rpartition("</think>")[0]
        if not thought:
            turns[-1].reasoning = reasoning
        elif reasoning.strip() not in thought:
            raise BadRow(f'"{row.name("reasoning")}" and the last message give two different reasonings. Keep one.')
    if not is_blank(tools := row.get("tools")):
        conversation.tools = read_tools(tools)
    if not is_blank(options := row.get("chat_template_kwargs")):
        options = structured(options, '"chat_template_kwargs"')
        if not isinstance(options, dict):
            raise BadRow(f'"chat_template_kwargs" is {kind_of(options)}, not an object.')
        check_nesting(options)
        conversation.options = {key: value for key, value in options.items() if value is not None}


def _are_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and isinstance(value[0], dict)
        and any(key_of(key) in ("role", "from") for key in value[0])
    )


def _messages_in(cell: Any, column: str) -> list[Any] | None:
    """The messages that a string holds as JSON. With no role that we know, each must have a role and a text."""
    if not isinstance(cell, str) or not _OBJECTS_IN_A_CELL.match(cell):
        return None
    if _FIRST_MESSAGE.match(cell) or (_FIRST_KEY.match(cell) and _KNOWN_ROLE.search(cell)):
        return structured(cell, f'"{column}"')
    try:
        messages = structured(cell, column)
        fields = [fields_of(message, column) for message in messages]
    except BadRow:
        return None
    pairs = [(first_of(one, "role", "from"), first_of(one, "content", "value")) for one in fields]
    return messages if all(isinstance(role, str) and isinstance(text, str | list) for role, text in pairs) else None


def _pair(row: Row) -> Conversation:
    prompt = "" if row.has_media and row.get("prompt") == "" else _unboxed(row.need("prompt"))
    completion = _unboxed(row.need("completion"))
    for column, value in (("prompt", prompt), ("completion", completion)):
        if isinstance(value, str) and (
            _PRINTED_MESSAGES.match(value) or (column == "prompt" and _PRINTED_ANY_ROLE.match(value))
        ):
            raise BadRow(f'"{row.name(column)}" holds messages, but not as JSON. {PRINTED}')
    if isinstance(prompt, list) and len(prompt) > 1 and not any(isinstance(one, dict) for one in prompt):
        raise BadRow(
            f'"{row.name("prompt")}" is a list of {len(prompt):,} texts. Give each prompt a row of its own, '
            "or write a chat as messages."
        )
    prompt = _messages_in(prompt, row.name("prompt")) or prompt
    if _are_messages(prompt) and isinstance(completion, str) and _MESSAGE_IN_A_CELL.match(completion):
        completion = f"[{completion}]"
    if messages := _messages_in(completion, row.name("completion")):
        known = _KNOWN_ROLE.search(completion)
        answers_it = _are_messages(prompt) or (known and ROLES.get(known[1].lower()) in ("assistant", "call"))
        # Otherwise the task is to write a dialogue as JSON.
        if answers_it or (known and any(isinstance(one, dict) and prompt in one.values() for one in messages)):
            completion = messages
    references: tuple[str, ...] = ()
    if _are_messages(prompt):
        before = read_turns(prompt, row.name("prompt"))
    else:
        before = [Turn("user", [])]
        add_content(before[0], prompt, f'"{row.name("prompt")}"')
    if _are_messages(completion):
        before, after = _without_repeat(before, read_turns(completion, row.name("completion")), row)
    else:
        answers = completion if isinstance(completion, list) else [completion]
        references = tuple(as_text(answer, f'"{row.name("completion")}"') for answer in answers)
        after = [Turn("assistant", [references[0]])]
    is_pair = isinstance(prompt, str) and bool(references)
    return Conversation(before + after, answers_from=len(before), references=references, is_pair=is_pair)


def _without_repeat(before: list[Turn], after: list[Turn], row: Row) -> tuple[list[Turn], list[Turn]]:
    """Some sets give the whole chat as the completion, with the prompt in it again."""
    if after[: len(before)] == before:
        return before, after[len(before) :]
    if after[0].role not in ("system", "user") or before[-1].role != "user":
        return before, after
    system, asked = (before[:1], before[1:]) if before[0].role == "system" else ([], before)
    wanted, repeated = ([(turn.role, turn.text.strip()) for turn in turns] for turns in (asked, after))
    starts = (at for at, turn in enumerate(repeated) if turn == wanted[0])
    at = next((at for at in starts if repeated[at : at + len(wanted)] == wanted), None)
    if at is None or (system and after[0].role == "system" and repeated[0][1] != system[0].text.strip()):
        raise BadRow(
            f'"{row.name("completion")}" is a whole chat, and "{row.name("prompt")}" is not part of it. '
            f"To learn the chat alone, set {as_overrides(messages=row.name('completion'))}."
        )
    end = at + len(asked)
    asked = asked if Conversation(asked).attachments else after[at:end]
    return [*([] if after[0].role == "system" else system), *after[:at], *asked], after[end:]


def _unboxed(value: Any) -> Any:
    """Tuples and arrays as lists, and one message as a list of one. A string stays text."""
    if isinstance(value, dict) and _are_messages([value]):
        return [value]
    value = value if isinstance(value, str) else structured(value, "")
    return "" if is_blank(value) else value


def _alpaca(row: Row) -> Conversation:
    turns = []
    if not is_blank(history := row.get("history")):
        history = structured(history, '"history"')
        if not isinstance(history, list) or not all(
            isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in history
        ):
            raise BadRow('"history" is not a list of [question, answer] pairs.')
        for question, answer in history:
            turns.append(Turn("user", [as_text(question, 'a question in "history"')]))
            turns.append(Turn("assistant", [as_text(answer, 'an answer in "history"')]))
    extra = _optional_text(row, "input")
    instruction = _optional_text(row, "instruction") if extra else _text(row, "instruction")
    turns.append(Turn("user", ["\n".join(text for text in (instruction, extra) if text)]))
    turns.append(Turn("assistant", [_text(row, "output")]))
    return Conversation(turns)


def _tokenised(row: Row) -> Tokenised:
    row.need("input_ids")
    ids = _integers(row, "input_ids", None) or []
    learned = [True] * len(ids)
    if (labels := _integers(row, "labels", len(ids))) is not None:
        if any(label not in (IGNORE, token) for label, token in zip(labels, ids, strict=True)):
            raise BadRow(
                f'"labels" must repeat "input_ids", with {IGNORE} where nothing is learned. '
                "Do not shift them: the trainer does."
            )
        learned = [label != IGNORE for label in labels]
    for column in ("completion_mask", "assistant_masks"):
        if (mask := _integers(row, column, len(ids))) is not None:
            learned = [both and bool(flag) for both, flag in zip(learned, mask, strict=True)]
    if (real := _integers(row, "attention_mask", len(ids))) is not None:
        ids = [token for token, flag in zip(ids, real, strict=True) if flag]
        learned = [one for one, flag in zip(learned, real, strict=True) if flag]
    return Tokenised(ids, learned)


def _integers(row: Row, column: str, length: int | None) -> list[int] | None:
    if is_blank(value := row.get(column)):
        return None
    what = f'"{row.name(column)}"'
    value = structured(value, what)
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise BadRow(f"{what} is not a list of whole numbers.")
    if length is not None and len(value) != length:
        raise BadRow(f'{what} has {len(value)} entries, but "{row.name("input_ids")}" has {length}.')
    return value
