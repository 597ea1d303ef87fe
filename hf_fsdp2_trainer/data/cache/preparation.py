"""From the `data` section to examples: tokenised once for the job, cached, and the same on every rank."""

import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...recipe.data_config import DataConfig
from ...runtime.errors import UserError
from ..read import columns as column_names
from ..read.row_sources import RowSource, from_python
from ..read.shares import Shares
from ..read.sources import find_sources, tags_of
from ..read.streamed import StreamedRows, StreamStart, streamed
from ..types import MediaCodec
from . import entries
from .builder import CacheBuilder
from .source_report import SourceReport, warn_of_dropped_calls
from .store import CachedSource, Holdout, StoredExamples


@dataclass
class Prepared:
    train: StoredExamples | None
    eval: StoredExamples | None
    notes: list[str]
    """Lines for the opening summary."""
    reports: dict[str, list[SourceReport]] = field(default_factory=dict)
    """For each source, under `train` or `eval`."""
    eval_sets: dict[str, StoredExamples] = field(default_factory=dict)
    """`eval`, by tag. The sources that have none are one set, under an empty tag."""
    streams: list[StreamedRows] = field(default_factory=list)
    """With `data.streaming`, on rank 0. `train` and its reports are then of their first rows."""
    has_weights: bool = False

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end the learned turns, at which generation has to stop."""
        reports = [report for own in self.reports.values() for report in own]
        return sorted({int(number) for report in reports for number in report.with_prefix("stop:")})

    def warn_of_dropped_calls(self) -> None:
        warn_of_dropped_calls(report for own in self.reports.values() for report in own)

    def check_lengths(self, config: DataConfig) -> None:
        """Training takes no example that is longer than a forward pass."""
        for examples in (self.train, self.eval):
            if examples and (longest := int(examples.lengths.max())) > config.token_budget:
                what = "pair, with its prompt counted twice, has" if examples.are_pairs else "example has"
                raise UserError(
                    f"{examples[int(examples.lengths.argmax())].where}: the {what} {longest} tokens, "
                    f"and data.micro_batch_tokens allows {config.token_budget} in a forward pass.\n"
                    "Raise data.micro_batch_tokens, or lower data.max_length to cut such examples."
                )


def prepare_data(
    config: DataConfig,
    processor: Any,
    *,
    codec: MediaCodec | None = None,
    train_rows: Any = None,
    eval_rows: Any = None,
    seed: int = 42,
    need_train: bool = True,
    tolerant: bool = False,
    pairs: bool = False,
) -> Prepared:
    """Call on every rank. `*_rows` are raw rows from Python.

    With `tolerant`, bad rows stop nothing: the caller lists them, and then calls each report's `check`.
    With `pairs`, each row is a prompt with a chosen and a rejected answer.
    """
    root = Path(os.path.abspath(os.path.expanduser(config.cache_dir or entries.default_root())))
    fraction = _fraction(config.eval)
    if fraction and eval_rows is not None:
        raise UserError("data.eval and eval_dataset both give the evaluation data. Keep one of them.")
    if fraction and config.streaming:
        raise UserError(
            f"data.eval={fraction} holds out part of all the training rows, which a stream never has at once.\n"
            "Name a file or a split, as in {path: NAME, split: validation, max_rows: 1000}."
        )
    streams: list[StreamedRows] = []

    def tokenise() -> tuple[dict[str, list[SourceReport]], list[float | None]]:
        columns = column_names.checked(config.columns, "data.columns")
        sources: dict[str, list[RowSource]] = {}
        if need_train or fraction:
            sources["train"] = _sources("train", config, train_rows, columns)
            if config.streaming:
                streams.extend(map(streamed, sources["train"]))
                sources["train"] = list(map(StreamStart, streams))
        if not fraction and (config.eval is not None or eval_rows is not None):
            sources["eval"] = _sources("eval", config, eval_rows, columns)
        builder = CacheBuilder(config, processor, codec, root, pairs)
        reports: dict[str, list[SourceReport]] = {side: [] for side in sources}
        for side, own in sources.items():
            for source in own:
                report = builder.build(source, questions=side == "eval" or bool(fraction), to_the_end=tolerant)
                reports[side].append(report)
                if not tolerant:
                    report.check(config)
        return reports, [source.weight for source in sources.get("train", [])]

    if _in_a_job():
        from ...runtime import ranks
        from .distribute import share

        reports, weights = ranks.on_main(tokenise)
        for own in reports.values():
            own[:] = [replace(report, folder=root / report.folder.name) for report in own]
            for report in own:
                share(root, report.folder.name)
    else:
        reports, weights = tokenise()

    parts = {side: [CachedSource(one.folder, one.places, one.tally.rows) for one in reports[side]] for side in reports}
    shares = Shares.of([one.name for one in reports["train"]], weights) if len(weights) > 1 and any(weights) else None
    train = StoredExamples(parts["train"], shares=shares) if "train" in parts else None
    held = StoredExamples(parts["eval"]) if "eval" in parts else None
    if fraction and train is not None and (len(train) or not tolerant):
        if len(train) < 2:
            raise UserError(f"data.eval={fraction} holds out part of the training data, which has one example.")
        train, held = _held_out(parts["train"], shares, fraction, seed)
    if train is not None and not all(train.spans):  # `inspect` lists the bad rows, and then refuses
        train.shares = None
    every = [report for own in reports.values() for report in own]
    notes = [line for report in every for line in (*report.notes(config), *report.skipped())]
    sets = {} if held is None else {"": held}
    if "eval" in parts and eval_rows is None and any(tags := tags_of(config.eval, "data.eval")):
        tagged = list(zip(tags, parts["eval"], strict=True))
        sets = {tag: StoredExamples([part for its, part in tagged if its == tag]) for tag in tags}
    return Prepared(train if need_train else None, held, notes, reports, sets, streams, any(weights))


def _held_out(
    parts: list[CachedSource], shares: Shares | None, fraction: float, seed: int
) -> tuple[StoredExamples, StoredExamples]:
    train = StoredExamples(parts, Holdout(fraction, seed, False), shares)
    for name, part, span in zip(shares.names, parts, train.spans, strict=True) if shares else ():
        if len(part.index) and not span:
            raise UserError(
                f"data.eval={fraction} holds out every example of {name}, so it can't have its weight. "
                "Lower it, or name an evaluation file."
            )
    return train, StoredExamples(parts, Holdout(fraction, seed, True))


def _in_a_job() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_initialized()


def _fraction(value: Any) -> float | None:
    if isinstance(value, str) and (number := re.fullmatch(r"(\d*\.?\d+) ?(%?)", value)) and not os.path.exists(value):
        value = float(number[1]) / (100 if number[2] else 1)
    if not isinstance(value, (int, float)):
        return None
    if not 0 < value < 1:
        raise UserError(f"data.eval={value}: a number is the fraction of data.train to hold out, such as 0.05.")
    return float(value)


def _sources(side: str, config: DataConfig, rows: Any, columns: dict[str, str]) -> list[RowSource]:
    setting = getattr(config, side)
    if rows is not None and setting is not None:
        raise UserError(f"data.{side} and {side}_dataset both give the data. Keep one of them.")
    if rows is not None:
        return [from_python(rows, f"{side}_dataset", columns)]
    if setting is None:
        raise UserError("There is no training data. Set data.train to a file, a folder or a Hub data set.")
    return find_sources(setting, f"data.{side}", columns, config.streaming)
