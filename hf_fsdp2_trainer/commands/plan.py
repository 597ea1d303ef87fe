"""`hf-fsdp2 plan`: will it fit?"""

from json import dumps
from typing import Any

from ..models.overrides import warn_of_untrained_positions
from ..planning import wording
from ..planning.fit import CHANGES_NUMBERS, MOST_GPUS, Search
from ..planning.job import Job
from ..planning.planner import Plan
from ..recipe.loading import Recipe
from ..runtime.console import printable, say, size


def run(recipe: Recipe, *, json: bool = False, fit: bool = False) -> int:
    plan = Plan.of(Job.of(recipe))
    warn_of_untrained_positions(plan.job.config, recipe.data.max_length)
    advice = "" if plan.fits else "Add --fit to look for settings that do."
    extra: dict[str, Any] = {}
    if fit:
        say(f"As given: {wording.verdict(plan)}\nTrying other settings, a few seconds each.")
        plan, advice, extra = _search(plan)
    print(dumps(wording.as_json(plan) | extra) if json else printable(f"{wording.describe(plan)}\n{advice}".rstrip()))
    return 0 if plan.fits else 1


def _search(plan: Plan) -> tuple[Plan, str, dict[str, Any]]:
    """The plan to show, what to say under it, and what to add to its JSON."""
    search = Search(plan, report=lambda tried: say(wording.trial(tried)))
    found = search.best()
    if found is None:
        more = search.fewest_gpus()
        gpus = more and more.job.hardware.gpus
        if more is None:
            advice = f"No settings fit, on up to {MOST_GPUS:,} such GPUs. Lower data.max_length, or use larger GPUs."
        else:
            advice = f"No settings fit. The fewest GPUs that would do are {gpus}:\n{wording.listed(more.overrides)}"
        return plan, advice, {"overrides": [], "fewest_gpus": gpus}

    advice = "The recipe's own settings are the fastest found."
    if found.overrides:
        advice = f"That is with these overrides:\n{wording.listed(found.overrides)}"
    if found.job.sharding.cpu_offload:
        if plan.job.hardware.host_memory is None:
            needed = size(found.node_bytes)
            advice += f"\nEach node needs {needed} of host memory. If yours have less, set hardware.host_memory."
        if other := search.without_cpu_offload():
            gain = found.speed().step_seconds / other.speed().step_seconds
            advice += f"\nOr, with no CPU offload and an estimated {gain:.1f} times the speed:\n"
            advice += wording.listed(other.overrides)
    lossy = {key: value for key, value in found.overrides.items() if key in CHANGES_NUMBERS}
    return found, advice, {"overrides": wording.spelled(found.overrides), "changes_numbers": wording.spelled(lossy)}
