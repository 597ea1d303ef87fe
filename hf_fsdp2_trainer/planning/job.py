"""What a plan is made from: a recipe's settings and the model's config.json."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import TrainingArguments

from ..models.build import load_config
from ..models.hub import locate
from ..models.source import Source
from ..recipe.data_config import DataConfig
from ..recipe.hardware_config import Hardware
from ..recipe.loading import Recipe, bundled
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig

Overrides = Mapping[str, Any]
"""Values by dotted key, as on the command line."""


@dataclass(frozen=True)
class Job:
    model: ModelConfig
    source: Source
    config: Any
    peft_config: Any
    data: DataConfig
    sharding: ShardingConfig
    args: Any
    """The values of `TrainingArguments`."""
    hardware: Hardware

    @classmethod
    def of(cls, recipe: Recipe) -> "Job":
        source = _bundled_source(recipe.model) or locate(recipe.model)
        # Real `TrainingArguments` would claim a GPU, and join a launcher's process group.
        defaults = {field.name: field.default for field in fields(TrainingArguments)}
        args = SimpleNamespace(**defaults | recipe.training_values())
        return cls(
            recipe.model,
            source,
            load_config(source),
            recipe.peft_config(),
            recipe.data,
            recipe.sharding,
            args,
            recipe.hardware,
        )

    @property
    def has_adapters(self) -> bool:
        return self.peft_config is not None or self.source.adapter is not None

    @property
    def longest(self) -> int:
        """Tokens in one example. Training refuses one that is longer than a micro-batch."""
        return min(self.data.max_length, self.data.token_budget)

    def value(self, key: str) -> Any:
        section, name = key.split(".")
        value = getattr(self.args if section == "training" else getattr(self, section), name)
        return getattr(value, "value", value)  # the optimizer's name is an enum

    def changed(self, overrides: Overrides) -> "Job":
        job = replace(self, args=copy.copy(self.args))
        for key, value in overrides.items():
            section, name = key.split(".")
            if section == "training":
                setattr(job.args, name, value)
            else:
                job = replace(job, **{section: replace(getattr(job, section), **{name: value})})
        return job


def _bundled_source(model: ModelConfig) -> Source | None:
    """The models of our own recipes are planned with no network, and before their licence is accepted."""
    folder = bundled("configs") / "models"
    name = json.loads((folder / "names.json").read_text()).get(model.name)
    if name is None or model.revision is not None or Path(model.name).is_dir():
        return None
    return Source(model.name, None, folder / name)
