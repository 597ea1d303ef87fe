"""`hf-fsdp2 inspect`: what the model will see and learn. Loads no weights."""

import functools
import itertools
import json as json_text
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from transformers import TrainingArguments

from ..data.batch.mix import mix_lines, schedule_of
from ..data.batch.schedule import batch_size_of
from ..data.cache.preparation import Prepared
from ..data.cache.store import StoredExamples
from ..data.read.pair_columns import SIDES
from ..data.read.values import count
from ..data.stream.stream import stream_lines
from ..data.types import IGNORE, Example
from ..recipe.data_config import DataConfig
from ..recipe.loading import Recipe
from ..runtime import console
from .prepare import read_inputs
from .rehearsal import check_model_and_data, checked_arguments

_SHOWN = 3
_LONGEST_RUN = 4000
_BINS = 10


def run(recipe: Recipe, *, limit: int | None = None, json: bool = False) -> int:
    args = checked_arguments(recipe)
    source, tokenizer, codec, prepared = read_inputs(recipe, args.seed, args.data_seed, tolerant=True)
    reports = [report for own in prepared.reports.values() for report in own]
    for report in reports:
        if report.fails_as_a_whole():
            report.check(recipe.data)
    examples = prepared.train
    assert examples is not None
    bad_rows = (line for report in reports for line in report.bad_rows())
    notes = [note for report in reports for note in report.notes(recipe.data)]
    if json:
        for line in itertools.chain(notes, bad_rows):
            console.warn(line)
    else:
        page = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        _show_examples(page, examples, tokenizer, _SHOWN if limit is None else limit)
        for line in itertools.chain(_summary(prepared, recipe.data, args), notes):
            page.print(_safe(line))
        if bad := sum(report.tally.bad for report in reports):
            page.print(f"\n{count(bad, 'bad row')}:", style="bold")
            for line in bad_rows:
                page.print(_safe(line))
    if json and recipe.data.streaming:
        console.say(next(stream_lines(recipe.data, prepared)))
    prepared.warn_of_dropped_calls()
    for report in reports:
        report.check(recipe.data)
    check_model_and_data(recipe, args, source, codec, prepared)
    if json:
        for index in range(len(examples))[:limit]:
            print(json_text.dumps(_record(examples.row(index), examples[index])))
    return 0


def _record(row: int, example: Example) -> dict[str, Any]:
    kinds = [media.kind for media in example.media]
    tokens = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in example.sequences]
    return {
        "row": row,
        **(dict(zip(SIDES, tokens, strict=True)) if example.chosen_length else tokens[0]),
        "images": kinds.count("image"),
        "videos": kinds.count("video"),
    }


def _safe(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return console.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _show_examples(page: Console, examples: StoredExamples, tokenizer: Any, limit: int) -> None:
    opening, closing = ("⟦", "⟧") if _safe("⟦") == "⟦" else ("[[", "]]")
    added = tokenizer.added_tokens_decoder
    shown = range(len(examples))[:limit]
    if shown:
        what = "An answer is scored on" if examples.are_pairs else "The model learns"
        page.print(f"{what} what is between {opening} and {closing}.\n")
    for index in shown:
        example = examples[index]
        tokens = count(len(example.input_ids), "token")
        title = f"{example.where}: {tokens}, {examples.label_counts[index]:,} learned"
        page.print(_safe(", ".join([title, *(media.name for media in example.media)])), style="bold")
        for heading, sequence, span in _parts(example, int(examples.shared_lengths[index])):
            text = Text.assemble((heading, "bold"))
            pairs = zip(sequence.input_ids[span].tolist(), sequence.labels[span].tolist(), strict=True)
            for learned, run_of in itertools.groupby(pairs, key=lambda pair: pair[1] != IGNORE):
                part = _safe(_decoded([token for token, _ in run_of], tokenizer, added))
                text.append(*((f"{opening}{part}{closing}", "bold green") if learned else (part, "dim")))
            page.print(text)
        page.print()


def _parts(example: Example, shared: int) -> list[tuple[str, Example, slice]]:
    """An example whole, or a pair's prompt and then each answer, under headings."""
    if not example.chosen_length:
        return [("", example, slice(None))]
    sides = dict(zip(SIDES, example.sequences, strict=True))
    end = min(shared, *(int((side.labels != IGNORE).argmax()) for side in sides.values()))
    return [("prompt: ", example, slice(end)), *((f"{name}: ", side, slice(end, None)) for name, side in sides.items())]


def _decoded(ids: list[int], tokenizer: Any, added: dict[int, Any]) -> str:
    """With an image's hundreds of equal tokens as one, and the middle of a very long text left out."""
    text = ""
    pending: list[int] = []
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for token, repeats in itertools.groupby(ids):
        times = len(list(repeats))
        if times > 3 and token in added:
            text, pending = f"{text}{decode(pending)}{added[token].content}(x{times})", []
        else:
            pending += [token] * times
    text += decode(pending)
    if len(text) <= _LONGEST_RUN:
        return text
    half = _LONGEST_RUN // 2
    return f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"


def _summary(prepared: Prepared, data: DataConfig, args: TrainingArguments) -> Iterator[str]:
    reports = list(itertools.chain(*prepared.reports.values()))
    for report in reports:
        formats = report.with_prefix("format:")
        found = ", ".join(name if len(formats) == 1 else f"{name} ({rows:,})" for name, rows in formats.items())
        yield f"{report.name}: {count(report.tally.rows, 'row')}; format: {found or 'none found'}"
    for side, examples in (("Training", prepared.train), ("Evaluation", prepared.eval)):
        if examples:
            tokens, labels = int(examples.lengths.sum()), int(examples.label_counts.sum())
            labelled = f"{labels:,} labelled ({labels / tokens:.0%})"
            yield f"{side}: {count(len(examples), _unit(examples))}, {count(tokens, 'token')}, {labelled}"
    if prepared.train:
        yield from (*_steps(prepared, prepared.train, data, args), "", *_histogram(prepared.train), "")
    if not any(report.tally.facts["cut"] or report.tally.facts["cut to nothing"] for report in reports):
        yield f"data.max_length={data.max_length} cuts nothing."


def _steps(prepared: Prepared, examples: StoredExamples, data: DataConfig, args: TrainingArguments) -> Iterator[str]:
    size = batch_size_of(data, examples)
    if data.streaming:
        yield f"Steps: {args.max_steps:,} of {count(size, _unit(examples))} each"
        yield from stream_lines(data, prepared)
        return
    schedule = schedule_of(examples, size, None, args.dataloader_drop_last)
    total = schedule.steps_in_run(args.max_steps, args.num_train_epochs)
    yield f"Steps: {total:,} of {count(size, _unit(examples))} each; an epoch has {len(schedule):,}"
    yield from mix_lines(examples, schedule, total)


def _unit(examples: StoredExamples) -> str:
    return "pair" if examples.are_pairs else "example"


def _histogram(examples: StoredExamples) -> Iterator[str]:
    lengths, what = (
        examples.longest_sequences,
        "a prompt with its longer answer" if examples.are_pairs else "an example",
    )
    shortest, longest = int(lengths.min()), int(lengths.max())
    width = math.ceil((longest - shortest + 1) / _BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    yield f"Tokens in {what}: median {np.median(lengths):,.0f}, longest {longest:,}"
    for index, number in enumerate(counts):
        low = shortest + index * width
        bar = "#" * math.ceil(40 * number / max(counts))
        yield f"{low:>8,} - {min(low + width - 1, longest):<8,}{bar} {number:,}"
