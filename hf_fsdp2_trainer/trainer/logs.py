"""The part of the trainer that adds the meter's readings to the log, and keeps the ranks' decisions alike."""

from typing import Any

from transformers import Trainer

from ..runtime import ranks
from .display import MetricsFile
from .meter import Meter


class Logging(Trainer):
    meter: Meter
    _skipped_in_a_row: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._metrics: dict[str, Any] = {}
        self._answers: list[dict[str, str]] = []
        self._metrics_file = MetricsFile()
        super().__init__(*args, **kwargs)
        self.add_callback(self._metrics_file)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._metrics:
            logs.update(self._metrics)
            self._metrics = {}
        super().log(logs, start_time)
        record = self.state.log_history[-1]
        if self._answers:  # trackers take numbers only, so these go to the history and to metrics.jsonl
            record["eval_generations"], self._answers = self._answers, []
        self._metrics_file.add(self.args, self.state, record)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # A callback may decide on one rank alone, by the clock or because only rank 0 runs it.
        flags = ("should_training_stop", "should_epoch_stop", "should_evaluate", "should_log")
        for flag, anyone in zip(flags, ranks.largest([getattr(self.control, flag) for flag in flags]), strict=True):
            setattr(self.control, flag, bool(anyone))
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._metrics = self.meter.read()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.state.global_step:  # eval_on_start, which the run had before it was resumed
            return {}
        with self.meter.paused():
            metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        self.control.should_training_stop = bool(ranks.largest([self.control.should_training_stop])[0])
        return metrics

    def _carried_state(self) -> dict[str, Any]:
        return {"meter": self.meter.state(), "skipped_in_a_row": self._skipped_in_a_row}

    def _restore_carried(self, state: dict[str, Any]) -> None:
        self.meter.restore(state["meter"])
        self._skipped_in_a_row = state["skipped_in_a_row"]
