"""How weighted sources share the examples of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self


@dataclass(frozen=True)
class Shares:
    """Exact fractions, so that weights of 3 and 1 give the same run as 0.75 and 0.25."""

    names: tuple[str, ...]
    fractions: tuple[Fraction, ...]

    @classmethod
    def of(cls, names: Sequence[str], weights: Sequence[float | None]) -> Self:
        """A source with no weight has 1."""
        exact = [Fraction(str(weight or 1)) for weight in weights]
        return cls(tuple(names), tuple(weight / sum(exact) for weight in exact))

    def among_first(self, count: int) -> list[int]:
        """How many of a run's first `count` examples each source gives. None falls as `count` grows."""
        counts, left = [], Fraction(1)
        for fraction in self.fractions:
            counts.append(math.floor(count * fraction / left + Fraction(1, 2)))
            count, left = count - counts[-1], left - fraction
        return counts

    def between(self, start: int, end: int) -> list[range]:
        """For each source, which of its draws are the run's examples from `start` to `end`."""
        return list(map(range, self.among_first(start), self.among_first(end)))

    def __str__(self) -> str:
        return " + ".join(map(str, self.fractions))
