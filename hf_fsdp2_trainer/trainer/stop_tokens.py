"""A base model may never have learned the token with which a chat template ends a turn."""

from collections.abc import Sequence
from typing import Any

from peft.utils import TrainableTokensWrapper
from torch import nn

from ..models.names import adapters_of, unwrap
from ..models.token_rows import listed_rows
from ..runtime import console
from ..weights.shards import lend_to_main
from ..weights.stored import Stored

_ALIKE = 0.02
"""A distance between two rows of the head, over a row's length. Rows that were never trained lie this close."""


def warn_if_unlearnable(model: nn.Module, tokenizer: Any, stop_ids: Sequence[int]) -> None:
    """Two tokens with one row in a frozen head get one probability, whatever the blocks learn. Collective."""
    head = unwrap(model).get_output_embeddings()  # type: ignore[operator]
    trained: set[int] = set()
    if isinstance(head, TrainableTokensWrapper):
        trained, head = listed_rows(head.token_adapter.token_indices), head.original_module
    adapted = not isinstance(head, nn.Linear)
    if adapted or head.weight.requires_grad or not stop_ids:
        return

    def find(tensors: dict[str, Stored]) -> tuple[int, int] | None:
        table = tensors["head"]
        special = sorted(token for token in {*stop_ids, *tokenizer.added_tokens_decoder} if token < table.rows)
        special = [token for token in special if token not in trained]
        rows = {token: table.read(token, token + 1).float() for token in special}
        pairs = ((stop, other) for stop in stop_ids if stop in rows for other in special if other not in stop_ids)
        return next(((a, b) for a, b in pairs if rows[a].dist(rows[b]) <= _ALIKE * rows[a].norm()), None)

    if pair := lend_to_main({"head": head.weight}, find):
        stop, other = tokenizer.convert_ids_to_tokens(list(pair))
        remedy = "Train the embeddings"
        if adapters_of(model):
            remedy = f"List {stop} in model.add_tokens, set lora.modules_to_save=[embed_tokens,lm_head]"
        console.warn(
            f"the model can't learn to end its turn: {stop} and {other} have the same row in its output head, "
            f"which is frozen. {remedy}, or start from an instruction-tuned model."
        )
