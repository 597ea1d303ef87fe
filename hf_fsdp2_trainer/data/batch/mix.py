"""Steps that draw on weighted sources. Each source is gone through again and again, in a new order each time."""

from dataclasses import dataclass, field

import numpy as np

from ..cache.store import StoredExamples
from ..read.shares import Shares
from ..read.values import count
from .schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class MixedSchedule(Schedule):
    """An epoch has as many examples as the sources together. The next goes on in each source where this one ended."""

    shares: Shares
    spans: list[range]
    """Each source's place among the examples."""
    _orders: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict, compare=False)
    """For each source, its latest pass."""

    def drawn_before(self, step: int) -> int:
        """The examples of a run's first steps."""
        epoch, rest = divmod(step, len(self))
        return epoch * min(self.examples, len(self) * self.batch_size) + rest * self.batch_size

    def examples_of(self, epoch: int, step: int) -> np.ndarray:
        number = epoch * len(self) + step
        draws = self.shares.between(self.drawn_before(number), self.drawn_before(number + 1))
        return np.array([self._example(source, draw) for source, own in enumerate(draws) for draw in own])

    def _example(self, source: int, draw: int) -> int:
        span = self.spans[source]
        pass_, place = divmod(draw, len(span))
        if self.seed is None:
            return span[place]
        if source not in self._orders or self._orders[source][0] != pass_:
            order = np.random.RandomState([self.seed % 2**32, pass_, source]).permutation(len(span))
            self._orders[source] = pass_, order
        return span[self._orders[source][1][place]]


def schedule_of(examples: StoredExamples, batch_size: int, seed: int | None, drop_last: bool) -> Schedule:
    if examples.shares is None:
        return Schedule(len(examples), batch_size, seed, drop_last)
    return MixedSchedule(len(examples), batch_size, seed, drop_last, shares=examples.shares, spans=examples.spans)


def mix_lines(examples: StoredExamples, schedule: Schedule, steps: int) -> list[str]:
    """Each source's share of a run of so many steps, and how often it repeats."""
    if not isinstance(schedule, MixedSchedule):
        return []
    drawn = schedule.shares.among_first(schedule.drawn_before(steps))
    tokens = [
        own * examples.lengths[span.start : span.stop].mean() for own, span in zip(drawn, examples.spans, strict=True)
    ]
    return [
        f"{name}: {float(share):.1%} of the examples and {its_tokens / sum(tokens):.1%} of the tokens; "
        f"{own / len(span):,.2f} passes over its {count(len(span), 'example')}"
        for name, share, span, own, its_tokens in zip(
            schedule.shares.names, schedule.shares.fractions, examples.spans, drawn, tokens, strict=True
        )
    ]
