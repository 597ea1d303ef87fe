"""Puts the images and videos of a row's columns in their places in the conversation."""

import re
from typing import Any

from ..read.values import count, is_blank, is_null, structured
from ..types import BadRow, MediaKind
from .conversation import Attachment, Conversation, Turn


def attach(conversation: Conversation, kind: MediaKind, column: str, value: Any, *, sees: bool) -> None:
    """Fill markers and empty parts from `value`. With neither, the media open the first user turn.

    `<image>` is a marker only where it can be one: for a model that `sees`, in a row with no such parts.
    """
    if value is None and not sees:
        return
    values = _listed(value, kind, column)
    parts = [part for part in conversation.attachments if part.kind == kind]
    if parts:
        slots = [part for part in parts if part.value is None]
        counted = f"the messages have {count(len(slots), f'empty {kind} part')}"
    elif values or sees:
        slots = _open_markers(conversation, kind)
        counted = f"the text has {count(len(slots), f'<{kind}> marker')}"
    else:
        return
    if values and not slots and not parts:
        first = next((turn for turn in conversation.turns if turn.role == "user"), None)
        if first is None:
            raise BadRow(f'"{column}" is given, but there is no user turn to show it in.')
        at = next((i for i, part in enumerate(first.parts) if isinstance(part, str)), len(first.parts))
        first.parts[at:at] = [Attachment(kind, one) for one in values]
    elif len(slots) != len(values):
        listed = f'"{column}" lists {len(values)}' if values else f'the row has no "{column}"'
        raise BadRow(f"{counted} but {listed}.")
    else:
        for slot, one in zip(slots, values, strict=True):
            slot.value = one


def attach_to_turn(turn: Turn, kind: MediaKind, key: str, value: Any, what: str) -> None:
    """A message's own `images` or `videos` fill its empty parts or its markers, or else open it."""
    values = _listed(value, kind, key)
    alone = Conversation([turn])
    slots = [part for part in alone.attachments if part.kind == kind and part.value is None]
    slots = slots or _open_markers(alone, kind)
    if not slots:
        turn.parts[:0] = [Attachment(kind, one) for one in values]
    elif len(slots) != len(values):
        raise BadRow(f'{what} has {count(len(slots), f"<{kind}> marker")} but its "{key}" lists {len(values)}.')
    for slot, one in zip(slots, values, strict=False):
        slot.value = one


def refuse_clip(fields: Any, what: str) -> None:
    """With the whole video shown, the answer would be about something else."""
    if isinstance(fields, dict) and (fields.get("video_start") or not is_blank(fields.get("video_end"))):
        raise BadRow(
            f'{what} has "video_start" or "video_end", but a video is always shown whole. '
            "Cut the clip into a file of its own, or give its frames as a list."
        )


def _listed(value: Any, kind: MediaKind, column: str) -> list[Any]:
    if is_blank(value):
        return []
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]\[]', value):
        value = structured(value, f'"{column}"')
    for one in value if isinstance(value, (list, tuple)) else [value]:
        refuse_clip(one, f'"{column}"')
    if not isinstance(value, (list, tuple)):
        return [value]
    if kind == "video" and all(isinstance(one, str) and _STILL.search(one) for one in value):
        return [list(value)] if value else []  # The frames of one video.
    return [one for one in value if not is_null(one)]


_STILL = re.compile(r"\.(jpe?g|png|bmp|webp)$", re.IGNORECASE)


def _open_markers(conversation: Conversation, kind: MediaKind) -> list[Attachment]:
    # LLaVA sets a marker off with a line break. The chat template has its own way to do that.
    marker = re.compile(rf"\n<{kind}>\Z|<{kind}>\n?")
    slots = []
    for turn in conversation.turns:
        parts: list[str | Attachment] = []
        for part in turn.parts:
            if not isinstance(part, str):
                parts.append(part)
                continue
            for index, text in enumerate(marker.split(part)):
                if index:
                    slots.append(Attachment(kind))
                    parts.append(slots[-1])
                if text:
                    parts.append(text)
        turn.parts = parts
    return slots
