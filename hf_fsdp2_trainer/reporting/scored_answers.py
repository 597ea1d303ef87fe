"""The answers of one `evaluate`: scored, summed up, and kept."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.chat.answer_metrics import AnswerMetrics, means
from ..data.types import Prompt
from ..runtime import console
from . import predictions_file

ALWAYS = ("exact_match", "relaxed_accuracy")
"""Scored whatever `data.metrics` has."""


class Answered(NamedTuple):
    tag: str
    prompt: Prompt
    text: str


def score_and_keep(answers: Sequence[Answered], metrics: AnswerMetrics, model: str, folder: Path) -> dict[str, Any]:
    """Returns what `--json` prints. The answers are kept even if a user's metric fails on one."""
    lines = [_line(model, *answered) for answered in answers]
    try:
        for line, (_, prompt, text) in zip(lines, answers, strict=True):
            line |= metrics.score(prompt, text)
        summary: dict[str, Any] = {
            "model": model,
            **_summed_up(lines, metrics.names),
            "predictions": str(folder / predictions_file.LATEST),
        }
        for tag in filter(None, dict.fromkeys(answered.tag for answered in answers)):
            own = [line for line in lines if line.get("tag") == tag]
            summary.setdefault("sets", {})[tag] = _summed_up(own, metrics.names, f"  {tag}: ")
    finally:
        predictions_file.write(folder, lines)
    return summary


def _line(model: str, tag: str, prompt: Prompt, text: str) -> dict[str, Any]:
    asked = {"where": prompt.where, "turn": prompt.turn, "question": prompt.question}
    answer = {"prediction": text.strip(), "references": list(prompt.references)}
    return {"model": model} | ({"tag": tag} if tag else {}) | asked | answer


def _summed_up(lines: list[dict[str, Any]], names: list[str], label: str = "") -> dict[str, Any]:
    scores, said = means(lines, names), []
    for name, mean in scores.items():
        if counted := [line[name] for line in lines if line[name] is not None]:
            value = f"{mean:.1%}" if all(isinstance(each, bool) for each in counted) else f"{mean:.4g}"
            among = f" (of {len(counted):,})" * (len(counted) < len(lines))
            said.append(f"{name.replace('_', ' ') if name in ALWAYS else name} {value}{among}")
    text = f"{', '.join(said)}, on {len(lines):,} answers."
    console.say(label + text if label else text[0].upper() + text[1:], style=None if label else "bold")
    return {"examples": len(lines)} | {name: None if math.isnan(mean) else mean for name, mean in scores.items()}
