"""Runs the checks one by one, and gives a whole report even if one of them crashes or hangs."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from ..runtime import console, failures, ranks
from ..runtime.errors import Failure
from .findings import Finding

_STYLES = {"passed": None, "warning": "yellow", "failed": "red", "skipped": "dim"}
_REPORTING_SECONDS = 5


class Unfinished(Exception):
    """A check has left this rank out of step with the others, so no more can run. The report is printed."""


class Checklist:
    def __init__(self, names: Sequence[str], *, as_json: bool, clean_up: Callable[[], None]) -> None:
        self._names, self._as_json, self._clean_up = names, as_json, clean_up
        self._findings: dict[str, Finding] = {}
        self._ending = threading.Lock()
        self._store: dist.Store | None = None

    def run(self, name: str, check: Callable[[], Finding], seconds: float, *, after: Sequence[str] = ()) -> None:
        """`after` names checks without which this one would hang, or say the same again."""
        if missing := [each for each in after if self._stops_others(each)]:
            return self._note(name, Finding("skipped", f"it needs the {missing[0]} check to pass"))
        timer = threading.Timer(seconds, self._hang, (name, seconds))
        timer.daemon = True
        timer.start()
        try:
            with failures.naming_lost_peers():
                finding = check()
                if self._store is None and dist.is_initialized():
                    # Now, since connecting to a store that has gone would hang. The usual one may be stuck in a wait.
                    self._store = dist.distributed_c10d._get_default_store().clone()
        except Exception as error:
            if not isinstance(error, Failure) or error.on_one_rank:
                self._crash(name, error)
                raise Unfinished from error
            finding = Finding("failed", str(error))
        finally:
            timer.cancel()
        return self._note(name, finding)

    def _stops_others(self, name: str) -> bool:
        return self._findings[name].status in ("failed", "skipped")

    def _note(self, name: str, finding: Finding) -> None:
        self._findings[name] = finding._replace(detail=" ".join(finding.detail.split()))
        if console.is_main():
            self._show(name)

    def _show(self, name: str) -> None:
        status, detail = self._findings[name]
        console.console.print(console.printable(f"{status:<8} {name:<14} {detail}"), style=_STYLES[status])

    def _crash(self, name: str, error: Exception) -> None:
        if isinstance(error, failures.LostPeer):
            time.sleep(1)  # the rank that was lost may have more to say
        detail = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        if not isinstance(error, Failure):
            place = traceback.extract_tb(error.__traceback__)[-1]
            detail += f" ({os.path.basename(place.filename)}, line {place.lineno})"
        self._end_alone(name, f"on rank {os.environ.get('RANK', 0)}: {detail}")

    def _hang(self, name: str, seconds: float) -> None:
        try:
            threading.Timer(6 * _REPORTING_SECONDS, os._exit, (1,)).start()  # the store may hang as well
            time.sleep(0 if console.is_main() else 1)
            self._end_alone(
                name,
                f"rank {os.environ.get('RANK', 0)} had no answer in {seconds:.0f} s. A rank is missing, or the ranks "
                "can't reach each other: see NCCL_DEBUG=INFO, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. If it is "
                "only slow, raise training.ddp_timeout.",
            )
        finally:
            os._exit(1)

    def _end_alone(self, name: str, detail: str) -> None:
        """With no collective. The first rank to get here reports, and the others wait for it."""
        self._ending.acquire()
        self._findings[name] = Finding("failed", " ".join(detail.split()))
        first, store = os.environ.get("LOCAL_RANK", "0") == "0", self._store
        if store is not None:
            try:
                first = store.add("hf_fsdp2/check/ending", 1) == 1
            except RuntimeError:  # it has gone with rank 0, which may or may not have reported
                first, store = console.is_main(), None
                if ranks.rank() == 1:
                    self._show(name)
        if first:
            self._show(name)
            self._report()
        self._clean_up()
        with contextlib.suppress(RuntimeError):
            if store is not None and first:
                store.set("hf_fsdp2/check/reported", "")
            elif store is not None:  # a launcher kills all ranks when one exits
                store.wait(["hf_fsdp2/check/reported"], timedelta(seconds=_REPORTING_SECONDS))

    def finish(self) -> int:
        """The exit code. Collective."""
        ranks.barrier()
        if console.is_main():
            self._clean_up()
            self._report()
        ranks.barrier()
        return int(bool(self._with("failed")))

    def _with(self, status: str) -> list[str]:
        return [name for name, finding in self._findings.items() if finding.status == status]

    def _report(self) -> None:
        failed, not_run = self._with("failed"), Finding("skipped", "an earlier check did not finish")
        if self._as_json:
            checks = [{"name": name, **self._findings.get(name, not_run)._asdict()} for name in self._names]
            print(json.dumps({"passed": not failed, "checks": checks}), file=sys.stdout, flush=True)
        if failed:
            failures.tell_once(f"error: the check failed: {', '.join(failed)}.", 1)
        else:
            counts = [f"{len(names)} {status}" for status in _STYLES if (names := self._with(status))]
            console.say(f"No check failed: {', '.join(counts)}.", style="bold")
