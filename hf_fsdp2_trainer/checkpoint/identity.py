"""What makes a run the same run. `comparison.py` compares two of these descriptions.

A description has the `model`, the `fixed` settings that can't change, and the `adjustable` ones that may when
the user names the checkpoint. `recipe/marks.py` says which is which. The keys are part of the format.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
import xxhash
from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedConfig

from ..data.cache.store import StoredExamples
from ..models.names import unwrap
from ..models.overrides import config_values
from ..models.source import Source
from ..recipe.marks import Mark, marked
from ..weights.keys import plain_view
from ..weights.load import open_adapter
from ..weights.model_files import CONFIG, read_files
from ..weights.pretrained import as_published, fingerprint

Run = dict[str, Any]

BATCH, CONFIG_KEY = "the global batch", "the model's "
# The first five say where an adapter came from. The last two are compared by what they matched.
_LORA_ASIDE = {
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"),
    *("target_modules", "exclude_modules"),
}
_CONFIG_ASIDE = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
_SET_BY_TRAINING = ("_token_id", "problem_type", "architectures", *_CONFIG_ASIDE)


def as_json(value: Any) -> Any:
    def other(each: Any) -> Any:
        if isinstance(each, set | frozenset):
            return sorted(each)
        return each.tolist() if hasattr(each, "tolist") else type(each).__name__

    return json.loads(json.dumps(value, default=other))


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(as_json(value), sort_keys=True).encode())


def describe_model(model: nn.Module, source: Source | None) -> dict[str, Any]:
    weights = as_published(source)
    return {
        "class": type(plain_view(model)).__name__,
        "name": source and source.name,
        "revision": source and source.revision,
        "fingerprint": fingerprint(weights) if weights else None,
    }


def describe_config(folder: Path) -> dict[str, Any]:
    """The source's own file, which does not change with the version of transformers."""
    return {CONFIG_KEY + key: value for key, value in _config_file(folder).items() if key not in _CONFIG_ASIDE}


def _config_file(folder: Path) -> dict[str, Any]:
    return json.loads(read_files(folder, (CONFIG,)).get(CONFIG) or "{}")


def _config_changes(model: nn.Module, source: Source | None) -> dict[str, Any]:
    """What a script has changed in the config, as with `from_pretrained(name, attention_dropout=0.1)`."""
    config = getattr(plain_view(model), "config", None)
    if not isinstance(config, PreTrainedConfig):
        return {}
    in_file = _config_file(source.folder) if source else {}
    original = type(config).from_dict(config_values(json.dumps(in_file))).to_dict() if in_file else _defaults(config)
    before, now = flattened(original), flattened(config.to_dict() if in_file else config.to_diff_dict())
    return {key: value for key, value in now.items() if value != before.get(key) and not key.endswith(_SET_BY_TRAINING)}


def _defaults(config: PreTrainedConfig) -> dict[str, Any]:
    """They are no change, since each version of transformers adds some."""
    inner = {key: getattr(config, key, None) for key in config.sub_configs}
    nested = {key: _defaults(each) for key, each in inner.items() if isinstance(each, PreTrainedConfig)}
    return config.default_config_fields() | nested


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def describe_adapter(config: PeftConfig, aside: Collection[str] = ()) -> dict[str, Any]:
    return {f"lora.{key}": value for key, value in config.to_dict().items() if key not in aside}


def _describe_trained(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"lora": "none" if unwrap(model) is model else "used"}
    if unwrap(model) is not model:
        settings |= describe_adapter(model.peft_config[model.active_adapter], _LORA_ASIDE)
        layers = [name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)]
        settings["lora.target_modules"] = sorted({name.rpartition(".")[2] for name in layers})
    shapes = {name: list(param.shape) for name, param in model.named_parameters() if param.requires_grad}
    return settings | {"the trained weights (model.freeze)": f"{len(shapes)} tensors, hash {_digest(shapes)}"}


def describe_built(model: nn.Module, source: Source | None) -> dict[str, Any]:
    in_file = describe_config(source.folder) if source else {}
    return in_file | {"the changes to the model's config": _config_changes(model, source)} | _describe_trained(model)


def _describe_saved_adapter(source: Source | None) -> dict[str, Any]:
    """The one that the run starts from. The model's own fingerprint is of the base alone."""
    if source is None or source.adapter is None:
        return {}
    return {"the hash of the adapter in model.name": fingerprint(open_adapter(source.adapter))}


def describe_run(
    model: nn.Module, source: Source | None, configs: dict[str, Any], data: dict[str, Any], own: dict[str, Any]
) -> Run:
    """`configs` has an object for each section of a recipe. `data` is the feed's, and `own` the user's optimizer's."""
    return as_json(
        {
            "model": describe_model(model, source),
            "fixed": describe_built(model, source)
            | _describe_saved_adapter(source)
            | marked(configs, Mark.FIXED)
            | data,
            "adjustable": _adjustable(configs, own),
            "hints": marked({"data": configs["data"]}, Mark.INDIRECT),
        }
    )


def _adjustable(configs: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    args, settings = configs["training"], marked(configs, Mark.ADJUSTABLE)
    settings["training.lr_scheduler_kwargs"] = args.lr_scheduler_kwargs or {}
    settings |= own
    # Fused or not, in 8 bits or 32, AdamW's state carries over.
    if "adamw" in settings["training.optim"].lower():
        settings["training.optim"] = "adamw"
    if args.max_steps > 0:
        del settings["training.num_train_epochs"]
    if args.metric_for_best_model is None:
        del settings["training.metric_for_best_model"], settings["training.greater_is_better"]
    return settings


def describe_examples(examples: StoredExamples, batch_size: int) -> dict[str, Any]:
    described = f"{len(examples)} examples, hash {examples.fingerprint}"
    if examples.shares is not None:
        described += f", weighted {examples.shares} over {' + '.join(str(len(span)) for span in examples.spans)}"
    return {"data.train": described, "data.batch_size": batch_size}


def describe_dataset(dataset: Any, name: str, outline: Callable[[Any], Any] = lambda row: row) -> dict[str, Any]:
    """A user's own dataset. Rows are sampled only where reading one runs none of their code."""
    settings: dict[str, Any] = {}
    with contextlib.suppress(TypeError):
        settings[f"the rows in {name}"] = len(dataset)
    if type(dataset) in (list, tuple) or (isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"):
        rows = [outline(dataset[index]) for index in range(0, len(dataset), len(dataset) // 64 + 1)]
        settings[f"the hash of a sample of {name}"] = _digest(rows)
    return settings


def describe_own_optimizer(optimizer: torch.optim.Optimizer | None, scheduler: Any, recipe: Any) -> dict[str, Any]:
    """Each is the user's own, or None. `recipe` is their `optimizer_cls_and_kwargs`."""

    def numbers(options: Mapping[str, Any]) -> dict[str, Any]:  # flags such as `fused` belong to the machine
        return {key: value for key, value in options.items() if type(value) in (int, float, tuple)}

    settings: dict[str, Any] = {}
    if optimizer is not None:
        rates = [float(each.get("initial_lr", each["lr"])) for each in optimizer.param_groups]
        settings |= {"training.optim": type(optimizer).__name__, "the optimizer's learning rates": rates}
        settings["the optimizer's settings"] = numbers(optimizer.defaults)
    elif recipe is not None:
        settings["optimizer_cls_and_kwargs"] = [getattr(recipe[0], "__name__", None), numbers(recipe[1])]
    if scheduler is not None:
        settings["the scheduler"] = type(scheduler).__name__
    return settings
