"""The page itself."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..runtime.console import printable
from ..runtime.errors import UserError
from . import charts, tables
from .logged_run import LoggedRun

_LONGEST_TEXT = 2000


def _shown(value: Any) -> Any:
    """Applied to everything that the template writes, before it is escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    more = len(value) - _LONGEST_TEXT
    return printable(value if more <= 0 else f"{value[:_LONGEST_TEXT]} (... {more:,} more characters)")


def render(runs: Sequence[LoggedRun]) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shown, trim_blocks=True)
    scores = tables.scores(runs)
    return environment.get_template("page.html").render(
        names=[run.name for run in runs],
        pen_of=charts.pen_of,
        summary=tables.summary(runs),
        charts=charts.draw(runs),
        settings=tables.settings(runs),
        scores=scores,
        score_names=list(dict.fromkeys(name for each in scores for name in each.means)),
        samples=tables.samples(runs),
        absent=tables.ABSENT,
    )


def write(runs: Sequence[LoggedRun], path: Path) -> None:
    if os.path.isfile(path) and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: the page would replace {path}. Give it a name that ends in .html.")
    text = render(runs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"{path} can't be written: {error.strerror}. Name another file with --out.") from None
