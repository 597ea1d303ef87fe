"""Qwen's linear attention on a packed row, against the stock layer on each example."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.batch.prefixes import share_prefixes
from hf_fsdp2_trainer.step import delta_net
from tests import architectures, sweep


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_outputs_and_gradients(name):
    layer = architectures.tiny_model(name).model.layers[0].linear_attn
    layer.A_log.data = torch.tensor([-5.0, -2.0, 0.0, 2.5])  # from a state that lasts to one that is gone at once
    table = torch.randn(2, 32, requires_grad=True)
    weights = {"table": table, **dict(layer.named_parameters())}

    def gradients(output):
        return dict(zip(weights, torch.autograd.grad(output.sin().sum(), list(weights.values())), strict=True))

    @settings(max_examples=25)
    @given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=20), min_size=1, max_size=4), st.booleans())
    def check(rows, shared):
        alone = torch.cat([layer(table[torch.tensor([row])]) for row in rows], 1)
        prefixes = share_prefixes([np.array(row) for row in rows], least_saving=0) if shared else None
        kept, spread = (prefixes.kept, prefixes.spread) if prefixes else (slice(None), slice(None))
        places = delta_net.ChunkPlaces.of([len(row) for row in rows], prefixes, table.device, kernel=4, chunk=6)
        ours = delta_net.delta_net(layer, table[np.concatenate(rows)][None, kept], places)[:, spread]
        torch.testing.assert_close(ours, alone, atol=2e-5, rtol=1e-4)
        error, weight = sweep.gradient_error(gradients(ours), gradients(alone))
        assert error < sweep.GRADIENT_TOLERANCE, weight

    check()
