"""From whatever a row holds for an image or a video to a `Media`. Nothing is decoded here."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from ..types import BadRow, Media, MediaKind
from . import images, urls

_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{32,}={0,2}\s*")
_LONGEST_PATH = 1024

Folders = Sequence[str | os.PathLike[str]]


def resolve(value: Any, kind: MediaKind, folders: Folders, cache_dir: Path, tried: list[str] | None = None) -> Media:
    """Find the file, looking in `folders` in order, or fetch it into `cache_dir`. Raises `BadRow`.

    `value` is a path, URL, data URI, base64, bytes, `{bytes, path}`, `{url}` or PIL image. A video may also
    be a list of those, one for each frame. `tried` gains each path that is looked at.
    """
    tried = [] if tried is None else tried
    if kind == "video" and isinstance(value, list | tuple):
        if not value:
            raise BadRow("a video is given as a list of frames, and the list is empty.")
        frames = [_locate(frame, "image", folders, cache_dir, tried) for frame in value]
        return Media(kind, tuple(source for source, _ in frames), f"the video that starts with {frames[0][1]}")
    return Media(kind, *_locate(value, kind, folders, cache_dir, tried))


def _locate(value: Any, kind: MediaKind, folders: Folders, cache: Path, tried: list[str]) -> tuple[str | bytes, str]:
    """The source and the name."""
    name = f"the embedded {kind}"
    if isinstance(value, Mapping):
        if value.get("bytes") is not None and value.get("path"):
            name = f"{name} {value['path']}"
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), name
    if kind == "image" and isinstance(value, Image.Image | np.ndarray):
        return images.encode(value, name), name
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        found = "nothing" if value is None or isinstance(value, str) else f"a value of type {type(value).__name__}"
        raise BadRow(f"the row has {found} for one {kind}. Give a path, a URL, base64 or bytes.")

    scheme = value[:8].lower()
    if scheme.startswith(("http://", "https://")):
        return str(urls.fetch(value, kind, cache)), f"{kind} {urls.shown(value)}"
    if scheme.startswith("data:"):
        header, _, payload = value.partition(",")
        content = _from_base64(payload) if header.endswith(";base64") else None
        if content is None:
            raise BadRow(f"{name} is a data URI, but not valid base64.")
        return content, name
    if path := _find(value, folders, tried):
        return path, f"{kind} {value}"
    # A path can be valid base64 too, so short text has to prove that it is an image.
    if _BASE64.fullmatch(value) and (content := _from_base64(value)):
        with suppress(BadRow):
            if len(value) > _LONGEST_PATH or images.size_of(content, name):
                return content, name
    shown = value if len(value) <= 200 else f"{value[:60]}..."
    if "://" in value[:16] and not scheme.startswith("file://"):
        raise BadRow(f"{kind} {shown} can't be fetched: only http and https URLs can.")
    looked = "" if os.path.isabs(value) else f" (looked in {', '.join(dict.fromkeys(map(str, folders)))})"
    raise BadRow(f"{kind} {shown} is not there{looked}.")


def _find(text: str, folders: Folders, tried: list[str]) -> str | None:
    # qwen-vl-utils takes whatever follows `file://` as the path, and browsers escape it.
    is_uri = text.lower().startswith("file://")
    for spelling in (text[7:], unquote(text[7:])) if is_uri else (text,):
        for folder in (*folders, *([""] if os.path.isabs(spelling) else [])):
            path = os.path.join(folder, os.path.expanduser(spelling) if spelling[:2] == "~/" else spelling)
            if len(text) <= _LONGEST_PATH:
                tried.append(os.path.abspath(path))
            if os.path.isfile(path):
                return os.path.abspath(path)
    return None


def _from_base64(text: str) -> bytes | None:
    bare = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True)
    except ValueError:
        return None
