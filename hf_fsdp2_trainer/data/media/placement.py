"""Finds a row's images and videos, and their places in the rendered chat."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..chat.conversation import Attachment
from ..chat.template import OFFER, Template
from ..read.values import count
from ..types import BadRow, Media, MediaCodec


class ExpandedMedia(NamedTuple):
    media: Media
    text: str
    """What replaces the placeholder."""
    patches: int


class MediaSlot(NamedTuple):
    placed: ExpandedMedia
    span: tuple[int, int]
    """In the rendered chat: the placeholder, with the tokens that open and close it."""
    text: str


class MediaPlacer:
    def __init__(self, codec: MediaCodec, template: Template | None, cache_dir: Path) -> None:
        self._codec = codec
        self._cache_dir = cache_dir
        self._patterns = {}
        for kind, placeholder in codec.placeholders.items():
            before, after = template.wrapper(kind, placeholder) if template else ("", "")
            self._patterns[kind] = re.compile(f"({re.escape(before)})?{re.escape(placeholder)}({re.escape(after)})?")

    def locate(self, attachments: list[Attachment], folders: Sequence[Path], files: list[str]) -> list[ExpandedMedia]:
        """Adds to `files` the paths that the answer depends on, before anything can go wrong."""
        from .resolve import resolve  # Only here, because it imports the image libraries.

        placed = []
        for attachment in attachments:
            media = resolve(attachment.value, attachment.kind, folders, self._cache_dir, files)
            files += [source for source in media.files if isinstance(source, str) and source not in files[-4:]]
            placed.append(ExpandedMedia(media, *self._codec.expand(media)))
        return placed

    def slots(self, text: str, placed: list[ExpandedMedia]) -> list[MediaSlot]:
        slots = []
        for kind in {one.media.kind for one in placed}:
            own = [one for one in placed if one.media.kind == kind]
            found = list(self._patterns[kind].finditer(text))
            if len(found) != len(own):
                raise BadRow(
                    f"the row has {count(len(own), kind)}, but the chat template writes "
                    f"{self._codec.placeholders[kind]} {len(found)} times. {OFFER}"
                )
            for one, match in zip(own, found, strict=True):
                slots.append(MediaSlot(one, match.span(), f"{match[1] or ''}{one.text}{match[2] or ''}"))
        return sorted(slots, key=lambda slot: slot.span)
