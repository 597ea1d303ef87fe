"""An answer as it is scored: the same treatment for what a model writes and for the reference."""

from collections.abc import Iterable, Sequence
from typing import Any


def visible_text(tokenizer: Any, ids: Sequence[int], openers: Sequence[str]) -> str:
    """Without special tokens, but for those that show where the reasoning ends."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    hidden = {
        number
        for number in special.union(tokenizer.all_special_ids).intersection(ids)
        if not any(tokenizer.convert_ids_to_tokens(number) in opener for opener in openers)
    }
    return tokenizer.decode([number for number in ids if number not in hidden], skip_special_tokens=False)


def without_reasoning(text: str, openers: Iterable[str]) -> str:
    ends = [text.rindex(opener) + len(opener) for opener in openers if opener in text]
    return text[max(ends) :].lstrip("\n") if ends else text
