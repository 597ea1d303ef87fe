"""`data.metrics`: from their names to the scores of generated answers."""

import importlib
import importlib.util
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from ...recipe.yaml_file import nearest
from ...runtime.errors import UserError
from ..types import Prompt
from .answers import without_reasoning
from .scoring import exact_match, relaxed_match
from .structured_scoring import last_number, tool_call_match, valid_json

Score = float | bool | None
"""None leaves the answer out of the mean."""
Metric = Callable[[str, Prompt], Score]

BUILT_IN: dict[str, Metric] = {
    "exact_match": lambda answer, prompt: exact_match(answer, prompt.references),
    "relaxed_accuracy": lambda answer, prompt: relaxed_match(answer, prompt.references),
    "last_number": lambda answer, prompt: last_number(answer, prompt.references),
    "valid_json": lambda answer, _: valid_json(answer),
    "tool_call_match": lambda answer, prompt: tool_call_match(answer, prompt.references, prompt.calls),
}
# What a log line, a line of predictions or `evaluate --json` has already.
_TAKEN = (
    *("loss", "runtime", "generations", "samples_per_second", "steps_per_second", "examples", "sets", "predictions"),
    *("where", "question", "prediction", "references", "model", "tag", "turn"),
)


class AnswerMetrics:
    def __init__(self, names: Iterable[str]) -> None:
        self._metrics: dict[str, Metric] = {}
        for written in dict.fromkeys(names):
            name, metric = (written, BUILT_IN[written]) if written in BUILT_IN else _users_metric(written)
            if written not in BUILT_IN and name in (*_TAKEN, *BUILT_IN, *self._metrics):
                raise UserError(f"data.metrics: {written} would be logged as {name}, which is taken. Rename it.")
            self._metrics[name] = metric

    @property
    def names(self) -> list[str]:
        """As they are logged."""
        return list(self._metrics)

    def score(self, prompt: Prompt, text: str) -> dict[str, Score]:
        answer = without_reasoning(text, prompt.openers).strip()
        return {name: metric(answer, prompt) for name, metric in self._metrics.items()}

    def rehearse(self, prompts: Sequence[Prompt]) -> list[str]:
        """Try a user's function once, so that it fails early. Returns the metrics that apply."""
        self.score(prompts[0], prompts[0].references[0])
        return self.that_apply_to(prompts)

    def that_apply_to(self, prompts: Sequence[Prompt]) -> list[str]:
        """A built-in one leaves a row out by its reference alone."""
        return [
            name
            for name, metric in self._metrics.items()
            if name not in BUILT_IN or any(metric("", prompt) is not None for prompt in prompts)
        ]


def means(scores: Sequence[Mapping[str, Score]], names: Iterable[str]) -> dict[str, float]:
    """NaN for a metric that left every answer out."""
    counted = {name: [value for each in scores if (value := each[name]) is not None] for name in names}
    return {name: sum(values) / len(values) if values else math.nan for name, values in counted.items()}


def _users_metric(written: str) -> tuple[str, Metric]:
    module, _, name = written.rpartition(":")
    if not module or not name:
        raise UserError(
            f"data.metrics: there is no metric {written}.{nearest(written, BUILT_IN)}\n"
            f"Use {', '.join(BUILT_IN)}, or module:function for one of your own."
        )
    try:
        function = getattr(_imported(module), name)
    except (Exception, SystemExit) as error:  # whatever the user's module raises
        raise UserError(
            f"data.metrics: {written} can't be imported: {type(error).__name__}: {error}\n"
            "Put its file in the working directory or beside the recipe, or install its package."
        ) from None
    return name, partial(_call, written, function)


def _imported(module: str) -> ModuleType:
    file = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py").absolute()
    folder = str(file.parent if module.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # for the file's own imports
    # By its path, since a name such as `evaluate` or `metrics` may also be a package's.
    spec = importlib.util.spec_from_file_location(f"hf_fsdp2_metric_{file.stem}", file)
    if not (spec and spec.loader and (module.endswith(".py") or (file.is_file() and "." not in module))):
        return importlib.import_module(module)
    sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _call(written: str, function: Callable[[str, list[str]], object], answer: str, prompt: Prompt) -> Score:
    how = "It is called with the answer and the list of references, and returns a number, or None to skip the row."
    try:
        value = function(answer, list(prompt.references))
    except Exception as error:
        raise UserError(f"{prompt.where}: the metric {written} raised {type(error).__name__}: {error}\n{how}") from None
    if value is None or isinstance(value, bool | np.bool_):
        return value if value is None else bool(value)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UserError(f"{prompt.where}: the metric {written} returned {value!r:.80}.\n{how}")
    return float(value)
