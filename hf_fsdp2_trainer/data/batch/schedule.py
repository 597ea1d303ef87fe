"""Which examples make up each optimizer step: a function of the data, the seed and the step alone."""

import functools
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ...recipe.data_config import DataConfig
from ..cache.store import StoredExamples


def batch_size_of(config: DataConfig, examples: StoredExamples) -> int:
    """Examples in one optimizer step."""
    if config.batch_tokens is not None:
        return max(1, round(config.batch_tokens / examples.mean_length))
    assert config.batch_size is not None
    return config.batch_size


@dataclass(frozen=True)
class Schedule:
    examples: int
    batch_size: int
    seed: int | None
    """None keeps file order."""
    drop_last: bool = False

    def __len__(self) -> int:
        """Steps in an epoch."""
        whole, rest = divmod(self.examples, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def steps_in_run(self, max_steps: int, epochs: float) -> int:
        """As the stock Trainer counts them."""
        return max_steps if max_steps > 0 else math.ceil(epochs * len(self))

    def examples_of(self, epoch: int, step: int) -> np.ndarray:
        start = step * self.batch_size
        if self.seed is None:
            return np.arange(start, min(start + self.batch_size, self.examples))
        return _shuffled(self.examples, self.seed, epoch)[start : start + self.batch_size]


@dataclass(frozen=True)
class ListedSchedule(Schedule):
    """One epoch of steps that are already chosen."""

    steps: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def of(cls, steps: list[np.ndarray]) -> Self:
        return cls(sum(map(len, steps)), max(map(len, steps)), None, steps=steps)

    def __len__(self) -> int:
        return len(self.steps)

    def examples_of(self, epoch: int, step: int) -> np.ndarray:
        return self.steps[step]


@functools.lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that this generator's stream never changes, so a run resumes on any version.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(count)
