"""Attention for a model in which the tokens of an image see each other in both directions, as Gemma 3's do.

The row is attended causally first, with the usual kernels. Each image's tokens are then attended again, on their own.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..data.batch.loader import ImageSpan, MicroBatch


def with_image_spans(batch: MicroBatch, image_token_id: int) -> MicroBatch:
    """`token_type_ids` says the same to the model's own masks, which a run that is not packed uses."""
    is_image = (batch.inputs["input_ids"] == image_token_id).long()
    whole = is_image.flatten() if batch.prefixes is None else is_image[0, batch.prefixes.spread]
    edges = pad(whole, (1, 1)).diff().nonzero().view(-1, 2).tolist()
    starts = [0, *accumulate(batch.lengths)]
    spans = tuple(ImageSpan(starts[bisect.bisect_right(starts, start) - 1], start, end) for start, end in edges)
    return replace(batch, inputs=batch.inputs | {"token_type_ids": is_image}, images=spans)


def attend_within_images(
    causal: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    images: Sequence[ImageSpan],
    dropout: float,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """`causal` with the images' rows replaced. It is `[1, tokens, heads, width]`, and the others have heads first."""
    edges = [edge for image in images for edge in (image.start, image.end)]
    sizes = [end - start for start, end in zip([0, *edges], [*edges, query.shape[2]], strict=True)]
    rows, queries = list(causal.split(sizes, dim=1)), query.split(sizes, dim=2)
    for place, (example, start, end) in zip(range(1, len(sizes), 2), images, strict=True):
        first = max(example, start - window + 1) if window else example
        # With no order among the queries, heads that share their keys can be more rows of one head.
        own = queries[place].reshape(1, key.shape[1], -1, query.shape[-1])
        mask = None
        if window and end - first > window:
            seen = torch.ones(end - start, end - first, dtype=torch.bool, device=query.device)
            mask = seen.triu_(start - first - window + 1).repeat(query.shape[1] // key.shape[1], 1)
        keys, values = key[:, :, first:end], value[:, :, first:end]
        attended = scaled_dot_product_attention(own, keys, values, mask, dropout, scale=scale)
        rows[place] = attended.reshape(1, query.shape[1], end - start, -1).transpose(1, 2)
    return torch.cat(rows, dim=1)
