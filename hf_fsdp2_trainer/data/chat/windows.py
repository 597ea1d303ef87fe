"""Tokenises a long text a window at a time, as a tokenizer takes some 250 bytes for each character it is given.

A window starts at a token of the one before, and the two are joined only if they give the same tokens for a
stretch that is far from both cuts. For BPE that gives the tokens of the whole text, even inside one endless
word: a sequence is the encoding of its text if each pair of neighbours is. Other models must agree on whole words.
"""

import bisect
import itertools
import operator
from array import array
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, models

WINDOW = 2**16
MARGIN = 2**10
"""Characters at a window's edge whose tokens are not trusted. The stretch that must agree is as long."""

START, END = operator.itemgetter(0), operator.itemgetter(1)


class _Window(NamedTuple):
    start: int
    end: int
    ids: list[int]
    offsets: list[tuple[int, int]]
    words: list[int | None]

    @classmethod
    def of(cls, backend: Tokenizer, text: str, start: int, end: int) -> "_Window":
        encoding = backend.encode(text[start:end], add_special_tokens=False)
        return cls(start, end, encoding.ids, encoding.offsets, encoding.word_ids)

    def token_from(self, position: int) -> int:
        """The first token that starts at or after this position in the text."""
        return bisect.bisect_left(self.offsets, position - self.start, key=START)

    def tokens(self, first: int, last: int) -> list[tuple[int, int]]:
        return [(self.ids[index], self.start + self.offsets[index][1]) for index in range(first, last)]


def encode_in_windows(backend: Tokenizer, text: str) -> "tuple[array[int], np.ndarray]":
    """The tokens, and for each its start and end in the text."""
    ids, offsets = array("i"), array("i")
    window, first = _Window.of(backend, text, 0, WINDOW), 0
    while True:
        following = _following(backend, text, window) if window.end < len(text) else None
        if following is None and window.end < len(text):
            window = _Window.of(backend, text, window.start, 2 * window.end - window.start)
            continue
        seam = window.end - 2 * MARGIN
        last = window.token_from(seam) if following else len(window.ids)
        ids.extend(window.ids[first:last])
        offsets.extend(window.start + edge for edge in itertools.chain.from_iterable(window.offsets[first:last]))
        if following is None:
            return ids, np.frombuffer(offsets, np.intc).reshape(-1, 2)
        window, first = following, following.token_from(seam)


def _following(backend: Tokenizer, text: str, window: _Window) -> _Window | None:
    """The next window. None if none is found that agrees with this one."""
    stretch = window.end - 2 * MARGIN, window.end - MARGIN
    first, last = map(window.token_from, stretch)
    if first == last or (not isinstance(backend.model, models.BPE) and window.words[first] == window.words[last - 1]):
        return None
    at = window.start + window.offsets[window.token_from(stretch[0] - MARGIN)][0]
    # A tokenizer that puts a space before a text shifts the tokens of a long run such as "aaaa".
    for start in range(at, max(at - 8, window.start), -1):
        following = _Window.of(backend, text, start, start + WINDOW)
        if following.tokens(*map(following.token_from, stretch)) == window.tokens(first, last):
            return following
    return None
