"""A layer that mixes tokens gives each example of a packed row what it would get alone."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.batch.prefixes import share_prefixes
from hf_fsdp2_trainer.step.example_groups import MOST_PADDING, ExampleGroups, group_by_length


@given(st.lists(st.integers(1, 4096), min_size=1, max_size=60))
def test_each_example_is_in_one_group_and_little_is_padding(lengths):
    groups = group_by_length(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        own = [lengths[index] for index in group]
        assert own[0] == max(own) and sum(own) >= (1 - MOST_PADDING) * len(own) * own[0]


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=1, max_size=6), st.booleans())
def test_a_running_sum_stays_inside_each_example(rows, shared):
    def layer(hidden, *, positions, constant):
        return hidden.cumsum(1).sin() * (positions[..., None] + constant), None

    table = torch.randn(2, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ids, positions = [torch.tensor([row]) for row in rows], [torch.arange(len(row))[None] for row in rows]
    alone = torch.cat([layer(table[i], positions=p, constant=2)[0] for i, p in zip(ids, positions, strict=True)], 1)
    prefixes = share_prefixes([np.array(row) for row in rows], least_saving=0) if shared else None
    kept, spread = (prefixes.kept, prefixes.spread) if prefixes else (slice(None), slice(None))
    groups = ExampleGroups.of([len(row) for row in rows], prefixes, torch.device("cpu"))
    options = {"positions": torch.cat(positions, 1)[:, kept], "constant": 2}
    ours = groups.run(layer, (table[torch.cat(ids, 1)[:, kept]],), options)[0][:, spread]
    torch.testing.assert_close(*[(each, torch.autograd.grad(each.square().sum(), table)) for each in (ours, alone)])
