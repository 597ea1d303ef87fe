"""Which rows a run's tokenizer, or a saved adapter, needs of the embeddings and the head."""

from collections.abc import Mapping
from typing import Any

from peft import PeftConfig

from ..models.names import plain_name
from ..models.source import Source
from ..models.token_rows import listed_rows
from ..models.tokenizer import extend, own_folder, own_tokenizer, read_processor
from ..models.vocabulary import Vocabulary, rows_of
from ..runtime.errors import UserError
from .load import open_adapter
from .stored import Stored

_ENDS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings", "tok_embeddings")


def find_vocabulary(source: Source, config: Any) -> Vocabulary | None:
    """None if the base model's serves as it is. Only rank 0 is sure to see an adapter's weights."""
    if (rows := rows_of(config)) is None:
        if source.changes_tokenizer:
            raise UserError(f"model.tokenizer and model.add_tokens: a {config.model_type} model takes no tokens.")
        return None
    wanted = _of_tokenizer(source, rows) if source.changes_tokenizer else Vocabulary(rows, rows, rows)
    if source.adapter is None:
        return wanted if wanted.learned else None
    file = open_adapter(source.adapter)
    listed = getattr(PeftConfig.from_pretrained(str(source.adapter)), "trainable_token_indices", None)
    lacking = set(wanted.new)
    if own_folder(source) != source.adapter:  # It came with no tokenizer, and may have been trained with this one.
        lacking -= listed_rows(listed).union(range(_whole_rows(file) or 0))
    if lacking:
        raise UserError(
            f"The adapter {source.adapter} has no row for the new token {min(lacking)}, and can't be given more "
            "(model.add_tokens, model.tokenizer).\nMerge it first, and train on that: "
            "hf-fsdp2 export ADAPTER OUT --merge"
        )
    size = size_for_adapter(file, listed, rows)
    return Vocabulary(rows, size, rows) if size != rows else None


def size_for_adapter(file: Mapping[str, Stored], trainable_token_indices: Any, rows: int) -> int:
    """An adapter has no config of the model. What it saved shows how a vocabulary of `rows` was resized."""
    return _whole_rows(file) or max(rows, max(listed_rows(trainable_token_indices), default=0) + 1)


def _whole_rows(file: Mapping[str, Stored]) -> int | None:
    names = tuple(f".{end}.weight" for end in _ENDS)
    return min((each.rows for key, each in file.items() if f".{plain_name(key)}".endswith(names)), default=None)


def _of_tokenizer(source: Source, rows: int) -> Vocabulary:
    own = own_tokenizer(source)
    tokenizer = own if source.tokenizer is None else read_processor(source, source.tokenizer)
    if tokenizer is None:  # A plan from config.json alone, which has to assume that no row is spare.
        new = tuple(range(rows, rows + len(set(source.add_tokens))))
        return Vocabulary(rows, rows + len(new), rows, new, new)
    before = (tokenizer if own is None else own).get_vocab()
    extend(tokenizer, source)
    after = tokenizer.get_vocab()
    size = max(rows, max(after.values()) + 1)
    changed = {number for token, number in after.items() if token not in before}
    # An adapter's tokenizer is longer than the base model's table, and the adapter has those rows.
    new = tuple(sorted(changed if source.adapter else changed.union(range(rows, size))))
    learned = tuple(sorted({*new, *(after[token] for token in source.add_tokens)}))
    return Vocabulary(rows, size, min(rows, max(before.values()) + 1), new, learned)
