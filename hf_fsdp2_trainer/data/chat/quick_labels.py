"""A short cut to the labels of a chat that is only roles and text, which most are.

A sample chat with the same roles is labelled once. If a real chat renders as that sample with its own texts
put in, its labels lie at the same places. If not, it is labelled in full.
"""

import bisect
import itertools
import re
from typing import NamedTuple

from ..types import BadRow
from .conversation import Conversation, Turn
from .labels import Labelled, Labeller
from .template import Template

_SAMPLE = re.compile(r"Zq7(\d+)s7qZ")
_MOST_TURNS = 200  # Longer chats seldom have the same roles, and their samples would fill the memory.


class _Skeleton(NamedTuple):
    between: list[str]
    """What the template writes before, between and after the texts."""
    spans: dict[int, list[tuple[int, int, int, int]]]
    """The start and the end of each span, as an index into `between` and an offset."""


class QuickLabeller(Labeller):
    def __init__(self, template: Template) -> None:
        super().__init__(template)
        self._layouts: dict[tuple[str, ...], _Skeleton | None] = {}

    def label(self, chat: Conversation) -> Labelled:
        if len(chat.turns) > _MOST_TURNS or chat.tools or chat.options or not all(map(_is_plain, chat.turns)):
            return super().label(chat)
        roles = tuple(turn.role for turn in chat.turns)
        if roles not in self._layouts and len(self._layouts) < 1000:
            self._layouts[roles] = self._layout(roles)
        if (layout := self._layouts.get(roles)) is None:
            return super().label(chat)
        text = self.template.render(self.template.messages(chat.turns), chat)
        texts = [*(turn.text for turn in chat.turns), ""]
        pieces = [before + own for before, own in zip(layout.between, texts, strict=True)]
        if "".join(pieces) != text:
            return super().label(chat)
        starts = [0, *itertools.accumulate(map(len, pieces))]
        spans = {
            turn: [(starts[first] + start, starts[last] + end) for first, start, last, end in own]
            for turn, own in layout.spans.items()
        }
        return Labelled(text, spans, set())

    def _layout(self, roles: tuple[str, ...]) -> _Skeleton | None:
        sample = Conversation([Turn(role, [f"Zq7{index}s7qZ"]) for index, role in enumerate(roles)])
        try:
            labelled = super().label(sample)
        except BadRow:
            return None
        found = list(_SAMPLE.finditer(labelled.text))
        if [int(match[1]) for match in found] != list(range(len(roles))):
            return None
        starts = [0, *(match.end() for match in found)]

        def place(position: int) -> tuple[int, int]:
            index = bisect.bisect_right(starts, position) - 1
            return index, position - starts[index]

        spans = {turn: [(*place(a), *place(b)) for a, b in own] for turn, own in labelled.spans.items()}
        return _Skeleton(_SAMPLE.split(labelled.text)[::2], spans)


def _is_plain(turn: Turn) -> bool:
    if len(turn.parts) != 1 or turn.reasoning or turn.calls or turn.name or turn.call_id:
        return False
    # A text that opens with a tag or a space can share its start with the generation prompt.
    text = turn.parts[0]
    return isinstance(text, str) and text[:1] not in "<" and text == text.strip()
