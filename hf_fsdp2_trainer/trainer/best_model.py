"""Which evaluation is the best so far, and whether to stop early."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..recipe.data_config import DataConfig
from ..recipe.early_stopping_config import EarlyStoppingConfig
from ..runtime import console
from ..runtime.errors import UserError


def best_metric_key(args: TrainingArguments) -> str | None:
    name = args.metric_for_best_model
    return name and f"eval_{name.removeprefix('eval_')}"


def check_early_stopping(
    settings: Mapping[str, Any] | None, args: TrainingArguments, data: DataConfig | None
) -> EarlyStoppingConfig | None:
    if settings is None:
        return None
    if args.eval_strategy == "no":
        raise UserError(
            "early_stopping needs evaluations. Set data.eval, and training.eval_strategy to steps or epoch."
        )
    if args.metric_for_best_model is None:
        raise UserError("early_stopping needs a metric. Set training.metric_for_best_model, such as loss.")
    streams = data is not None and data.streaming
    if args.eval_strategy == "epoch" and (streams or (args.max_steps <= 0 and args.num_train_epochs <= 1)):
        console.warn(
            f"early_stopping can't act: {'a stream' if streams else 'a run of one epoch'} is evaluated only at its "
            "end. Set training.eval_steps, with eval_strategy=steps."
        )
    return EarlyStoppingConfig(**settings)


class BestModel(TrainerCallback):
    """It counts from the log's history, which a checkpoint has, so a resume may bring another patience.

    The stock `EarlyStoppingCallback` would get its old patience back, and warns at each set that lacks its metric.
    """

    def __init__(self, args: TrainingArguments, stopping: Mapping[str, Any] | None, data: DataConfig | None) -> None:
        self.stopping = check_early_stopping(stopping, args, data)
        self.begin(args, lambda _: None)

    def begin(self, args: TrainingArguments, measured_on: Callable[[str | None], str | None]) -> None:
        """`measured_on` changes whenever the metric's values can't be compared with earlier ones."""
        self._key, self._sign = best_metric_key(args), 1 if args.greater_is_better else -1
        self._measure, self._since = [self._key, self._sign, measured_on(self._key)], 0
        self._has_ended = False
        """An evaluation that a script asks for after the run decides nothing."""

    def carried(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"best": {"measure": self._measure, "since": self._since}}

    def restore(self, carried: Mapping[str, Any], state: TrainerState) -> None:
        saved = carried.get("best", {"measure": self._measure, "since": 0})
        self._since = saved["since"] if saved["measure"] == self._measure else state.global_step
        if saved["measure"] != self._measure and state.best_metric is not None:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
            console.say("The metric for the best model or its data has changed. Only new evaluations count for it.")

    def _progress(self, state: TrainerState) -> tuple[float, int, int]:
        """The best value, its step, and the evaluations since the last improvement that beat the threshold."""
        assert self.stopping is not None
        values = {line["step"]: line[self._key] for line in state.log_history if self._key in line}
        best, best_step, waited = -math.inf, 0, 0
        for step, value in values.items():
            if step > self._since:  # The start of a run is no candidate: it has no checkpoint.
                gain = self._sign * value - best
                waited = 0 if gain > self.stopping.threshold else waited + 1
                if gain > 0:
                    best, best_step = self._sign * value, step
        return self._sign * best, best_step, waited

    def should_stop(self, state: TrainerState) -> bool:
        if self.stopping is None:
            return False
        best, step, waited = self._progress(state)
        if waited < self.stopping.patience or state.global_step >= state.max_steps:
            return False
        by = f" by more than {self.stopping.threshold:g}" * bool(self.stopping.threshold)
        console.say(
            f"Stopping early after step {state.global_step}: {self._key} has not improved{by} in {waited} "
            f"evaluation{'s' * (waited > 1)}. Its best is {best:.4f}, at step {step}."
        )
        return True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.stopping is None or self._has_ended or self._key not in kwargs["metrics"] or not state.global_step:
            return
        if args.load_best_model_at_end and self._progress(state)[1] == state.global_step:
            control.should_save = True  # also between the run's own saves
        control.should_training_stop = control.should_training_stop or self.should_stop(state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._has_ended = True
        if self.stopping is not None:
            is_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
            step = state.best_global_step if is_best else state.global_step
            console.say(f"The result is the {'best' if is_best else 'last'} model, from step {step}.")
