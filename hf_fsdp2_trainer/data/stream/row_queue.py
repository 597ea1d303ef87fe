"""One source's tokenised rows. Every rank has the same ones, so all find a fault at the same step."""

import collections
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ...recipe.data_config import DataConfig
from ...runtime import console
from ...runtime.errors import Failure, UserError
from ..cache.bad_rows import ADVICE, MOST_BAD, too_many_bad
from ..cache.entries import Tally
from ..cache.source_report import SourceReport, warn_of_dropped_calls
from ..read.row_sources import Origin
from ..read.streamed import Place
from .buffer import Cursor
from .tokenising import Encoded, EncodedRow, HeldExamples

_LEAST_ROWS = 1000
"""The share of bad rows is of at least so many, so that a few at the start stop nothing."""
_LISTED = 100
_MOST_WITHOUT_LABELS = 10_000
_MOST_FACTS = 200


@dataclass(frozen=True)
class SourcePosition:
    """The last row that training has reached."""

    cursor: Cursor = field(default_factory=Cursor)
    digest: str | None = None
    """Of its tokens. None before the first row."""
    used: int = 0
    """Of its examples."""
    rows: int = 0
    bad: int = 0

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        pass_, start, offset = values["cursor"]
        return replace(cls(**values), cursor=Cursor(pass_, Place(*start), offset))


def leave_out(problem: str, bad: int, rows: int, config: DataConfig) -> None:
    """What `data.on_bad_row` does in a stream, at its `bad`th bad row."""
    if config.on_bad_row == "stop":
        raise UserError(f"{problem}\n{ADVICE}")
    if too_many_bad(bad, max(rows, _LEAST_ROWS), skip=True):
        raise UserError(
            f"{problem}\n{bad:,} of the {rows:,} rows so far are bad, and data.on_bad_row=skip leaves out at most "
            f"{MOST_BAD:.0%}."
        )
    if bad <= _LISTED or not bad % 1000:
        console.warn(f"skipped ({bad:,} so far): {problem}")


class RowQueue:
    def __init__(self, origin: Origin, first: SourceReport, config: DataConfig, position: SourcePosition) -> None:
        """`first` is the report on the source's first rows."""
        self.position = position
        self.examples = 0
        """That are waiting."""
        self._origin, self._first, self._config = origin, first, config
        self._rows: collections.deque[Encoded] = collections.deque()
        self._current: EncodedRow | None = None
        self._told = set(first.tally.facts)
        self._without_labels = 0
        self.late = replace(first, tally=Tally())
        """What the template has left out of the rows so far, but of none of the first rows."""

    @property
    def has_ended(self) -> bool:
        return bool(self._rows) and self._rows[0] is None

    def add(self, row: Encoded) -> None:
        self._rows.append(row)
        self.examples += len(row) if isinstance(row, EncodedRow) else 0

    def take(self, count: int) -> list[HeldExamples]:
        """Fewer if it runs out."""
        parts = []
        while count:
            if self._current is not None and (used := self.position.used) < len(self._current):
                size = min(count, len(self._current) - used)
                parts.append(self._current.examples(slice(used, used + size), self._origin))
                self.position = replace(self.position, used=used + size)
                count, self.examples = count - size, self.examples - size
            elif not self._next_row():
                break
        return parts

    def _next_row(self) -> bool:
        if not self._rows:
            return False
        if isinstance(row := self._rows[0], Failure):
            raise row
        is_resumed = self._current is None and self.position.digest is not None
        if is_resumed and (row is None or row.digest != self.position.digest):
            raise UserError(
                f"{self._origin.name} has changed: the row that the run had reached is not where it was.\n"
                "Put the old data back (for a Hub data set, name its revision), or set training.ignore_data_skip=true "
                "to go on with the stream from its start."
            )
        if row is None:
            return False
        if is_resumed:
            self.examples -= self.position.used
        else:
            self._count(row)
        self._current = row
        self._rows.popleft()
        return True

    def _count(self, row: EncodedRow) -> None:
        rows, bad = self.position.rows + 1, self.position.bad + len(row.batch.bad)
        for fault in row.batch.bad:
            leave_out(f"{self._origin.places[fault.file]} {fault.position}: {fault.problem}", bad, rows, self._config)
        self._count_left_out(row.batch.tally)
        self._tell(row.batch.tally)
        self._without_labels = 0 if len(row) else self._without_labels + 1
        if self._without_labels == _MOST_WITHOUT_LABELS:
            raise UserError(
                f"{self._origin.name}: {_MOST_WITHOUT_LABELS:,} rows one after another have no labelled token to learn "
                "from. Each needs an assistant turn within data.max_length."
            )
        self.position = SourcePosition(row.cursor, row.digest, 0, rows, bad)

    def _count_left_out(self, tally: Tally) -> None:
        late, told = self.late.tally, len(self.late.tally.facts)
        late.rows += 1
        for fact in tally.facts:
            if fact.startswith("left out:") and not self._first.tally.facts[fact]:
                late.facts[fact] += 1
                late.first.setdefault(fact, tally.first[fact])
        if len(late.facts) > told:
            warn_of_dropped_calls([self.late])

    def _tell(self, tally: Tally) -> None:
        """What the first rows did not show, once."""
        if len(self._told) < _MOST_FACTS and (new := tally.facts.keys() - self._told):
            self._told |= new
            report = replace(self._first, tally=replace(tally, facts=collections.Counter(new)))
            for note in report.notes(self._config):
                console.warn(f"{note} Later rows like it are not listed.")
