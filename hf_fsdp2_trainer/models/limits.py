"""What a model can take in: how many positions, and which tokens."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..data.cache.store import StoredExamples
from ..data.types import Prompt
from ..runtime.errors import UserError
from .names import own_weight, unwrap
from .parts import part_of_module

_POSITION_TABLE = re.compile(
    r"(^|\.)(wpe|embed_positions|position_embeddings|positions_embed|pos_encoding)(\.base_layer|\.original_module)?$"
)
_OWN_TOKENIZER = (
    "Use the model's own tokenizer. To add tokens, set model.add_tokens or model.tokenizer or, for a loaded model, "
    "call resize_token_embeddings(len(tokenizer)) on it."
)


def position_limit(model: nn.Module) -> int | None:
    """The longest sequence, for a model that looks positions up in a table. Most work them out, and have no limit."""
    plain: Any = unwrap(model)
    if plain.config.model_type == "mpt":  # Its ALiBi biases are made anew at each pass, for this many positions.
        return plain.config.max_seq_len
    tables = {name: len(buffer) for name, buffer in plain.named_buffers() if buffer.ndim == 2}
    for name, module in plain.named_modules():
        if isinstance(module, nn.Embedding):  # OPT's and RoBERTa's first rows stand for no position.
            unused = getattr(module, "offset", 0) if module.padding_idx is None else module.padding_idx + 1
            tables[name] = module.num_embeddings - unused
    own = [name for name in tables if _POSITION_TABLE.search(name) and part_of_module(plain, name) != "vision"]
    return min((tables[name] for name in own), default=None)


def check_examples(model: nn.Module, examples: StoredExamples, generations: int = 0) -> None:
    """Refuse the first example that would be looked up outside a table. Reads shapes, and no weights.

    The first `generations` prompts are checked too, as `max_length` does not cut those.
    """
    plain: Any = unwrap(model)
    if (limit := position_limit(model)) is not None and (over := (lengths := examples.longest_sequences) > limit).any():
        first = int(over.argmax())
        raise UserError(
            f"{examples[first].where}: the example has {lengths[first]:,} tokens, and the model has "
            f"positions for {limit:,}.\nSet data.max_length={limit} to cut such examples, or shorten them."
        )
    for table, what, highest in (
        (plain.get_input_embeddings(), "embeddings have", examples.column("highest_token")),
        (plain.get_output_embeddings(), "output head has", examples.column("highest_label")),
    ):
        if (weight := own_weight(table)) is not None and (over := highest >= len(weight)).any():
            first = int(over.argmax())
            raise UserError(
                f"{examples[first].where}: the example has the token {highest[first]}, and the model's {what} "
                f"{len(weight):,} rows, counted from 0.\n{_OWN_TOKENIZER}"
            )
    check_prompts(model, examples.first_prompts(generations))


def check_prompts(model: nn.Module, prompts: Iterable[Prompt]) -> None:
    """Refuse the first prompt that the model can't answer."""
    plain: Any = unwrap(model)
    limit, weight = position_limit(model), own_weight(plain.get_input_embeddings())
    for prompt in prompts:
        if limit is not None and len(prompt.input_ids) >= limit:
            raise UserError(
                f"{prompt.where}: the prompt has {len(prompt.input_ids):,} tokens, and the model has positions for "
                f"{limit:,}, so there is no room for an answer.\nShorten the row, or take it out of data.eval."
            )
        if weight is not None and (highest := prompt.input_ids.max(initial=0)) >= len(weight):
            raise UserError(
                f"{prompt.where}: the prompt has the token {highest}, and the model's embeddings have "
                f"{len(weight):,} rows, counted from 0.\n{_OWN_TOKENIZER}"
            )
