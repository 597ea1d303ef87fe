"""The report's tables and sample answers, as text."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .charts import evaluation_keys
from .logged_run import Line, LoggedRun, is_number
from .predictions_file import LATEST

Rows = dict[str, list[str]]
"""A row's heading, and a cell for each run."""

ABSENT = "–"
_MOST_SAMPLES = 5
_NOT_SETTINGS = (
    *("hardware", "training.output_dir", "training.run_name", "training.hub_token", "the model's"),
    *("lora.peft_", "lora.task_type", "lora.megatron_core", "lora.qalora_group_size"),
)
_MAIN_SETTINGS = ("model.name", "data.train", "data.batch_size", "lora.r", "training.learning_rate")


def summary(runs: Sequence[LoggedRun]) -> Rows:
    def last(run: LoggedRun, key: str) -> str:
        curve = run.curve(key)
        return ABSENT if not curve else "not finite" if math.isnan(curve[-1][1]) else f"{curve[-1][1]:.4g}"

    def total(run: LoggedRun, key: str) -> str:
        return f"{sum(value for _, value in run.curve(key) if is_number(value)):,.0f}"

    rows = {
        "Status": [run.status for run in runs],
        "Last step logged": [f"{run.lines[-1]['step']:,}" if run.lines else ABSENT for run in runs],
        "Tokens": [total(run, "tokens") for run in runs],
    }
    if any(run.curve("skipped_steps") for run in runs):
        rows["Skipped steps"] = [total(run, "skipped_steps") for run in runs]
    return rows | {f"Last {key}": [last(run, key) for run in runs] for key in ("loss", *evaluation_keys(runs))}


def settings(runs: Sequence[LoggedRun]) -> Rows:
    """Those in which the runs differ, or the main ones of a single run."""
    by_recipe = all(run.recipe for run in runs if run.record)
    each = [_settings_of(run, by_recipe=by_recipe) for run in runs]
    known = [own for own in each if own]
    keys = [key for key in dict.fromkeys(key for own in known for key in own) if not key.startswith(_NOT_SETTINGS)]
    if len(runs) == 1:
        keys = [key for key in keys if key in _MAIN_SETTINGS and known[0][key]]
    else:
        keys = [key for key in keys if any(_differs(key, own, known[0]) for own in known)]
    return {key: [_as_text(own.get(key)) for own in each] for key in keys}


def _differs(key: str, one: dict[str, Any], other: dict[str, Any]) -> bool:
    """A section that one run lacks has many keys that are off in the other. An override that is off still counts."""
    if (key in one and key in other) or key.startswith("model.config."):
        return one.get(key) != other.get(key)
    return bool(one.get(key) or other.get(key))


def _settings_of(run: LoggedRun, *, by_recipe: bool) -> dict[str, Any]:
    recorded = dict(_flat(run.record.get("run")))
    if not by_recipe:
        return {
            key.removeprefix("fixed.").removeprefix("adjustable.").removeprefix("hints."): value
            for key, value in recorded.items()
        }
    # The same file may have held other rows.
    examples = {"the training examples": recorded["fixed.data.train"]} if "fixed.data.train" in recorded else {}
    return dict(_flat(run.recipe)) | examples


def _flat(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items() if isinstance(values, dict) else ():
        if isinstance(value, dict) and f"{prefix}{key}" not in ("data.train", "data.eval"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _as_text(value: Any) -> str:
    if value is None:
        return ABSENT
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


class Scores(NamedTuple):
    """One evaluation set, in one file that `evaluate` wrote."""

    run: int
    label: str
    answers: int
    means: dict[str, str]


def scores(runs: Sequence[LoggedRun]) -> list[Scores]:
    found = []
    for index, run in enumerate(runs):
        for file, lines in run.predictions.items():
            for tag, own in _by_tag(lines).items():
                names = [key for key, value in own[0].items() if is_number(value) and key != "turn"]
                label = ", ".join(str(part) for part in (tag, own[0].get("model"), file) if part)
                found.append(Scores(index, label, len(own), {name: _mean(own, name) for name in names}))
    return found


def _by_tag(lines: list[Line]) -> dict[str, list[Line]]:
    sets: dict[str, list[Line]] = {}
    for line in lines:
        sets.setdefault(str(line.get("tag") or ""), []).append(line)
    return sets


def _mean(lines: list[Line], key: str) -> str:
    values = [line[key] for line in lines if is_number(line.get(key))]
    return f"{sum(values) / len(values):.4g}"


@dataclass
class Sample:
    prompt: str
    reference: str
    answers: list[tuple[int, str, str]] = field(default_factory=list)
    """The run's index, when it answered, and the answer."""


def samples(runs: Sequence[LoggedRun]) -> list[Sample]:
    """The first prompts of each evaluation set, with each run's first and last answer."""
    found: dict[tuple[str, str], Sample] = {}
    for index, run in enumerate(runs):
        for when, *texts in _answers_of(run):
            prompt, reference, answer = map(_as_text, texts)
            found.setdefault((prompt, reference), Sample(prompt, reference)).answers.append((index, when, answer))
    return list(found.values())


def _answers_of(run: LoggedRun) -> Iterator[tuple[str, Any, Any, Any]]:
    sets: dict[str, list[Line]] = {}
    for line in run.lines:
        if isinstance(line.get("eval_generations"), list):  # Its loss's name says which set the line is about.
            sets.setdefault(next((key for key in line if key.endswith("loss")), ""), []).append(line)
    for lines in sets.values():
        for line in lines[:1] + lines[1:][-1:]:
            for one in line["eval_generations"][:_MOST_SAMPLES]:
                if isinstance(one, dict):
                    yield f"step {line['step']:,}", one.get("prompt"), one.get("reference"), one.get("answer")
    for own in _by_tag(run.predictions.get(LATEST, [])).values():
        for line in own[:_MOST_SAMPLES]:
            yield "evaluate", line.get("question"), next(iter(line.get("references") or ()), None), line["prediction"]
