import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_fsdp2_trainer.data.batch.packing import busy_and_elapsed, deal
from hf_fsdp2_trainer.data.batch.schedule import Schedule


@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=80),
    st.integers(1, 9),
    st.integers(100, 400) | st.none(),
)
def test_each_example_is_dealt_once_and_within_the_budget(lengths, ranks, budget):
    rounds = deal(lengths, [length + length**2 / 50 for length in lengths], ranks, budget)
    batches = [members for round_ in rounds for members in round_]
    assert sorted(index for members in batches for index in members) == list(range(len(lengths)))
    assert all(len(round_) == ranks and any(round_) for round_ in rounds)
    for members in batches:
        assert len(members) <= 1 if budget is None else sum(lengths[index] for index in members) <= budget


def test_ranks_get_equal_work_in_the_fewest_rounds():
    lengths = np.random.RandomState(0).randint(50, 1000, 200).tolist()
    rounds = deal(lengths, lengths, 8, 4096)
    busy, elapsed = busy_and_elapsed(rounds, lengths)
    assert len(rounds) == -(-sum(lengths) // (8 * 4096))
    assert busy / elapsed > 0.98


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**40) | st.none(), st.integers(0, 3))
def test_an_epoch_uses_each_example_once(count, batch_size, seed, epoch):
    schedule = Schedule(count, batch_size, seed)
    used = np.concatenate([schedule.examples_of(epoch, step) for step in range(len(schedule))]).tolist()
    assert (used if seed is None else sorted(used)) == list(range(count))


def test_the_order_is_fixed_for_good():
    # A checkpoint stores only a position in this order.
    assert Schedule(8, 8, 42).examples_of(1, 0).tolist() == np.random.RandomState([42, 1]).permutation(8).tolist()
