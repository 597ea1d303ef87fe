"""How much arithmetic an example takes, for balancing the ranks and for `mfu`."""

import math

from ..data.batch.loader import Costs
from ..models import nf4
from ..models.experts import active_shares
from ..models.families import patch_cost
from ..models.names import own_weight, unwrap
from ..models.parts import parts_of
from ..parallel.sharded_model import ShardedModel

_WITHOUT_ATTENTION = ("linear_attention", "conv", "mlp", "moe")
"""Kinds of block whose work grows only as the tokens do."""


def costs_of(sharded: ShardedModel) -> Costs:
    model, blocks = sharded.model, sharded.language_blocks
    weights = [weight for block in blocks for weight in block.parameters()] or list(model.parameters())
    shares = active_shares(model)
    used = {weight: math.prod(nf4.source_shape(weight)) * shares.get(weight, 1) for weight in weights}
    body = sum(used.values())
    head = unwrap(model).get_output_embeddings()  # type: ignore[operator]
    parts = parts_of(model)
    tower_learns = any(weight.requires_grad for name, weight in model.named_parameters() if parts[name] == "vision")
    text = model.config.get_text_config()
    window, kinds = (
        getattr(text, "sliding_window", None) or 0,
        getattr(text, "layer_types", None) or ["sliding_attention"],
    )
    attending = [kind for kind in kinds if kind not in _WITHOUT_ATTENTION]
    width = getattr(text, "hidden_size", 0)  # a model made of several transformers has none
    return Costs(
        per_token_pair=len(blocks) * len(attending) / len(kinds) * width / body,
        window=window,
        windowed_share=kinds.count("sliding_attention") / len(attending) if window and attending else 0.0,
        per_label=own_weight(head).numel() / body if head is not None else 0.0,
        per_patch=patch_cost(model.config, frozen=not tower_learns),
        # Two for each weight on the way in, two on the way back, and two more for a weight's own gradient.
        flops=4 * body + 2 * sum(count for weight, count in used.items() if weight.requires_grad),
    )
