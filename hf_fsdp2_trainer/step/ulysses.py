"""Attention over a row whose tokens are spread over a group of ranks (Jacobs et al., 2023, "DeepSpeed Ulysses").

A rank comes with every head of its own tokens. One exchange gives it a few heads of all tokens, it attends, and a
second exchange takes the result back. Every rank gets as many heads, so all run, and compile, the same operations.
Where the ranks don't divide the heads, the last get heads of zeros.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..parallel.context import ContextGroup, shares

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values as `[1, heads, tokens, width]`, and returns `[1, tokens, heads, width]`."""


def attend_in_group(
    attend: Attend, query: Tensor, key: Tensor, value: Tensor, context: ContextGroup, tokens: int
) -> Tensor:
    """`attend`, for this rank's share of a row of `tokens` tokens."""
    _, heads, own, _ = query.shape
    ranks, sharing = context.size, heads // key.shape[1]
    each = -(-heads // ranks)
    # Runs of this many query heads have one key head and go to one rank. A key head is copied for each of its runs.
    run = max(count for count in range(1, each + 1) if each % count == 0 and sharing % count == 0)
    layouts = [(query, 1, each), (key, sharing // run, each // run), (value, sharing // run, each // run)]
    local, spread = [own] * ranks, shares(tokens, ranks)

    fused = torch.cat([_by_rank(tensor, copies, count, ranks) for tensor, copies, count in layouts], dim=2)
    fused = context.exchange(fused.flatten(0, 1), local, spread)
    parts = fused.split([count * tensor.shape[3] for tensor, _, count in layouts], dim=1)
    q, k, v = (
        part.unflatten(1, (count, -1)).transpose(0, 1)[None] for part, (_, _, count) in zip(parts, layouts, strict=True)
    )
    output = context.exchange(attend(q, k, v).squeeze(0), spread, local)
    output = output.unflatten(0, (ranks, own)).transpose(0, 1).flatten(1, 2)
    return (output if each * ranks == heads else output[:, :heads].contiguous())[None]


def own_heads(values: Tensor, context: ContextGroup) -> Tensor:
    """Of one value for each query head, those of the heads that this rank attends with."""
    return pad(values, (0, -len(values) % context.size)).view(context.size, -1)[context.rank]


def _by_rank(tensor: Tensor, copies: int, count: int, ranks: int) -> Tensor:
    """`[ranks, tokens, count * width]`, with each head there `copies` times."""
    rows = tensor.squeeze(0).transpose(0, 1)
    if copies > 1:
        rows = rows.repeat_interleave(copies, dim=1)
    if missing := count * ranks - rows.shape[1]:
        rows = pad(rows, (0, 0, 0, missing))
    return rows.unflatten(1, (ranks, count)).flatten(2).transpose(0, 1)
