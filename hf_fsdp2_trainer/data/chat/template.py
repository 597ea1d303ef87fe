"""A chat template, and what sample chats show about how it wants its messages and ends its turns."""

import datetime
import itertools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from ...runtime.errors import UserError
from ..read.values import shared_length
from ..types import BadRow, MediaKind
from .conversation import Attachment, Call, Conversation, Turn

OFFER = "Set model.chat_template to a template that takes it."
TODAY = datetime.datetime(2024, 7, 26)
"""For templates that write the date: a resume needs the same tokens. Llama 3.1 always writes this one."""

Message = dict[str, Any]
_RESERVED = {"messages", "tools", "conversations", "chat_template", "add_generation_prompt", "documents"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "What."}}},
    },
}


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens`. They share prefixes in the pattern, as a model can have thousands."""

    def branch(words: list[str]) -> str:
        if len(words) == 1:
            return re.escape(words[0])
        shared = words[0][: shared_length(words[0], words[-1])]  # They are sorted.
        groups: dict[str, list[str]] = {}
        for word in words:
            groups.setdefault(word[len(shared) : len(shared) + 1], []).append(word[len(shared) :])
        ordered = sorted(groups.items(), reverse=True)  # The word that ends here comes last.
        return f"{re.escape(shared)}(?:{'|'.join(branch(group) for _, group in ordered)})"

    words = sorted(set(filter(None, tokens)))
    return re.compile(branch(words) if words else "(?!)")


def with_fixed_date(source: str) -> str:
    """A macro takes the place of `strftime_now`, as transformers hands a template no function of ours."""
    if "strftime_now" not in source:
        return source
    codes = [f"%{code}" for code in (*"aAbBcCdDeFfGgHhIjklmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I", "-j")]
    filters = "".join(f"|replace({code!r}, {TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


class Template:
    def __init__(self, source: str | dict[str, str], variables: dict[str, Any], added: Iterable[str]) -> None:
        """`variables` are the likes of `eos_token`, and `added` the tokenizer's whole-word tokens."""
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja = render_jinja_template
        sources = source if isinstance(source, dict) else {"default": source}
        self._sources = {name: with_fixed_date(text) for name, text in sources.items()}
        if "default" not in self._sources:
            names = ", ".join(self._sources)
            raise UserError(f"The model has several chat templates ({names}) and no default. {OFFER}")
        self._variables = variables
        self._added = any_of(token for token in added if token.strip())
        self._as_parts = False
        self._arguments_as_text = False
        self._reasoning_key = _REASONING_KEYS[0]
        self.header = ""
        """What opens an assistant's turn after a user's, where that is known."""
        self._ignores_prompt = False
        self.stops: set[str] = set()
        """What can end an assistant's turn."""
        self.inner_stops: set[str] = set()
        """Those that end only earlier turns. gpt-oss's also ends its reasoning, so generation must go on."""
        self.openers = {"</think>"}
        """What the model writes before the answer itself, after any reasoning."""
        self.reasons = "</think>" in self._sources["default"]
        self.closers: dict[bool, str] = {}
        """What to add after a last turn, without and with tool calls, that the template leaves open."""
        self.only_last_turn_ends = False
        self.framing: set[str] = set()
        """Tokens that part one turn from the next."""
        self.warning: str | None = None
        self._study_turns()
        self._study_calls()
        self._study_reasoning()
        self.stop = any_of(self.stops)
        self.writes_names = "Nx1" in self._written([Turn("user", ["Qx1"], name="Nx1"), Turn("assistant", ["Ax1"])])

    def messages(self, turns: list[Turn], rewrite: Callable[[int, str, str], str] | None = None) -> list[Message]:
        """`rewrite(turn's index, kind, text)` can change each text on its way."""
        change = rewrite or (lambda index, kind, text: text)
        messages = []
        for index, turn in enumerate(turns):
            message: Message = {"role": turn.role}
            if turn.reasoning:
                message[self._reasoning_key] = change(index, "reasoning", turn.reasoning)
            if self._as_parts or any(isinstance(part, Attachment) for part in turn.parts):
                message["content"] = [
                    {"type": "text", "text": change(index, "text", part)}
                    if isinstance(part, str)
                    else {"type": part.kind}
                    for part in turn.parts or [""]
                ]
            else:
                message["content"] = change(index, "text", turn.text)
            if turn.calls:
                message["tool_calls"] = [self._call(call, change(index, "call", call.name)) for call in turn.calls]
            if turn.name:
                message["name"] = turn.name
            if turn.call_id:
                message["tool_call_id"] = turn.call_id
            messages.append(message)
        return messages

    def _call(self, call: Call, name: str) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self._arguments_as_text else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def render(self, messages: list[Message], chat: Conversation, *, prompt: bool = False, tools: bool = True) -> str:
        if clash := _RESERVED & chat.options.keys():
            raise BadRow(f'"chat_template_kwargs" can\'t set "{min(clash)}".')
        source = self._sources["tool_use" if chat.tools and "tool_use" in self._sources else "default"]
        try:
            rendered, _ = self._render_jinja(
                [messages],
                tools=chat.tools if chat.tools and tools else None,
                chat_template=source,
                add_generation_prompt=prompt,
                **self._variables | chat.options,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = str(error).strip().rstrip(".!")[:300] or type(error).__name__
            raise TemplateRefusal(f"the chat template rejects this conversation: {cause}. {OFFER}", cause) from None
        return rendered[0] + self.header if prompt and self._ignores_prompt else rendered[0]

    def try_render(self, messages: list[Message], chat: Conversation, **options: bool) -> str | None:
        try:
            return self.render(messages, chat, **options)
        except BadRow:
            return None

    def wrapper(self, kind: MediaKind, placeholder: str) -> tuple[str, str]:
        """The tokens that the template writes before and after each image or video."""
        text = self._written([Turn("user", ["Qx1", Attachment(kind), "Qx2"])])
        tokens = f"((?:{self._added.pattern})*)"
        found = re.search(f"Qx1{tokens}{re.escape(placeholder)}{tokens}Qx2", text)
        return (found[1], found[2]) if found else ("", "")

    def _sample(self, turns: list[Turn], *, prompt: bool = False) -> str:
        tools = [_TOOL] if any(turn.calls for turn in turns) else []
        return self.render(self.messages(turns), Conversation(turns, tools), prompt=prompt)

    def _written(self, turns: list[Turn], *, prompt: bool = False) -> str:
        """Nothing, if the template rejects the sample."""
        try:
            return self._sample(turns, prompt=prompt)
        except BadRow:
            return ""

    def _study_turns(self) -> None:
        words = ["Qx1", "Ax1", "Qx2", "Ax2"]
        chat = [Turn("user" if word[0] == "Q" else "assistant", [word]) for word in words]
        cause = "it leaves out the text of a message"
        for self._as_parts in (False, True):
            try:
                text = self._sample(chat)
            except TemplateRefusal as rejected:
                cause = cause if self._as_parts else rejected.cause
                continue
            if all(word in text for word in words) and "'type': 'text'" not in text:
                break
        else:
            raise UserError(
                f"The chat template can't write a plain chat of four turns: {cause}. "
                "Set model.chat_template to a Jinja file that can."
            )
        between, last = _between(text, "Ax1", "Qx2"), text.rpartition("Ax2")[2]
        opening = _between(text, "Qx1", "Ax1")
        self.framing = set(self._added.findall(between + last + opening)) - {"<think>", "</think>"}
        self._study_stops(opening, between, last)
        tail, prompted = (self._sample(chat[:1], prompt=on).rpartition("Qx1")[2] for on in (False, True))
        self._ignores_prompt = tail == prompted
        if not prompted.startswith(tail):  # Phi ends a chat that has no generation prompt with an EOS.
            tail = tail.removesuffix(self._variables.get("eos_token") or "")
        if opening.startswith(tail):
            header = opening if self._ignores_prompt else opening[: shared_length(opening, prompted)]
            self.header = re.split("</?think>|<$", header[len(tail) :])[0].rstrip(" ")

    def _study_stops(self, opening: str, between: str, last: str) -> None:
        in_middle, at_end = self._added.findall(between), self._added.findall(last)
        eos = self._variables.get("eos_token")
        if shared := at_end[: shared_length(in_middle, at_end)]:
            # Some templates write the next header even after the last turn.
            header = self._added.findall(opening)[1:]
            ending = [shared[0], *itertools.takewhile(lambda token: token not in header, shared[1:])]
            self.stops = {eos if eos and eos in ending else ending[-1]}
        elif at_end and in_middle and last.startswith(at_end[0]):
            self.stops = {in_middle[0], at_end[0]}  # The last turn has an end token of its own.
            self.inner_stops = self.stops - {at_end[0]}
        elif in_middle and not last.strip():
            self.stops = {in_middle[0]}  # The model ends its turn by starting the next one.
            self.closers[False] = in_middle[0]
        elif spelled := last[: shared_length(between, last)].strip():
            self.stops = {spelled}
            self.warning = (
                f"the chat template ends a turn with {spelled!r}, which is not a token of this tokenizer. "
                "The model learns to spell it, and generation needs it as a stop string"
            )
        elif at_end:
            self.stops = {at_end[0]}
            self.only_last_turn_ends = True
        elif eos:
            self.stops = {eos}
            self.closers = {False: eos, True: eos}
            self.only_last_turn_ends = True
            self.warning = f"the chat template writes no end token, so {eos} is added after the last answer"
        else:
            raise UserError(
                "The chat template writes nothing after an answer, and the tokenizer has no end token, so "
                "the model could never learn to stop. Set model.chat_template to one that ends each turn."
            )

    def _study_calls(self) -> None:
        call = Turn("assistant", [], calls=[Call("Cx1", {"x": "Vx1"}, "call00001")])
        chat = [Turn("user", ["Qx1"]), call, Turn("tool", ["Rx1"], name="find", call_id="call00001")]
        for self._arguments_as_text in (False, True):
            alone, answered = self._written(chat[:2]), self._written(chat)
            if answered and "Vx1" in alone and "{'x': 'Vx1'}" not in alone:
                break
        else:
            self._arguments_as_text = False
            return
        at_end = self._added.findall(alone.rpartition("Vx1")[2])
        in_middle = self._added.findall(_between(answered, "Vx1", "Rx1"))
        if self.stops & set(at_end) or self.warning:
            return
        if self.closers and not self.only_last_turn_ends and len(in_middle) > len(at_end):
            self.closers[True] = in_middle[len(at_end)]
            self.stops.add(self.closers[True])
        elif at_end:
            self.stops.add(at_end[-1])

    def _study_reasoning(self) -> None:
        asked = [Turn("user", ["Qx1"])]
        thought_out = [*asked, Turn("assistant", ["Ax1"], reasoning="Tx1")]
        for self._reasoning_key in _REASONING_KEYS:
            if "Tx1" in self._written(thought_out):
                break
        else:
            self._reasoning_key = _REASONING_KEYS[0]
        prompt, plain = self._written(asked, prompt=True), self._written([*asked, Turn("assistant", ["Ax1"])])
        if not (prompt and plain and (reasoned := self._written(thought_out))):
            return
        found = [plain[len(prompt) :].partition("Ax1")[0]] if plain.startswith(prompt) else []
        if "Ax1" in reasoned.partition("Tx1")[2]:
            self.reasons = True
            found.append(_between(reasoned, "Tx1", "Ax1"))
        # Only markup: plain words could be part of an answer.
        self.openers |= {text.strip() for text in found if self._added.search(text) or "</" in text}


class TemplateRefusal(BadRow):
    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
