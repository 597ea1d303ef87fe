"""Text to tokens, keeping track of where each piece went, and keeping the data's special tokens as text."""

import bisect
import functools
import itertools
import json
import re
from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import xxhash
from tokenizers import AddedToken, Tokenizer

from ..read.values import MAX_TEXT_CHARACTERS, shared_length
from ..types import BadRow, writable_tokens
from . import windows
from .template import any_of
from .windows import END, START

_ESCAPE = re.compile(r"Zq7(\d+)t7qZ")
_THINKING = ("<think>", "</think>")

Range = tuple[int, int]
TokenIds: TypeAlias = "array[int]"
"""Four bytes a token, where a list takes forty."""


def fingerprint_of(tokenizer: Any) -> str:
    if (backend := _backend_of(tokenizer)) is not None:
        content = backend.to_str()
    else:
        sample = tokenizer.encode(" A sample,\n\twith Ünïcode 12345  and CAPS.")
        content = repr((sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder, sample))
    named = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
    named += "".join(map(repr, sorted(writable_tokens(tokenizer))))
    return xxhash.xxh3_128_hexdigest(f"{type(tokenizer).__name__} {named} {content}".encode())


def _backend_of(tokenizer: Any) -> Tokenizer | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        return None
    if backend.truncation or backend.padding or backend.encode_special_tokens:  # Left by the caller's last use.
        backend = Tokenizer.from_str(backend.to_str())
        backend.no_truncation()
        backend.no_padding()
    return backend


class SpanTokenizer:
    def __init__(self, tokenizer: Any, guarded: Collection[str] = ()) -> None:
        """`guarded` are tokens that a message can't write, beside the special ones."""
        self._tokenizer = tokenizer
        self._backend = _backend_of(tokenizer)
        wanted = {*guarded, *tokenizer.all_special_tokens}
        named = (token for token in tokenizer.special_tokens_map.values() if isinstance(token, str))
        self._writable = writable_tokens(tokenizer).difference(guarded, named)
        self._guarded: dict[int, AddedToken] = {
            number: token
            for number, token in tokenizer.added_tokens_decoder.items()
            if (token.special or token.content in wanted) and token.content.strip()
        }
        self.ids = {token.content: number for number, token in self._guarded.items()}
        """Of the special and the guarded tokens, which `pattern` finds."""
        self.pattern = any_of(self.ids)
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.eos: int | None = tokenizer.eos_token_id
        bos = tokenizer.bos_token_id
        self.bos: int | None = bos if tokenizer.encode("a")[:1] == [bos] else None
        """The token that the tokenizer puts before plain text, if it does."""

    def escape(self, value: Any, *, thinks: bool = False) -> Any:
        """Hide all but the user's special tokens from the template and the tokenizer. `encode` spells them out."""
        if isinstance(value, str):
            kept = self._writable.union(_THINKING) if thinks else self._writable
            return self.pattern.sub(lambda m: m[0] if m[0] in kept else f"Zq7{self.ids[m[0]]}t7qZ", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def unescape(self, text: str) -> str:
        return _ESCAPE.sub(lambda m: self._guarded[int(m[1])].content if int(m[1]) in self._guarded else m[0], text)

    def encode(self, pieces: Sequence[str]) -> tuple[TokenIds, list[Range]]:
        """The tokens of the joined pieces, and for each piece the tokens that hold any of it."""
        text = "".join(pieces)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise BadRow(f"the row has {len(text):,} characters of text; the limit is {MAX_TEXT_CHARACTERS:,}.")
        if not text.isascii():
            _check_unicode(text)
        if self._backend is None:
            return self._encode_slowly(pieces)
        if not _ESCAPE.search(text):
            return _encode(self._backend, pieces, text)
        # The template's own special tokens go under aliases, to a tokenizer that takes the real ones as text.
        backend, real = self._literal
        pieces = [self.unescape(self.pattern.sub(lambda m: f"Zq7{self.ids[m[0]]}a7qZ", one)) for one in pieces]
        ids, ranges = _encode(backend, pieces, "".join(pieces))
        self._check_spelled(ids)
        return array("i", (real.get(number, number) for number in ids)), ranges

    @functools.cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int, int]]:
        assert self._backend is not None
        backend = Tokenizer.from_str(self._backend.to_str())

        def like(token: AddedToken, content: str, special: bool) -> AddedToken:
            flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            return AddedToken(content, special=special, **flags)

        guarded = self._guarded.items()
        backend.add_special_tokens([like(token, token.content, True) for _, token in guarded if not token.special])
        backend.add_tokens([like(token, f"Zq7{number}a7qZ", False) for number, token in guarded])
        backend.encode_special_tokens = True
        aliases = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        return backend, {aliases[f"Zq7{number}a7qZ"]: number for number in self._guarded}

    def _check_spelled(self, ids: Iterable[int]) -> None:
        for number in self._guarded.keys() & set(ids) - {self._tokenizer.unk_token_id}:
            token = self._guarded[number].content
            raise BadRow(f"a message has {token}, which this tokenizer can only read as its special token.")

    def _encode_slowly(self, pieces: Sequence[str]) -> tuple[TokenIds, list[Range]]:
        """A tokenizer written in Python gives no offsets, so the text up to each boundary is tokenised again."""
        ids = self._slow_ids(text := "".join(pieces))
        restarts = self._restarts(text, ids)
        ranges = []
        start = 0
        for end in itertools.accumulate(map(len, pieces)):
            origin, skipped = restarts[max(bisect.bisect_left(restarts, end, key=START) - 1, 0)]
            head = self._slow_ids(text[origin:end])
            shared = shared_length(head, ids[skipped : skipped + len(head)])
            ranges.append((start, min(skipped + shared + (shared < len(head)), len(ids))))
            start = skipped + shared
        return array("i", ids), ranges

    def _restarts(self, text: str, ids: list[int]) -> list[tuple[int, int]]:
        """Places in the text and in its tokens from which tokenising can start anew: those of special tokens."""
        found = list(self.pattern.finditer(text))
        sure = {self.ids[token] for token in {one[0] for one in found} if self._slow_ids(token) == [self.ids[token]]}
        in_text = [one.start() for one in found if self.ids[one[0]] in sure]
        in_ids = [index for index, number in enumerate(ids) if number in sure]
        return [(0, 0), *(zip(in_text, in_ids, strict=True) if len(in_text) == len(in_ids) else ())]

    def _slow_ids(self, text: str) -> list[int]:
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        if not _ESCAPE.search(text):
            return encode(text, split_special_tokens=False)
        ids = []
        for index, part in enumerate(re.split(f"({self.pattern.pattern})", text)):
            if index % 2:
                ids.append(self.ids[part])
            elif part:
                ids += (spelled := encode(self.unescape(part), split_special_tokens=True))
                self._check_spelled(spelled)
        return ids


def _encode(backend: Tokenizer, pieces: Sequence[str], text: str) -> tuple[TokenIds, list[Range]]:
    offsets: Any  # Pairs, in a list or an array.
    if len(text) > windows.WINDOW:
        ids, offsets = windows.encode_in_windows(backend, text)
    else:
        encoding = backend.encode(text, add_special_tokens=False)
        ids, offsets = array("i", encoding.ids), encoding.offsets
    ranges = []
    start = 0
    for piece in pieces:
        end = start + len(piece)
        first = bisect.bisect_right(offsets, start, key=END)
        last = bisect.bisect_left(offsets, end, key=START)
        # With `trim_offsets`, a token of spaces is reported as an empty range at its end.
        while last < len(offsets) and tuple(offsets[last]) == (end, end):
            last += 1
        ranges.append((first, last))
        start = end
    return ids, ranges


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text has half of a surrogate pair (\\u{ord(text[error.start]):04x}), as when an emoji is cut in two."
        ) from None
