"""A resumed run goes on under its W&B or MLflow id. Both read the id from the environment when they start."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import MLflowCallback, WandbCallback


def run_ids() -> dict[str, str]:
    ids = {}
    if run := getattr(sys.modules.get("wandb"), "run", None):
        ids["wandb"] = run.id
    if "mlflow" in sys.modules and (run := sys.modules["mlflow"].active_run()):
        ids["mlflow"] = run.info.run_id
    return ids


@contextlib.contextmanager
def continued(ids: Mapping[str, str]) -> Iterator[None]:
    """An id that the user has set, or a run that their script has started, wins."""
    ids = {tracker: ids[tracker] for tracker in ids.keys() - run_ids().keys()}
    wanted: dict[str, str] = {}
    if "wandb" in ids:
        wanted |= {"WANDB_RUN_ID": ids["wandb"], "WANDB_RESUME": "allow"}
    if "mlflow" in ids:
        wanted["MLFLOW_RUN_ID"] = ids["mlflow"]
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def reads_checkpoints(callback: Any) -> bool:
    """Whether its `on_save` may expect to find the checkpoint on disk."""
    on_save = type(callback).on_save
    if on_save is WandbCallback.on_save:
        return callback._log_model == "checkpoint"
    if on_save is MLflowCallback.on_save:
        return bool(os.environ.get("HF_MLFLOW_LOG_ARTIFACTS"))
    return on_save is not TrainerCallback.on_save
