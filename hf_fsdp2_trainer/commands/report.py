"""`hf-fsdp2 report`: one HTML page with the curves of one or more runs."""

from collections.abc import Sequence
from pathlib import Path

from ..reporting import page
from ..reporting.logged_run import read_runs
from ..runtime.console import say


def run(runs: Sequence[str], out: str) -> int:
    page.write(read_runs(runs), Path(out).expanduser())
    say(f"The report is in {out}")
    return 0
