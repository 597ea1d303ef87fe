"""Fetches an image or a video once, within a time and a size limit."""

import hashlib
import os
import re
import time
import uuid
from pathlib import Path
from typing import BinaryIO

import requests
import urllib3

from ...runtime import console
from ..types import BadRow, MediaKind, writing_to_cache

MAX_BYTES = {"image": 100 * 2**20, "video": 2 * 2**30}
MAX_SECONDS = {"image": 60.0, "video": 600.0}
MAX_SILENCE = 20.0


def shown(url: str) -> str:
    """The URL for a message, without the password or the signature that it may hold."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1).partition("?")[0][:200]


def fetch(url: str, kind: MediaKind, cache_dir: Path) -> Path:
    """The cached copy. A failure is not cached."""
    path = (cache_dir / "urls" / hashlib.sha256(url.encode(errors="replace")).hexdigest()).absolute()
    record = path.with_suffix(".sha256")
    if path.is_file():
        if not record.is_file() or record.read_bytes() == _checksum_of(path):
            return path
        console.warn(f"the cached copy of {shown(url)} is damaged, so it is fetched again.")
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    with writing_to_cache(cache_dir):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                problem = _download(url, kind, file)
            if problem:
                raise BadRow(f"{kind} {shown(url)} can't be fetched: {problem}.")
            record.write_bytes(_checksum_of(partial))
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    return path


def _checksum_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _download(url: str, kind: MediaKind, file: BinaryIO) -> str | None:
    """What went wrong, if anything."""
    limit, seconds = MAX_BYTES[kind], MAX_SECONDS[kind]
    too_large = f"it is larger than {console.size(limit)}"
    deadline = time.monotonic() + seconds
    try:
        with requests.get(url, stream=True, timeout=MAX_SILENCE) as response:
            if response.status_code != 200:
                return f"the server answered {response.status_code} {response.reason}"
            if response.headers.get("Content-Type", "").startswith("text/html"):
                return "the server sent a web page"
            stated = response.headers.get("Content-Length", "")
            if stated.isdecimal() and int(stated) > limit:
                return too_large
            # `read1` returns what has come, so a server that trickles can't outlast the deadline.
            while chunk := response.raw.read1(2**20, decode_content=True):
                file.write(chunk)
                if file.tell() > limit:
                    return too_large
                if time.monotonic() > deadline:
                    return f"it took more than {seconds:g} seconds"
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        return f"the server was silent for {MAX_SILENCE:g} seconds"
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        # Their own messages repeat the whole URL.
        return f"the request failed ({type(error).__name__})"
    return None
