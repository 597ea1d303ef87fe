"""A run's tokenizer: the model's own or `model.tokenizer`, with `model.add_tokens`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer

from ..data.types import WRITABLE_TOKENS, tokenizer_of, writable_tokens
from ..runtime.errors import UserError
from .source import Source

_REMEDY = "Copy the base model's tokenizer and processor files into the model's folder, or set model.tokenizer."


class NoTokenizer(UserError):
    """A folder has no tokenizer that loads."""


def own_folder(source: Source) -> Path:
    """An adapter's tokenizer goes before its base model's."""
    adapter = source.adapter
    return adapter if adapter is not None and (adapter / "tokenizer_config.json").is_file() else source.folder


def read_processor(source: Source, folder: Path, kind: Any = AutoTokenizer) -> Any:
    """As its files have it."""
    name, remedy = source.name, _REMEDY
    if folder == source.tokenizer:
        name, remedy = f"model.tokenizer ({folder})", "Name a folder that a tokenizer's save_pretrained wrote."
    try:
        processor = kind.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    except (OSError, ValueError) as error:
        raise NoTokenizer(f"{name}: the tokenizer can't be loaded. {error}\n{remedy}") from None
    tokenizer = tokenizer_of(processor)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when it finds no files
        raise NoTokenizer(f"{name} has no tokenizer.\n{remedy}")
    return processor


def own_tokenizer(source: Source) -> Any | None:
    try:
        return read_processor(source, own_folder(source))
    except NoTokenizer:
        return None


def extend(tokenizer: Any, source: Source) -> None:
    """Add `model.add_tokens`, and note in the tokenizer which special tokens a message may write."""
    _add(tokenizer, source.add_tokens)
    writable = set(source.add_tokens)
    if source.tokenizer is not None and (own := own_tokenizer(source)) is not None:
        known, ours = own.get_vocab(), tokenizer.get_vocab()
        if token := _first_difference(known, ours, known.keys() & ours.keys()):
            raise UserError(
                f"model.tokenizer does not fit {source.adapter or source.name}: the token {token!r} is "
                f"{known[token]} in the model's own tokenizer, and would be {ours[token]}.\n"
                "The weights go by these numbers. Use a tokenizer that only adds tokens, or renames them."
            )
        writable |= writable_tokens(own) & ours.keys()
        writable |= {each.content for each in tokenizer.added_tokens_decoder.values() if each.special} - known.keys()
    if writable:
        tokenizer.init_kwargs[WRITABLE_TOKENS] = sorted(writable | writable_tokens(tokenizer))


def bring_in_line(given: Any, ours: Any, source: Source) -> None:
    """Add the new tokens to a tokenizer that came from Python. It must then number all tokens as `ours` does."""
    _add(given, source.add_tokens)
    theirs, wanted = given.get_vocab(), ours.get_vocab()
    if token := _first_difference(wanted, theirs, wanted.keys() | theirs.keys()):
        raise UserError(
            f"processing_class does not fit model.tokenizer and model.add_tokens: the token {token!r} is "
            f"{theirs.get(token, 'missing')} in it, and {wanted.get(token, 'missing')} by those.\n"
            "Leave processing_class out, or give it the same tokens in the same order."
        )
    given.init_kwargs[WRITABLE_TOKENS] = sorted(writable_tokens(ours))


def _first_difference(old: dict[str, int], new: dict[str, int], tokens: Iterable[str]) -> str | None:
    differing = (token for token in tokens if old.get(token) != new.get(token))
    return min(differing, key=lambda token: (old.get(token, new.get(token)), token), default=None)


def _add(tokenizer: Any, tokens: Iterable[str]) -> None:
    added = {each.content for each in tokenizer.added_tokens_decoder.values()}
    if not (missing := [token for token in dict.fromkeys(tokens) if token not in added]):
        return
    known = tokenizer.get_vocab()
    for token in missing:
        # A byte-level vocabulary writes each byte as some letter, and the token would be given that byte's number.
        if token in known and (meant := tokenizer.decode([known[token]])) != token:
            raise UserError(
                f"model.add_tokens: the tokenizer already uses {token!r} as its name for {meant!r}.\n"
                f"Choose another, such as '<|{token}|>'."
            )
    # A word that the vocabulary has stays a word, which decoding does not skip.
    tokenizer.add_tokens([AddedToken(token, special=token not in known, normalized=False) for token in missing])
