"""What a plan is made from: a recipe's settings and the model's config.json."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedConfig, TrainingArguments

from ..models.build import load_config
from ..models.source import Source, locate, with_settings
from ..parallel.inference import blank_adapter, for_inference, for_other_model
from ..recipe.loading import Recipe, bundled
from ..recipe.model_config import ModelConfig

Overrides = Mapping[str, Any]
"""Values by dotted key, as on the command line."""


@dataclass(frozen=True)
class Job(Recipe):
    source: Source
    config: PreTrainedConfig

    @classmethod
    def of(cls, recipe: Recipe) -> "Job":
        source = bundled_source(recipe.model) or locate(recipe.model)
        return cls(**vars(recipe), source=source, config=load_config(source))

    @cached_property
    def args(self) -> Any:
        """The values of `TrainingArguments`. Real ones would claim a GPU, and join a launcher's process group."""
        defaults = {field.name: field.default for field in fields(TrainingArguments)}
        return SimpleNamespace(**defaults | self.training_values())

    @property
    def has_adapters(self) -> bool:
        return self.lora is not None or self.source.adapter is not None

    def compiles(self, gpu: bool = True) -> bool:
        """A plan assumes that a GPU's machine has a compiler."""
        return gpu if self.sharding.compile == "auto" else bool(self.sharding.compile)

    @property
    def budget(self) -> int:
        """Tokens in one micro-batch, over all ranks that share it."""
        return self.data.for_group(self.sharding.group_size, self.objective.sequences).token_budget

    @property
    def longest(self) -> int:
        """Tokens in one example, which may be a pair. Training refuses one that is longer than a micro-batch."""
        return min(self.data.max_length * self.objective.sequences, self.budget)

    def of_reference(self) -> "Job":
        """With the model that DPO's reference pass runs."""
        if self.objective.reference is None:
            return self
        model = ModelConfig(self.objective.reference, trust_remote_code=self.model.trust_remote_code)
        source = bundled_source(model) or locate(model)
        # A plan is for a GPU, where `auto` is `mixed`.
        precision = "mixed" if self.sharding.precision == "auto" else self.sharding.precision
        config = load_config(source)
        sharding = for_inference(replace(for_other_model(self.sharding, self.config, config), precision=precision))
        lora = (blank := blank_adapter(sharding, source)) and {"r": blank.r}
        return replace(self, model=model, source=source, config=config, sharding=sharding, lora=lora)

    def value(self, key: str) -> Any:
        section, name = key.split(".")
        value = getattr(self.args if section == "training" else getattr(self, section), name)
        return getattr(value, "value", value)  # the optimizer's name is an enum

    def changed(self, overrides: Overrides) -> "Job":
        """A section changes all at once, since its keys are checked against each other."""
        job, sections = self, defaultdict[str, dict[str, Any]](dict)
        for key, value in overrides.items():
            section, name = key.split(".")
            sections[section][name] = value
        for section, new in sections.items():
            old = getattr(job, section)
            job = replace(job, **{section: old | new if section == "training" else replace(old, **new)})
        return job


def bundled_source(model: ModelConfig) -> Source | None:
    """The models of our own recipes are planned with no network, and before their licence is accepted."""
    folder = bundled("configs") / "models"
    name = json.loads((folder / "names.json").read_text()).get(model.name)
    if name is None or model.revision is not None or Path(model.name).is_dir():
        return None
    return with_settings(Source(model.name, None, folder / name), model)
