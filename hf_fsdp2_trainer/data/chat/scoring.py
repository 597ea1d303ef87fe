"""Whether an answer is right. Case, white space around it and a final full stop never matter."""

import math
from collections.abc import Iterable

TOLERANCE = 0.05


def exact_match(answer: str, references: Iterable[str]) -> bool:
    return any(_plain(answer) == _plain(reference) for reference in references)


def relaxed_match(answer: str, references: Iterable[str]) -> bool:
    """ChartQA's rule: a number may be off by 5% of the reference, and anything else must match exactly."""
    return any(exact_match(answer, [reference]) or _close(answer, reference) for reference in references)


def _plain(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()


def _close(answer: str, reference: str) -> bool:
    answered, wanted = _number(answer), _number(reference)
    # The margin keeps an answer that is exactly 5% off from being decided by rounding.
    return abs(answered - wanted) <= TOLERANCE * abs(wanted) * (1 + 1e-9)


def _number(text: str) -> float:
    """`12%` is 0.12, as in the published scores. What is no number is NaN, which is close to nothing."""
    text = _plain(text)
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan
