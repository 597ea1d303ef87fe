"""What preparation found, in words."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...recipe.data_config import DataConfig
from ...runtime import console
from ...runtime.errors import UserError
from ..read.values import count
from . import entries
from .bad_rows import ADVICE, MOST_BAD, too_many_bad

LISTED = 10


@dataclass(frozen=True)
class SourceReport:
    """One source."""

    name: str
    places: list[str]
    folder: Path
    tally: entries.Tally

    def bad_rows(self) -> Iterator[str]:
        return (f"{self.places[bad.file]} {bad.position}: {bad.problem}" for bad in entries.bad_rows(self.folder))

    def fails_as_a_whole(self) -> bool:
        """Every row has the same fault, so that a list of them would say no more than one does."""
        problems = (bad.problem for bad in entries.bad_rows(self.folder))
        first = next(problems, None)
        return self.tally.bad == self.tally.rows > LISTED and all(problem == first for problem in problems)

    def with_prefix(self, prefix: str) -> dict[str, int]:
        facts = sorted(self.tally.facts.items())
        return {fact.removeprefix(prefix): rows for fact, rows in facts if fact.startswith(prefix)}

    def check(self, config: DataConfig) -> None:
        tally = self.tally
        if not tally.rows:
            raise UserError(f"{self.name} has no rows.")
        if too_many_bad(tally.bad, tally.rows, skip=config.on_bad_row == "skip"):
            raise self.refusal(config, whole=True)
        if tally.bad + tally.facts["unlabelled"] + tally.facts["cut to nothing"] == tally.rows:
            raise UserError("\n".join([f"{self.name} has no labelled token to learn from.", *self.notes(config)]))

    def refusal(self, config: DataConfig, *, whole: bool) -> UserError:
        """`whole` says that every row has been read."""
        tally, (first, *others) = self.tally, itertools.islice(self.bad_rows(), 3)
        among = f"{tally.bad:,} of {'the' if whole else 'the first'} {count(tally.rows, 'row')}"
        problems = {bad.problem for bad in itertools.islice(entries.bad_rows(self.folder), LISTED)}
        if tally.bad == tally.rows > 1 and len(problems) == 1:
            return UserError(f"{first}\nThe same goes for {'all' if whole else 'the first'} {tally.rows:,} rows.")
        if config.on_bad_row == "skip":
            limit = f"{among} of {self.name} are bad, and data.on_bad_row=skip leaves out at most {MOST_BAD:.0%}."
            return UserError("\n".join([first, *others, f"{limit} `hf-fsdp2 inspect` lists them all."]))
        more = f"{among} are bad; `hf-fsdp2 inspect` lists them all.\n" if others else ""
        return UserError(f"{first}\n{more}{ADVICE}")

    def _rows(self, fact: str) -> str:
        file, position = self.tally.first[fact]
        place = self.places[file] if len(self.places) > 1 else self.places[0].rpartition(", ")[2]
        return f"{count(self.tally.facts[fact], 'row')} (first: {place} {position})"

    def notes(self, config: DataConfig) -> list[str]:
        limit = f"data.max_length={config.max_length}"
        wordings = {
            "cut": f"{limit} cuts {{}} short, by {count(self.tally.cut_tokens, 'token')} in all",
            "cut to nothing": f"{limit} leaves no label in {{}}, left out. Raise it to keep them",
            "unlabelled": "no assistant turn to learn in {}, left out",
            "split": f"text longer than {limit} is split into several examples in {{}}",
            "spelled": "special tokens are spelled in the messages of {}, and stay plain text",
            "no system": "data.system is not applied to plain text or tokens, in {}",
        }
        notes = [wording.format(self._rows(fact)) for fact, wording in wordings.items() if self.tally.facts[fact]]
        for what in self.with_prefix("left out:"):
            notes.append(
                f"the chat template leaves out {what} in {self._rows(f'left out:{what}')}. "
                "To keep that, set model.chat_template"
            )
        for role in self.with_prefix("role:"):
            notes.append(f'the unusual role "{role}" goes to the template as it is, in {self._rows(f"role:{role}")}')
        notes += self.with_prefix("warning:")
        if unused := list(self.with_prefix("unused:")):
            notes.append(f"columns that are not used: {', '.join(unused[:12])}{', ...' * (len(unused) > 12)}")
        if "history" in unused:
            notes.append("to keep the turns in history, name the other columns as instruction and output")
        return [f"{self.name}: {note}." for note in notes]

    def dropped_calls(self) -> list[str]:
        """What the template leaves out of what a model needs in order to learn to call tools."""
        parts = ("tool calls", "parallel tool calls", "tool definitions", "tool results")
        dropped = [what for what in parts if self.tally.facts[f"left out:{what}"]]
        return [f"{self.name}: {what} in {self._rows(f'left out:{what}')} of {self.tally.rows:,}" for what in dropped]

    def skipped(self) -> list[str]:
        if not self.tally.bad:
            return []
        lines = [f"{self.name}: {count(self.tally.bad, 'bad row')} of {self.tally.rows:,} left out:"]
        lines += [f"  {line}" for line in itertools.islice(self.bad_rows(), LISTED)]
        if self.tally.bad > LISTED:
            lines.append(f"  and {self.tally.bad - LISTED:,} more; `hf-fsdp2 inspect` lists them all.")
        return lines


def warn_of_dropped_calls(reports: Iterable[SourceReport]) -> None:
    """Such a run looks healthy, and learns no tool call."""
    if lines := [line for report in reports for line in report.dropped_calls()]:
        what = "tool calls" if any("tool calls in " in line for line in lines) else "what tool calls depend on"
        console.say(
            "\n".join(
                [
                    "=" * 79,
                    f"WARNING: the chat template drops {what}. The model can't learn what is dropped.",
                    *(f"  {line}" for line in dict.fromkeys(lines)),
                    "Set model.chat_template to a Jinja file that writes tools, such as Qwen3's chat template, or",
                    "start from a model whose own template does. `hf-fsdp2 inspect` shows what is learned.",
                    "=" * 79,
                ]
            ),
            style="bold red",
        )
