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


def plainly_dealt(lengths, costs, ranks, budget):
    """The rule that the first release dealt by, with a search of all micro-batches for each example."""

    def fill(order, count, key):
        bins = [[] for _ in range(count)]
        for index in order:
            roomy = [each for each in bins if sum(lengths[at] for at in each) + lengths[index] <= budget]
            if not roomy:
                return None
            min(roomy, key=key).append(index)
        return bins

    def spread(count):
        order = sorted(range(len(lengths)), key=lambda index: -costs[index])
        return fill(order, count * ranks, lambda each: (sum(costs[at] for at in each), sum(lengths[at] for at in each)))

    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    tight = list(filter(None, fill(longest_first, len(lengths), lambda _: 0)))
    bins = spread(-(-sum(lengths) // (budget * ranks))) or spread(-(-len(tight) // ranks)) or tight
    return sorted(sorted(each) for each in bins if each)


@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(0, 60)), min_size=1, max_size=60),
    st.integers(1, 5),
    st.integers(100, 200),
)
def test_the_micro_batches_are_those_of_the_plain_rule(examples, ranks, budget):
    lengths, costs = [length for length, _ in examples], [length + more for length, more in examples]
    dealt = sorted(members for round_ in deal(lengths, costs, ranks, budget) for members in round_ if members)
    assert dealt == plainly_dealt(lengths, costs, ranks, budget)
