"""What `data.on_bad_row` does: stop at a bad row, or leave out a small share of the rows."""

from collections.abc import Iterable, Mapping, Sequence

from ...runtime import console
from ...runtime.errors import UserError
from ..types import BadRow, MediaCodec, Prompt
from .store import StoredExamples

MOST_BAD = 0.05
"""More bad rows than this mean that the data is misread, and `skip` would hide it."""
ADVICE = "Fix the row, or set data.on_bad_row=skip to leave such rows out (they are counted and listed)."


def too_many_bad(bad: int, total: int, *, skip: bool) -> bool:
    return bad > (MOST_BAD * total if skip else 0)


def decoding_faults(
    codec: MediaCodec, rows: StoredExamples | Sequence[Prompt], indices: Iterable[int]
) -> dict[int, str]:
    """What is wrong with the images and videos of these rows, which their headers did not show."""
    found = {}
    for index in indices:
        row = rows[index]
        try:
            codec.decode((row if isinstance(row, Prompt) else row.sequences[0]).input_ids, row.media)
        except BadRow as error:
            found[index] = f"{row.where}: {error}"
    return found


class UndecodableRows:
    """The examples of one dataset whose images or videos turned out to be damaged when they were decoded."""

    def __init__(self, total: int, *, skip: bool) -> None:
        self._total = total
        self._skip = skip
        self._indices: set[int] = set()

    def __contains__(self, index: object) -> bool:
        return index in self._indices

    def add(self, bad: Mapping[int, str]) -> None:
        """`bad` says what is wrong with each example. Every rank passes the same, so all raise or none does."""
        if bad and not self._skip:
            raise UserError(f"{bad[min(bad)]}\n{ADVICE}")
        for index in sorted(bad.keys() - self._indices):
            self._indices.add(index)
            console.warn(f"skipped ({len(self._indices)} so far): {bad[index]}")
        if too_many_bad(len(self._indices), self._total, skip=self._skip):
            raise UserError(
                f"{len(self._indices)} of {self._total} rows could not be decoded, which is over {MOST_BAD:.0%}. "
                "Fix the rows that are listed above."
            )
