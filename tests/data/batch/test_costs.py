"""Long examples are dealt by a cost in which attention dominates."""

from types import SimpleNamespace

import numpy as np
import pytest

from hf_fsdp2_trainer.data.batch.loader import Costs
from hf_fsdp2_trainer.data.batch.packing import deal


def costs(lengths, chosen=0, **rates):
    lengths = np.array(lengths, dtype=np.int32)
    none = np.zeros_like(lengths)
    examples = SimpleNamespace(lengths=lengths, chosen_lengths=none + chosen, label_counts=none, patches=none)
    return Costs(**rates).of(examples, np.arange(len(lengths)))


def test_one_long_example_weighs_as_much_as_more_tokens_in_short_ones():
    lengths = [80_000, *[20_000] * 6]  # by tokens alone, one of the short would go with the long
    assert deal(lengths, costs(lengths, per_token_pair=2e-5), 2, 131_072) == [[[0], [1, 2, 3, 4, 5, 6]]]


@pytest.mark.parametrize("chosen", [0, 100_000])
def test_a_window_bounds_the_pairs_of_tokens(chosen):
    def seen(length, window):
        return 2 * np.minimum(np.arange(length) + 0.5, window).sum()

    pairs = sum(0.75 * seen(length, 4096) + 0.25 * seen(length, length) for length in (chosen, 200_000 - chosen))
    assert costs([200_000], chosen, per_token_pair=1, window=4096, windowed_share=0.75) == [
        pytest.approx(200_000 + pairs)
    ]
