"""What makes a run the same run, and the refusal when it is not.

A description has the `model`, the `fixed` settings that can't change, and the `adjustable` ones that may when
the user names the checkpoint. Only keys that both sides have are compared, so later releases can add some.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import TrainingArguments

from ..data.cache.store import StoredExamples
from ..models.names import unwrap
from ..models.source import Source
from ..parallel.sharded_model import ShardedModel
from ..recipe.data_config import DataConfig
from ..recipe.model_config import Part
from ..runtime.errors import UserError
from ..weights.keys import plain_view
from ..weights.model_files import CONFIG, read_files
from ..weights.pretrained import fingerprint, weights_at_hand

Run = dict[str, Any]

_ADJUSTABLE = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_steps"),
    *("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
)
# The first five say where an adapter came from. The last two are compared by what they matched.
_LORA_ASIDE = {
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"),
    *("target_modules", "exclude_modules"),
}
_CONFIG_ASIDE = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
_TOKENISING = ("columns", "system", "train_on", "max_length", "min_pixels", "max_pixels", "video_fps", "max_frames")
_BATCH = "the global batch"


def as_json(value: Any) -> Any:
    def other(each: Any) -> Any:
        if isinstance(each, set | frozenset):
            return sorted(each)
        return each.tolist() if hasattr(each, "tolist") else type(each).__name__

    return json.loads(json.dumps(value, default=other))


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(as_json(value), sort_keys=True).encode())


def describe_model(model: nn.Module, source: Source | None) -> dict[str, Any]:
    weights = weights_at_hand(source)
    return {
        "class": type(plain_view(model)).__name__,
        "name": source and source.name,
        "revision": source and source.revision,
        "fingerprint": fingerprint(weights) if weights else None,
    }


def describe_config(source: Source | None) -> dict[str, Any]:
    """The source's own file, which does not change with the version of transformers."""
    text = read_files(source.folder, (CONFIG,)).get(CONFIG) if source else None
    values = json.loads(text or "{}").items()
    return {f"the model's {key}": value for key, value in values if key not in _CONFIG_ASIDE}


def describe_trained(model: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"lora": "none" if unwrap(model) is model else "used"}
    if unwrap(model) is not model:
        config = model.peft_config[model.active_adapter].to_dict()
        settings |= {f"lora.{key}": value for key, value in config.items() if key not in _LORA_ASIDE}
        layers = [name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)]
        settings["lora.target_modules"] = sorted({name.rpartition(".")[2] for name in layers})
    shapes = {name: list(param.shape) for name, param in model.named_parameters() if param.requires_grad}
    return settings | {"the trained weights (model.freeze)": f"{len(shapes)} tensors, hash {_digest(shapes)}"}


def describe_run(
    sharded: ShardedModel,
    args: TrainingArguments,
    data: dict[str, Any],
    schedule: dict[str, Any],
    hints: dict[str, Any],
) -> Run:
    model = describe_config(sharded.source) | describe_trained(sharded.model)
    fixed = model | data | {"training.seed": args.seed, "training.data_seed": args.data_seed}
    origin = describe_model(sharded.model, sharded.source)
    return as_json({"model": origin, "fixed": fixed, "adjustable": schedule, "hints": hints})


def describe_examples(
    examples: StoredExamples, batch_size: int, config: DataConfig
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and hints that may explain a difference in the data."""
    settings = {
        "data.train": f"{len(examples)} examples, hash {examples.fingerprint}",
        "data.batch_size": batch_size,
        "data.shuffle": config.shuffle,
    }
    return settings, {f"data.{key}": getattr(config, key) for key in _TOKENISING}


def describe_dataset(dataset: Any, args: TrainingArguments, data_size: int) -> dict[str, Any]:
    """A user's own dataset. Rows are sampled only where reading one runs none of their code."""
    settings: dict[str, Any] = {
        _BATCH: args.per_device_train_batch_size * args.gradient_accumulation_steps * data_size,
        "training.dataloader_drop_last": args.dataloader_drop_last,
        "training.train_sampling_strategy": getattr(args, "train_sampling_strategy", None),
    }
    with contextlib.suppress(TypeError):
        settings["the rows in train_dataset"] = len(dataset)
    if type(dataset) in (list, tuple) or (isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"):
        rows = [dataset[index] for index in range(0, len(dataset), len(dataset) // 64 + 1)]
        settings["the hash of a sample of train_dataset"] = _digest(rows)
    return settings


def describe_schedule(
    args: TrainingArguments, optimizer: torch.optim.Optimizer | None, scheduler: Any, rates: Mapping[Part, float]
) -> dict[str, Any]:
    """`optimizer` and `scheduler` are the user's own, or None."""
    settings = {f"training.{key}": getattr(args, key, None) for key in _ADJUSTABLE}
    if args.max_steps <= 0:
        settings["training.num_train_epochs"] = args.num_train_epochs
    settings["training.lr_scheduler_kwargs"] = args.lr_scheduler_kwargs or {}
    # Fused or not, in 8 bits or 32, AdamW's state carries over.
    name = getattr(args.optim, "value", args.optim) if optimizer is None else type(optimizer).__name__
    settings["training.optim"] = "adamw" if "adamw" in name.lower() else name
    if optimizer is not None:
        settings["the optimizer's learning rates"] = [
            float(each.get("initial_lr", each["lr"])) for each in optimizer.param_groups
        ]
    if scheduler is not None:
        settings["the scheduler"] = type(scheduler).__name__
    return settings | {"model.learning_rates": dict(rates)}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    keys = [key for key in new if key in old and old[key] != new[key]]
    return [f"{key} was {shown(old[key])} and is now {shown(new[key])}" for key in keys]


def _other_model(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    if old["class"] != new["class"]:
        return f"the model was a {old['class']} and is now a {new['class']}"
    if old["revision"] and old["revision"] == new["revision"]:
        return None
    if old["fingerprint"] and new["fingerprint"]:
        if old["fingerprint"] == new["fingerprint"]:
            return None
    elif not (old["name"] and new["name"]) or (old["name"], old["revision"]) == (new["name"], new["revision"]):
        return None
    if old["name"] != new["name"]:
        return f"model.name was {old['name']} and is now {new['name']}, which has other weights"
    if old["revision"] != new["revision"]:
        return f"model.revision was {old['revision']} and is now {new['revision']}"
    return f"the weights of model.name, {new['name']}, have changed"


def fixed_differences(old: Run, new: Run) -> list[str]:
    found = differences(old["fixed"], new["fixed"])
    if ("data.train" in old["fixed"]) != ("data.train" in new["fixed"]):
        found.append("one run was given raw rows (data=), and the other its own dataset and collator")
    elif old["fixed"].get("data.train") != new["fixed"].get("data.train"):
        found += differences(old["hints"], new["hints"])
    model = _other_model(old["model"], new["model"])
    return [model, *found] if model else found


def is_same(old: Run, new: Run) -> bool:
    return not fixed_differences(old, new) and not differences(old["adjustable"], new["adjustable"])


def refuse_other_run(
    old: Run,
    new: Run,
    where: Path,
    args: TrainingArguments,
    data_size: int,
    *,
    checkpoint: Path | None,
    named: bool = False,
) -> None:
    """`where` holds the run `old`. `checkpoint` is the one that the user could name, if there is one."""
    fixed = fixed_differences(old, new)
    adjustable = [] if named else differences(old["adjustable"], new["adjustable"])
    if not fixed and not adjustable:
        return
    remedy = "Put the old values back, or choose another training.output_dir for a new run."
    if not fixed and checkpoint:
        remedy += f"\nTo go on with the new values, set training.resume_from_checkpoint={checkpoint}."
    batch = old["fixed"].get(_BATCH)
    if batch and batch != new["fixed"].get(_BATCH, batch):
        remedy = f"{_batch_remedy(batch, args, data_size)}\n{remedy}"
    listed = "".join(f"\n  {line}" for line in fixed + adjustable)
    raise UserError(f"{where} is from a different run:{listed}\n{remedy}")


def _batch_remedy(batch: int, args: TrainingArguments, data_size: int) -> str:
    each, left = divmod(batch, data_size)
    if left:
        return f"{data_size} ranks can't share a batch of {batch}: use a number of ranks that divides it."
    size = max(size for size in range(1, args.per_device_train_batch_size + 1) if each % size == 0)
    also = f" with per_device_train_batch_size={size}" * (size != args.per_device_train_batch_size)
    return f"On {data_size} ranks, gradient_accumulation_steps={each // size}{also} restores the batch."
