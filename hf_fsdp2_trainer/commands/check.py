"""`hf-fsdp2 check`: prove this machine or cluster before a long run."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ..checking import machines, rates, real_blocks, storage
from ..checking.checklist import Checklist, Unfinished
from ..checking.findings import Cluster, Finding
from ..checking.forecast import Forecast, forecast, job_at_hand
from ..checking.trial import Trial
from ..planning.job import Job
from ..recipe.loading import Recipe
from ..recipe.no_recipe import NO_MODEL
from ..runtime import devices, ranks
from ..runtime.agreement import require_same

_NAMES = (
    *("ranks", "versions", "devices", "open_files", "shared_memory", "output_dir"),
    *("matrix_rate", "collectives", "links", "numbers", "result", "resume", "disk_space", "fit", "memory"),
)
_QUICK, _LONG = 1 / 15, 0.8
"""Shares of `ddp_timeout` that a check may take. Both end before the trainer's own watchdog would."""


class _Checks:
    """Those that hand something on to the next."""

    def __init__(self, recipe: Recipe, training: dict[str, Any], timeout: float) -> None:
        self._recipe, self._training, self._timeout = recipe, training, timeout
        self._planned: Forecast | str | None = None
        self.scratch = storage.Scratch(training["output_dir"])

    def join(self) -> Finding:
        cluster = Cluster.of(devices.start("cpu" if self._training.get("use_cpu") else None, self._timeout))
        settings = {"sharding": vars(self._recipe.sharding), "objective": vars(self._recipe.objective)}
        settings["model"] = {"is named": self._recipe.model.name != NO_MODEL}
        settings["device"] = {"type": cluster.device.type}
        facts = {f"{section}.{key}": value for section, own in settings.items() for key, value in own.items()}
        require_same(lambda: facts, "Start every rank with the same command and recipe.")
        self.cluster = cluster
        return Finding("passed", f"{len(cluster.hosts):,} joined, with the same options")

    @cached_property
    def _job(self) -> Job | None:
        return None if self._recipe.model.name == NO_MODEL else job_at_hand(self._recipe)

    def numbers(self) -> Finding:
        self.trial = Trial(self.cluster, self._recipe, self._job and self._job.config, self.scratch.path)
        return self.trial.numbers()

    def with_plan(self, check: Callable[[Job, Forecast], Finding]) -> Finding:
        if self._recipe.model.name == NO_MODEL:
            return Finding("skipped", "it needs a recipe")
        if self._job is None:
            name = self._recipe.model.name
            return Finding("skipped", f"the config of {name} is not on this machine. `hf-fsdp2 prepare` fetches it.")
        if self._planned is None:
            sizes: Any = {"gpus": len(self.cluster.hosts), "gpus_per_node": max(map(len, self.cluster.nodes))}
            recipe = replace(self._recipe, hardware=replace(self._recipe.hardware, **sizes))
            self._planned = ranks.on_main(partial(forecast, recipe, gpu=self.cluster.has_gpus))
        if isinstance(self._planned, str):
            return Finding("warning", f"there is no plan to go by: {self._planned}")
        return check(self._job, self._planned)

    def disk_space(self, job: Job, planned: Forecast) -> Finding:
        keep = max(job.args.save_total_limit or 0, 0)
        return storage.room(self.scratch.output_dir, planned.checkpoint, planned.result, keep)


def run(recipe: Recipe, json: bool = False) -> int:
    training = recipe.training_values()
    timeout = training.get("ddp_timeout", 1800)
    checks = _Checks(recipe, training, timeout)
    checklist = Checklist(_NAMES, as_json=json, clean_up=checks.scratch.remove)
    quick = partial(checklist.run, seconds=_QUICK * timeout)
    long = partial(checklist.run, seconds=_LONG * timeout)
    try:
        quick("ranks", checks.join)
        if not hasattr(checks, "cluster"):
            return checklist.finish()
        cluster, wants_cpu = checks.cluster, bool(training.get("use_cpu"))
        quick("versions", partial(machines.versions, cluster))
        quick("devices", partial(machines.devices_of, cluster, recipe.sharding, wants_cpu=wants_cpu))
        quick("open_files", partial(machines.open_files, cluster))
        quick("shared_memory", partial(machines.shared_memory, cluster))
        quick("output_dir", partial(storage.shared_folder, cluster, checks.scratch))
        quick("matrix_rate", partial(rates.matrix_rate, cluster), after=["devices"])
        quick("collectives", partial(rates.collectives, cluster), after=["devices", "versions"])
        quick("links", partial(rates.links, cluster), after=["collectives"] * (len(cluster.hosts) > 1))
        long("numbers", checks.numbers, after=["devices", "versions", "open_files", "output_dir"])
        long("result", lambda: checks.trial.result(), after=["numbers"])
        long("resume", lambda: checks.trial.resume(), after=["numbers"])
        long("disk_space", partial(checks.with_plan, checks.disk_space), after=["output_dir"])
        long("fit", partial(checks.with_plan, lambda _, plan: real_blocks.fit(cluster, plan)))
        long("memory", partial(checks.with_plan, partial(real_blocks.memory, cluster)), after=["numbers"])
        return checklist.finish()
    except Unfinished:
        return 1
    except KeyboardInterrupt:
        checks.scratch.remove()
        raise
