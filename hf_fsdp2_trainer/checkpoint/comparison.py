"""How two descriptions of a run differ, and the refusal when they do."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import CONFIG_MAPPING, TrainingArguments

from ..models.overrides import config_values
from ..recipe import marks, yaml_file
from ..runtime.agreement import shown
from ..runtime.errors import UserError
from .identity import BATCH, CONFIG_KEY, Run, as_json, describe_adapter, flattened

# Release 0.1.0 had these settings and did not record them. The default is only a guess at what such a run had.
_UNRECORDED = {
    f"training.{name}"
    for name in (
        *("dataloader_drop_last", "optim_args", "label_smoothing_factor", "neftune_noise_alpha"),
        "average_tokens_across_devices",
    )
}
# Nor these. A script sets them to suit its dataset, which is compared, so the default would be a poor guess.
_NOT_GUESSED = {"training.length_column_name", "training.remove_unused_columns", "training.label_names"}
_RECORDED_IF_USED = {"training.num_train_epochs", "training.metric_for_best_model", "training.greater_is_better"}


@dataclass(frozen=True)
class Changes:
    fixed: list[str]
    adjustable: list[str]
    """Those that are allowed if the user names the checkpoint."""

    def __bool__(self) -> bool:
        return bool(self.fixed or self.adjustable)


def compare(old: Run, new: Run, folder: Path) -> Changes:
    """`folder` is the `output_dir` of the `old` run, which has the default of each setting that it lacks."""
    if ("data.train" in old["fixed"]) != ("data.train" in new["fixed"]):
        return Changes(["one run was given raw rows (data=), and the other its own dataset and collator"], [])
    now = new["fixed"] | new["adjustable"]
    defaults = as_json(marks.defaults() | (describe_adapter(LoraConfig()) if "lora.r" in old["fixed"] else {}))
    lacking = (now.keys() & defaults.keys()) - old["fixed"].keys() - old["adjustable"].keys()
    lacking -= _RECORDED_IF_USED | _NOT_GUESSED
    assumed = {key: defaults[key] for key in lacking}
    if lacking & _UNRECORDED:
        assumed |= {key: value for key, value in _written_recipe(folder).items() if key in lacking & _UNRECORDED}
    guessed = {key: assumed.pop(key) for key in sorted(lacking & _UNRECORDED)}
    fixed = differences(assumed | old["fixed"], new["fixed"]) + _config_differences(old["fixed"], new["fixed"])
    if old["fixed"].get("data.train") != new["fixed"].get("data.train"):
        fixed += differences(old["hints"], new["hints"])
    model = _other_model(old["model"], new["model"])
    guesses = [f"{line} (the checkpoint is too old to record it)" for line in differences(guessed, now)]
    adjustable = differences(assumed | old["adjustable"], new["adjustable"]) + guesses
    return Changes(list(dict.fromkeys([model, *fixed] if model else fixed)), adjustable)


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    keys = [key for key in new if key in old and shown(old[key]) != shown(new[key]) and old[key] != new[key]]
    return [f"{key} was {shown(old[key])} and is now {shown(new[key])}" for key in keys]


def _written_recipe(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(UserError, OSError):
        return flattened(yaml_file.read(folder / "recipe.yaml"))
    return {}


def _config_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Keys that only one config.json has. Saving a config again may add or rename keys, and change nothing."""
    files = [
        {key.removeprefix(CONFIG_KEY): value for key, value in run.items() if key.startswith(CONFIG_KEY)}
        for run in (old, new)
    ]
    if not all(files) or files[0].keys() == files[1].keys():
        return []
    shared = files[0].keys() & files[1].keys()
    if all(file.get("model_type") in CONFIG_MAPPING for file in files):
        files = [
            CONFIG_MAPPING[file["model_type"]].from_dict(config_values(json.dumps(file))).to_dict() for file in files
        ]
    keys = sorted((files[0].keys() | files[1].keys()) - shared)
    return differences(*({CONFIG_KEY + key: as_json(file.get(key)) for key in keys} for file in files))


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
    changes = compare(old, new, checkpoint.parent if checkpoint else where)
    if not (lines := changes.fixed + ([] if named else changes.adjustable)):
        return
    remedy = "Put the old values back, or choose another training.output_dir for a new run."
    if not changes.fixed and checkpoint:
        remedy += f"\nTo go on with the new values, set training.resume_from_checkpoint={checkpoint}."
    batch = old["fixed"].get(BATCH)
    if batch and batch != new["fixed"].get(BATCH, batch):
        remedy = f"{_batch_remedy(batch, args, data_size)}\n{remedy}"
    listed = "".join(f"\n  {line}" for line in lines)
    raise UserError(f"{where} is from a different run:{listed}\n{remedy}")


def _batch_remedy(batch: int, args: TrainingArguments, data_size: int) -> str:
    each, left = divmod(batch, data_size)
    if left:
        return f"{data_size} ranks can't share a batch of {batch}: use a number of ranks that divides it."
    size = max(size for size in range(1, args.per_device_train_batch_size + 1) if each % size == 0)
    also = f" with per_device_train_batch_size={size}" * (size != args.per_device_train_batch_size)
    return f"On {data_size} ranks, gradient_accumulation_steps={each // size}{also} restores the batch."
