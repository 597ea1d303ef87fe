"""Message lists, as OpenAI, ShareGPT and LLaMA-Factory write them, to turns."""

import difflib
import json
import re
from typing import Any

from ..read.values import (
    MAX_TURNS,
    as_text,
    check_nesting,
    excerpt,
    fields_of,
    first_of,
    is_blank,
    kind_of,
    structured,
)
from ..types import BadRow, MediaKind
from .attachments import attach_to_turn, refuse_clip
from .conversation import Attachment, Call, Turn

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_MEDIA_PARTS: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_KEYS: dict[str, MediaKind] = {"videos": "video", "video": "video", "images": "image", "image": "image"}
_WEIGHTS = ("weight", "loss_weight", "train", "training", "loss")
_CONTENTS = ("content", "value", "text")
_KEYS = {
    *("role", "from", *_CONTENTS, "name", "tool_call_id", "tool_calls", "function_call"),
    *("reasoning_content", "reasoning", "thinking", *_MEDIA_KEYS, *_WEIGHTS),
}
# Other trainers choose labels with these, and don't agree on what they mean.
_MASKS = ("train_detail", "training_detail", "train_details", "mask", "masked", "loss_mask", "loss_scale")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_turns(value: Any, column: str) -> list[Turn]:
    messages = structured(value, f'"{column}"')
    if not isinstance(messages, list):
        raise BadRow(f'"{column}" is {kind_of(messages)}, not a list of messages.')
    if not messages:
        raise BadRow(f'"{column}" has no messages.')
    if len(messages) > MAX_TURNS:
        raise BadRow(f'"{column}" has {len(messages):,} messages; the limit is {MAX_TURNS:,}.')
    turns: list[Turn] = []
    for number, message in enumerate(messages, 1):
        turn = _turn(message, f'message {number} of "{column}"')
        if turn.role == "call":
            turn.role = "assistant"
            # These formats give the text beside a call, and each parallel call, a message of its own.
            if turns and turns[-1].role == "assistant" and turns[-1].learn == turn.learn and not turn.reasoning:
                turns[-1].calls += turn.calls
                turns[-1].unused += turn.unused
                continue
        turns.append(turn)
    return turns


def _turn(message: Any, what: str) -> Turn:
    fields = fields_of(message, what)
    turn = Turn(_role(fields, what), [], learn=_is_learned(fields, what))
    content = first_of(fields, *_CONTENTS)
    if turn.role == "call" and content is not None:
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            turn.reasoning, content = thought[1].strip(), content[thought.end() :]
        turn.calls = _calls(content, what)
    elif turn.role == "tool" and isinstance(content, (dict, list)) and not _are_parts(content):
        turn.parts = [json.dumps(_plain(content), ensure_ascii=False)]
    elif content is not None:
        add_content(turn, content, what)
    if content is None or len(fields) > 2:
        _add_extras(turn, fields, what)
    if content is None and not (turn.calls or turn.reasoning or turn.parts):
        raise BadRow(f'{what} has no "content" (it has: {", ".join(fields)}).')
    if turn.calls and turn.role not in ("assistant", "call"):
        raise BadRow(f"{what} has tool calls, but its role is {turn.role}, not assistant.")
    return turn


def _add_extras(turn: Turn, fields: dict[str, Any], what: str) -> None:
    if not is_blank(calls := first_of(fields, "tool_calls", "function_call")):
        turn.calls += _calls(calls, what)
    if not is_blank(reasoning := first_of(fields, "reasoning_content", "reasoning", "thinking")):
        turn.reasoning = as_text(reasoning, f"the reasoning of {what}")
    if not is_blank(name := fields.get("name")):
        turn.name = as_text(name, f"the name of {what}")
    if not is_blank(call_id := fields.get("tool_call_id")):
        turn.call_id = as_text(call_id, f"the tool_call_id of {what}")
    for key, kind in _MEDIA_KEYS.items():
        if not is_blank(media := fields.get(key)):
            attach_to_turn(turn, kind, key, media, what)
    refuse_clip(fields, what)
    turn.unused += tuple(key for key, value in fields.items() if key not in _KEYS and not is_blank(value))
    if turn.role in ("assistant", "call") and (masks := [key for key in turn.unused if key in _MASKS]):
        raise BadRow(
            f'{what} has "{masks[0]}", which is not applied here. A turn is learned whole, or with '
            '"weight": 0 not at all. Remove the key.'
        )


def _role(fields: dict[str, Any], what: str) -> str:
    written = first_of(fields, "role", "from")
    if not isinstance(written, str) or not written.strip():
        raise BadRow(f'{what} has no "role" or "from" (it has: {", ".join(fields) or "nothing"}).')
    role = written.strip().lower()
    if role in ROLES:
        return ROLES[role]
    if near := difflib.get_close_matches(role[:40], ROLES, n=1, cutoff=0.75):
        raise BadRow(f'{what} has the role {excerpt(written)}. Did you mean "{near[0]}"?')
    if not re.fullmatch(r"[\w -]{1,40}", role):
        raise BadRow(f"{what} has the role {excerpt(written)}, which is not a name.")
    return role  # The chat template may know it.


def _is_learned(fields: dict[str, Any], what: str) -> bool:
    weight = first_of(fields, *_WEIGHTS)
    if weight is None:
        return True
    spelled = str(weight).strip().lower()
    if spelled not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BadRow(f"{what} has the weight {excerpt(weight)}. A turn is learned (1) or not (0).")
    return spelled in ("1", "1.0", "true")


def _are_parts(content: Any) -> bool:
    known = (*_TEXT_PARTS, *_MEDIA_PARTS)
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in known for part in content)
    )


def add_content(turn: Turn, content: Any, what: str) -> None:
    if isinstance(content, str):
        _add_text(turn, content)
        return
    content = structured(content, what)
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            _add_part(turn, fields_of(part, f"a part of {what}"), what)
        else:
            _add_text(turn, as_text(part, f"the content of {what}"))


def _add_text(turn: Turn, text: str) -> None:
    if turn.parts and isinstance(turn.parts[-1], str):
        turn.parts[-1] += text
    elif text:
        turn.parts.append(text)


def _add_part(turn: Turn, part: dict[str, Any], what: str) -> None:
    kind = str(part.get("type") or next((key for key in (*_MEDIA_PARTS, "text") if key in part), "")).lower()
    if kind in _TEXT_PARTS:
        _add_text(turn, as_text(first_of(part, "text", "value", "content"), f"a text part of {what}"))
    elif kind in _MEDIA_PARTS:
        media = _MEDIA_PARTS[kind]
        keys = (media, f"{media}_url", "url", "path", "base64", "bytes", "value")
        value = first_of(part, *keys)
        for fields in (part, value):
            refuse_clip(fields, f"a part of {what}")
        turn.unused += tuple(key for key in part if key not in (*keys, "type") and not is_blank(part[key]))
        if isinstance(value, dict) and value.get("url"):
            value = value["url"]
        turn.parts.append(Attachment(media, None if is_blank(value) else value))
    elif kind in ("reasoning", "thinking"):
        turn.reasoning += as_text(first_of(part, kind, "text", "value"), f"a reasoning part of {what}")
    elif kind == "tool_call":
        turn.calls += _calls(first_of(part, "value", "tool_call") or part, what)
    elif kind:
        raise BadRow(
            f"{what} has a part of type {excerpt(kind)}. Known types: text, image, image_url, video, "
            "reasoning, tool_call."
        )
    else:
        by_columns = bool(part) and all(key.isdecimal() for key in part)
        remedy = 'Save a data frame with orient="records"' if by_columns else "To learn JSON, give it as a string"
        raise BadRow(f'{what} has an object with no "type" as content. {remedy}.')


def _calls(value: Any, what: str) -> list[Call]:
    what = f"a tool call in {what}"
    value = structured(value, what)
    calls = []
    for item in value if isinstance(value, list) else [value]:
        outer = fields_of(item, what)
        inner = fields_of(outer["function"], what) if "function" in outer else outer
        if not isinstance(name := inner.get("name"), str) or not name.strip():
            raise BadRow(f'{what} has no "name".')
        arguments = first_of(inner, "arguments", "parameters", "args")
        for _ in range(2):  # Logs often hold arguments that were encoded twice.
            if isinstance(arguments, str):
                arguments = structured(arguments.strip() or "{}", f'"arguments" of {what}')
        if not isinstance(arguments, dict | None):
            raise BadRow(f'"arguments" of {what} is {kind_of(arguments)}, not an object.')
        call_id = None if is_blank(outer.get("id")) else as_text(outer["id"], f"the id of {what}")
        calls.append(Call(name, _plain(arguments or {}), call_id))
    return calls


def _plain(value: Any) -> Any:
    check_nesting(value)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise BadRow(f"a tool, call or result holds something that JSON can't: {error}.") from None


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Tool definitions, in the shape that chat templates expect."""
    value = structured(value, '"tools"')
    tools = []
    for item in value if isinstance(value, list) else [value]:
        tool = _without_nulls(_plain(structured(item, "a tool")))
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRow('a tool in "tools" has no "name".')
        if isinstance(function.get("parameters"), str):
            function["parameters"] = structured(function["parameters"], "a tool's parameters")
        tools.append({"type": "function", "function": {k: v for k, v in function.items() if k != "type"}})
    return tools


def _without_nulls(value: Any) -> Any:
    """Arrow gives every tool the properties of all the others, as nulls. A default can really be null."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k in ("default", "const")}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def link_calls(turns: list[Turn]) -> None:
    """Give each call an id and each result its call's id and name: some templates need them."""
    waiting: list[Call] = []
    count = 0
    for turn in turns:
        if turn.calls:
            waiting = list(turn.calls)
            for call in waiting:
                count += 1
                call.id = call.id or f"call{count:05d}"  # Mistral's templates want nine characters.
        elif turn.role == "tool":
            possible = [call for call in waiting if turn.call_id in (None, call.id)]
            if possible:
                answered = next((call for call in possible if call.name == turn.name), possible[0])
                waiting.remove(answered)
                turn.call_id, turn.name = answered.id, turn.name or answered.name
