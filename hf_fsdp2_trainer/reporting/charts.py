"""The curves, as SVG. Titles and legends are the page's, so no user's text reaches matplotlib."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .logged_run import LoggedRun, is_number

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222")
_STROKES = ("solid", "dashed", "dotted")
_MOST_POINTS, _MOST_MARKED = 400, 30
_TRAINING = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
    "peak_memory_bytes": "Peak memory (GiB)",
    "mfu": "Model FLOPs utilisation",
}
_NOT_DRAWN = {"step", "epoch", "loss", "examples", "tokens", "label_tokens", "peak_reserved_bytes", "data_wait_share"}
_TIMINGS = ("_runtime", "_per_second", "_preparation_time", "num_input_tokens_seen")
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.formatter.useoffset": False,
}


class Chart(NamedTuple):
    title: str
    svg: str
    is_averaged: bool


def pen_of(index: int) -> tuple[str, str]:
    """A run's colour and stroke, in words that both CSS and matplotlib take."""
    return _COLOURS[index % len(_COLOURS)], _STROKES[index // len(_COLOURS) % len(_STROKES)]


def evaluation_keys(runs: Sequence[LoggedRun]) -> list[str]:
    return [key for key in _logged_numbers(runs) if key.startswith("eval_") and not key.endswith(_TIMINGS)]


def _logged_numbers(runs: Sequence[LoggedRun]) -> list[str]:
    lines = (line for run in runs for line in run.lines)
    return list(dict.fromkeys(key for line in lines for key, value in line.items() if is_number(value)))


def draw(runs: Sequence[LoggedRun]) -> list[Chart]:
    """The loss, each evaluation, whatever the objective or a callback logs, and then the optimizer and the machine."""
    logged = _logged_numbers(runs)
    known = _NOT_DRAWN | _TRAINING.keys()
    own = [key for key in logged if key not in known and not key.startswith("eval_") and not key.endswith(_TIMINGS)]
    titles = {"loss": "Training loss"} | {key: key for key in (*evaluation_keys(runs), *own)} | _TRAINING
    return [_chart(runs, key, title) for key, title in titles.items() if key in logged]


def _chart(runs: Sequence[LoggedRun], key: str, title: str) -> Chart:
    curves = [np.array(run.curve(key), dtype=float).reshape(-1, 2) for run in runs]
    longest = max(curves, key=len)
    # One width for all runs: beside an averaged curve, a raw one would look noisier than it is.
    width = math.ceil(2 * longest[:, 0].max() / _MOST_POINTS) if len(longest) > _MOST_POINTS else 0
    # The salt keeps the ids of one chart apart from another's, and the page the same from call to call.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": ascii(key)}]):
        figure = Figure(figsize=(4.2, 2.6))
        axes = figure.add_axes((0.15, 0.16, 0.81, 0.77), xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5))
        for index, curve in enumerate(curves):
            _plot(axes, curve[:, 0], curve[:, 1] / (2**30 if key.endswith("_bytes") else 1), width, *pen_of(index))
        if key in _TRAINING:
            axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    return Chart(title, re.sub(r'<g id="[^"]*"', "<g", svg), width > 0)


def _plot(axes: Axes, steps: np.ndarray, values: np.ndarray, width: int, colour: str, stroke: str) -> None:
    """Each point is the mean of `width` steps, so that a page stays small. A band still shows every spike."""
    if width and len(steps):
        starts = np.flatnonzero(np.diff((steps - 1) // width, prepend=math.nan))
        low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
        counts = np.add.reduceat(np.isfinite(values).astype(int), starts)
        values = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
        steps = np.maximum.reduceat(steps, starts)
        axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
    marker = "o" if len(steps) <= _MOST_MARKED else ""
    axes.plot(steps, values, color=colour, linestyle=stroke, linewidth=1.4, marker=marker, markersize=3)
