"""`metrics.jsonl`."""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..runtime.errors import Failure

METRICS = "metrics.jsonl"


def _line(record: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN

    values = {"step": record["step"]} | {key: plain(value) for key, value in record.items()}
    return json.dumps(values, default=lambda value: getattr(value, "tolist", lambda: str(value))()) + "\n"


def _belongs(record: dict[str, Any]) -> bool:
    return "loss" in record or any(key.startswith("eval_") for key in record)


class MetricsFile(TrainerCallback):
    """One line for each logged step and each evaluation. `guard` raises if the folder is no longer ours."""

    def __init__(self, guard: Callable[[], None]) -> None:
        self._guard = guard
        self._before_training: list[dict[str, Any]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        # The checkpoint's history is the truth; the file may have lines from after it, or half of one.
        records = state.log_history if state.global_step else self._before_training
        path = Path(args.output_dir, METRICS)
        self._guard()
        path.with_suffix(".new").write_text("".join(_line(record) for record in records if _belongs(record)))
        os.replace(path.with_suffix(".new"), path)
        self._before_training = []

    def add(self, args: Any, state: Any, record: dict[str, Any]) -> None:
        if state.is_world_process_zero and _belongs(record):
            if not state.max_steps:
                self._before_training.append(record)
            self._guard()
            try:
                with Path(args.output_dir, METRICS).open("a") as file:
                    file.write(_line(record))
            except OSError as error:
                raise Failure(
                    f"{args.output_dir}/{METRICS} can't be written: {error.strerror}.\n"
                    "The checkpoints are whole. Fix that, then run the same command again."
                ) from None
