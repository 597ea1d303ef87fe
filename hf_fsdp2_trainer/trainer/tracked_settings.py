"""What W&B, MLflow, TensorBoard and the like log as a run's settings. They ask `args.to_dict()`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import TrainingArguments

from ..recipe.data_config import DataConfig
from ..recipe.sharding_config import ShardingConfig
from ..recipe.training_fields import COLLATED_ONLY, TRANSLATED


@contextmanager
def shown_to_trackers(
    args: TrainingArguments, data: DataConfig, batch_size: int, sharding: ShardingConfig
) -> Iterator[None]:
    """On the packed path, the settings that decide take the place of the fields that are not read."""
    batch = {"batch_size": batch_size, "batch_tokens": data.batch_tokens, "micro_batch_tokens": data.token_budget}
    sections = {"data": batch | {"max_length": data.max_length}, "sharding": dataclasses.asdict(sharding)}
    ours = {f"{section}_{key}": value for section, values in sections.items() for key, value in values.items()}
    vars(args)["to_dict"] = partial(_as_dict, args, ours)
    try:
        yield
    finally:
        del vars(args)["to_dict"]


def _as_dict(args: TrainingArguments, ours: dict[str, Any]) -> dict[str, Any]:
    unused = COLLATED_ONLY | TRANSLATED
    return {key: value for key, value in type(args).to_dict(args).items() if key not in unused} | ours
