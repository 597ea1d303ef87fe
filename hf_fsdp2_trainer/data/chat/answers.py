"""An answer as it is scored: the same treatment for what a model writes and for the reference."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..types import writable_tokens


def visible_text(tokenizer: Any, ids: Sequence[int], openers: Sequence[str]) -> str:
    """Without special tokens, but for the user's own and those that show where the reasoning ends."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    tokens = {n: tokenizer.convert_ids_to_tokens(n) for n in special.union(tokenizer.all_special_ids) & set(ids)}
    own = writable_tokens(tokenizer)
    tokens = {n: token for n, token in tokens.items() if token not in own}
    kept = [n for n in ids if n not in tokens or any(tokens[n] in opener for opener in openers)]
    # The token that closes the reasoning can close the answer too.
    while kept and kept[-1] in tokens and not any(opener.endswith(tokens[kept[-1]]) for opener in openers):
        kept.pop()
    return tokenizer.decode(kept, skip_special_tokens=False)


def without_reasoning(text: str, openers: Iterable[str]) -> str:
    ends = [text.rindex(opener) + len(opener) for opener in openers if opener in text]
    return text[max(ends) :].lstrip("\n") if ends else text
