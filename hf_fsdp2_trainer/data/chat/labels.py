"""Finds what the assistant writes in a rendered chat, with any template.

The chat is rendered twice: as it is, and with a tag at both ends of every text. Without its tags the second
must equal the first, so the tags show where each text went, and which were left out. An assistant's turn then
starts where the generation prompt for it ends, and ends with the first end token after its last text. Nothing
assumes that earlier turns stay the same when later ones are added.
"""

import bisect
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..read.values import shared_length
from ..types import BadRow
from .conversation import Conversation
from .template import OFFER, Message, Template

TextSpan = tuple[int, int]

# Letters and digits, which pass through `tojson`, `trim` and `string` unchanged.
_TAG = re.compile(r"Zq7(\d+)([oc])7qZ")
# Templates look for the likes of <think> at the ends of a text, so our tags go inside those.
_LEADING = re.compile(r"\s*(?:</?\w{1,30}>\s*){0,4}")
_TRAILING = re.compile(r"(?:\s*</\w{1,30}>)?\Z")
_WORD = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_LONG_CHAT = 32


@dataclass
class Labelled:
    text: str
    spans: dict[int, list[TextSpan]]
    """What the model writes, by the index of the assistant's turn."""
    left_out: set[str]
    """What the conversation has and the text lacks."""


class _Tag(NamedTuple):
    turn: int
    kind: str
    text: str
    start: int
    end: int


class _Tagger:
    """Puts tags in texts. A `light` one only opens each text, and leaves system prompts alone."""

    def __init__(self, chat: Conversation, light: bool) -> None:
        self.chat = chat
        self.light = light
        self.texts: list[tuple[int, str]] = []

    def __call__(self, index: int, kind: str, text: str) -> str:
        role = self.chat.turns[index].role
        if self.light and role == "system":
            return text
        if kind == "text" and role == "assistant" and "</think>" in text:
            thought, divider, answer = text.rpartition("</think>")
            return self._tag(index, "reasoning", thought) + divider + self._tag(index, kind, answer)
        return self._tag(index, kind, text)

    def _tag(self, index: int, kind: str, text: str) -> str:
        end = len(text.rstrip())
        start = leading.end() if (leading := _LEADING.match(text)) else 0
        if start >= end:
            if kind == "reasoning" or not end:
                return text
            start = len(text) - len(text.lstrip())
        if text[end - 1] == ">" and self.chat.turns[index].role != "assistant":
            trailing = _TRAILING.search(text, max(start + 1, end - 40), end)
            end = trailing.start() if trailing else end
        number = len(self.texts)
        self.texts.append((index, kind))
        closing = "" if self.light else f"Zq7{number}c7qZ"
        return f"{text[:start]}Zq7{number}o7qZ{text[start:end]}{closing}{text[end:]}"


class Labeller:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._headers: dict[tuple[str, str, str], int] = {}

    def forget(self) -> None:
        """Called between batches, so that a row's labels can't depend on which worker had it."""
        self._headers.clear()

    def label(self, chat: Conversation) -> Labelled:
        template = self.template
        plain = template.messages(chat.turns)
        text = template.render(plain, chat)
        for light in (False, True):
            tagger = _Tagger(chat, light)
            messages = template.messages(chat.turns, tagger)
            if (tagged := template.try_render(messages, chat)) is not None and _TAG.sub("", tagged) == text:
                break
        else:
            raise BadRow(f"the chat template rewrites the text of a message, so its labels can't be found. {OFFER}")
        last = chat.turns[-1]
        closer = template.closers.get(bool(last.calls), "") if last.role == "assistant" else ""
        found = list(_TAG.finditer(tagged))
        tags: dict[str, _Tag] = {}
        for match in found:  # The first of each: a tool's name comes again with its result.
            tags.setdefault(match[0], _Tag(*tagger.texts[int(match[1])], match[0], *match.span()))
        spans = self._spans(chat, messages, tagged + closer, list(tags.values()))
        left_out = _left_out(chat, tagger.texts, {int(match[1]) for match in found})
        if chat.tools and template.try_render(plain, chat, tools=False) == text:
            left_out.add("tool definitions")
        return Labelled(text + closer, _without_tags(spans, found), left_out)

    def _spans(
        self, chat: Conversation, messages: list[Message], tagged: str, tags: list[_Tag]
    ) -> dict[int, list[TextSpan]]:
        spans: dict[int, list[TextSpan]] = {}
        first = 0
        done = 0
        is_open = False
        for at, tag in enumerate(tags):
            after = tags[at + 1] if at + 1 < len(tags) else None
            if after is not None and after.turn == tag.turn:
                continue
            if chat.turns[tag.turn].role == "assistant":
                before = tags[first - 1] if first else None
                start = max(done, self._start(chat, messages, tagged, before, tags[first], is_open))
                stop = self._stop(tagged, tag, after)
                if stop is None and not self._may_stay_open(chat, tag, after):
                    raise BadRow(
                        f"the chat template writes no end token after turn {tag.turn + 1} (assistant), so "
                        f"its labels can't be found. {OFFER}"
                    )
                done = stop.end() if stop else tag.end
                is_open = stop is None and not self.template.only_last_turn_ends
                spans.setdefault(tag.turn, []).append((start, done))
            first = at + 1
        return spans

    def _stop(self, tagged: str, last: _Tag, after: _Tag | None) -> re.Match[str] | None:
        """gpt-oss closes its reasoning with an end token. An answer follows it, also one that has no text to tag."""
        stops = self.template.stop.finditer(tagged, last.end, after.start if after else len(tagged))
        stop = next(stops, None)
        closes_reasoning = stop and last.kind == "reasoning" and stop[0] in self.template.inner_stops
        return next(stops, stop) if closes_reasoning else stop

    def _may_stay_open(self, chat: Conversation, tag: _Tag, after: _Tag | None) -> bool:
        if tag.kind == "call" or not tag.text.endswith("c7qZ"):
            return False
        return self.template.only_last_turn_ends or (after is not None and chat.turns[after.turn].role == "assistant")

    def _start(
        self,
        chat: Conversation,
        messages: list[Message],
        tagged: str,
        before: _Tag | None,
        first: _Tag,
        continues: bool,
    ) -> int:
        """`continues` says that the template joins this turn to the assistant's turn before it."""
        if before and before.turn > first.turn:  # Gemma 4 writes a tool's result inside the calling turn.
            return first.start
        origin = before.end if before else 0
        gap = tagged[origin : first.start]
        key = (chat.turns[before.turn].role if before else "", gap, repr(chat.options))
        if key not in self._headers:
            length = self._prompt_length(chat, messages, first.turn, before, gap)
            header = self.template.header
            if header and (at := gap.find(header, length or 0)) >= 0 and not gap[length or at : at].strip():
                length = at + len(header)  # The prompt lacks the header, or nothing comes before the turn.
            if length is None and not continues:
                raise BadRow(
                    f"the chat template starts turn {first.turn + 1} (assistant) in another way than its "
                    f"generation prompt does, so its labels can't be found. {OFFER}"
                )
            self._headers[key] = length or 0
        return origin + self._headers[key]

    def _prompt_length(
        self, chat: Conversation, messages: list[Message], turn: int, before: _Tag | None, gap: str
    ) -> int | None:
        """How much of `gap`, which runs from the text before `turn` to its own, the model would be given."""

        def tail(known: list[Message], prompt: bool) -> str | None:
            text = self.template.try_render(known, chat, prompt=prompt) if known else None
            if before is None or text is None:
                return text
            return text.partition(before.text)[2] if before.text in text else None

        if turn > _LONG_CHAT and before:
            prompt = tail(_abridged(messages, before.turn, turn), prompt=True)
            if prompt and gap.startswith(prompt):
                return len(prompt)
        if (prompt := tail(messages[:turn], prompt=True)) is None:
            return None
        if gap.startswith(prompt):
            return len(prompt)
        # The prompt opens a block that this turn lacks, such as <think>, or the turn before it has changed.
        shared = shared_length(prompt, tail(messages[:turn], prompt=False) or "")
        if (length := _shared_words(prompt, gap)) > shared:
            return length
        cue = prompt[shared:].lstrip()
        opening = _WORD.match(cue)
        if opening is None or (at := gap.rfind(opening[0])) < 0:
            return None
        return at + _shared_words(cue, gap[at:])


def _abridged(messages: list[Message], kept: int, turn: int) -> list[Message]:
    """The messages before `turn`, less those from the first answer to the one that leads up to `kept`.

    Where each gap is new, as with the ids of calls, rendering them all for every turn would take quadratic time.
    """
    first, last = (
        next((at for at in order if messages[at]["role"] == "assistant"), 0)
        for order in (range(kept + 1), range(kept, -1, -1))
    )
    return messages[:first] + messages[last:turn]


def _shared_words(first: str, second: str) -> int:
    """The length of the common start, not counting half of a tag or word."""
    common = shared_length(first, second)
    return next((word.start() for word in _WORD.finditer(first) if word.end() > common), common)


def _without_tags(spans: dict[int, list[TextSpan]], found: list[re.Match[str]]) -> dict[int, list[TextSpan]]:
    ends = [match.end() for match in found]
    removed = [0]
    for match in found:
        removed.append(removed[-1] + len(match[0]))

    def move(position: int) -> int:
        return position - removed[bisect.bisect_right(ends, position)]

    return {turn: [(move(start), move(end)) for start, end in own] for turn, own in spans.items()}


def _left_out(chat: Conversation, texts: list[tuple[int, str]], shown: set[int]) -> set[str]:
    if len(shown) == len(texts):
        return set()
    left_out = set()
    present = {texts[number] for number in shown}
    for number, (index, kind) in enumerate(texts):
        turn = chat.turns[index]
        if number in shown:
            continue
        if kind == "reasoning":
            left_out.add("reasoning" if index == len(chat.turns) - 1 else "the reasoning of earlier turns")
        elif kind == "call":
            left_out.add("parallel tool calls" if (index, kind) in present else "tool calls")
        elif turn.calls:
            left_out.add("text beside a tool call")
        else:
            left_out.add("tool results" if turn.role == "tool" else f"{turn.role} messages")
    return left_out
