"""Finds a row's images and videos, and their places in the rendered chat."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.conversation import Attachment
from ..chat.template import OFFER, Template
from ..read.values import count
from ..types import BadRow, Media, MediaCodec, MediaKind

_KINDS: tuple[MediaKind, ...] = ("image", "video")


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
        from .resolve import resolve  # Only here, because it imports the image libraries.

        self._resolve = resolve
        self._codec = codec
        self._cache_dir = cache_dir
        self._placeholder = {kind: codec.placeholder(kind) for kind in _KINDS}
        self.placeholders = {text for text in self._placeholder.values() if text}
        self._patterns = {}
        for kind, placeholder in self._placeholder.items():
            before, after = template.wrapper(kind, placeholder) if template else ("", "")
            self._patterns[kind] = re.compile(f"({re.escape(before)})?{re.escape(placeholder)}({re.escape(after)})?")

    def locate(self, attachments: list[Attachment], folders: Sequence[Path], files: list[str]) -> list[ExpandedMedia]:
        """Adds to `files` the paths that the answer depends on, before anything can go wrong."""
        placed = []
        for attachment in attachments:
            files += _candidates(attachment.value, folders)
            media = self._resolve(attachment.value, attachment.kind, folders, self._cache_dir)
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
                    f"{self._placeholder[kind]} {len(found)} times. {OFFER}"
                )
            for one, match in zip(own, found, strict=True):
                slots.append(MediaSlot(one, match.span(), f"{match[1] or ''}{one.text}{match[2] or ''}"))
        return sorted(slots, key=lambda slot: slot.span)

    def stray_placeholder(self, text: str) -> str | None:
        return next((token for token in sorted(self.placeholders) if token in text), None)


def _candidates(value: Any, folders: Sequence[Path]) -> Iterator[str]:
    """Each path that `value` could mean, up to the first that exists."""
    if isinstance(value, (list, tuple)):
        for frame in value:
            yield from _candidates(frame, folders)
    elif isinstance(value, dict):
        if value.get("bytes") is None:
            yield from _candidates(value.get("path") or value.get("url"), folders)
    elif isinstance(value, (str, os.PathLike)):
        name = str(value).removeprefix("file://")
        if len(name) < 1024 and "://" not in name and not name.startswith("data:") and "\0" not in name:
            for folder in folders:
                yield (path := os.path.abspath(os.path.join(folder, os.path.expanduser(name))))
                if os.path.exists(path):
                    return
