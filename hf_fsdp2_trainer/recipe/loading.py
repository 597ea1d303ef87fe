"""A recipe: the trainer's arguments, written in YAML. Reading one imports no torch."""

import dataclasses
import glob
import os
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from ..runtime.errors import Failure, UserError
from . import yaml_file
from .constraints import Positive
from .data_config import FILE_KINDS, DataConfig
from .early_stopping_config import EarlyStoppingConfig
from .hardware_config import Hardware
from .model_config import ModelConfig
from .objective_config import ObjectiveConfig
from .other_trainers import PEERS, equivalent
from .sharding_config import ShardingConfig
from .yaml_file import bundled as bundled
from .yaml_file import nearest

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainingArguments

T = typing.TypeVar("T")
_SECTIONS: dict[str, Any] = {
    "model": ModelConfig,
    "objective": ObjectiveConfig,
    "data": DataConfig,
    "sharding": ShardingConfig,
    "hardware": Hardware,
}
_KEYS = (*_SECTIONS, "lora", "training", "early_stopping", "save_every_minutes", "profile")
_MOST_RANK = 16384  # The width of the largest open models. A higher rank can express nothing more.
_PATHS = ("model.name", "model.chat_template", "model.tokenizer", "objective.reference", "data.train", "data.eval")
_REQUIRED = ("model.name", "data.train", "training.output_dir")
# They describe the machine or the launch, or are secret, so the recipe that a run writes leaves them out.
_NOT_RECORDED = (
    "use_cpu",
    "local_rank",
    "hub_token",
    "disable_tqdm",
    "dataloader_pin_memory",
    "accelerator_config",
)


@dataclass(frozen=True)
class Recipe:
    model: ModelConfig
    lora: dict[str, Any] | None
    data: DataConfig
    sharding: ShardingConfig
    training: dict[str, Any]
    """With a recipe's own defaults filled in."""
    save_every_minutes: float | None
    profile: bool
    hardware: Hardware
    path: Path
    objective: ObjectiveConfig = dataclasses.field(default_factory=ObjectiveConfig, kw_only=True)
    early_stopping: dict[str, Any] | None = dataclasses.field(default=None, kw_only=True)

    def peft_config(self) -> "LoraConfig | None":
        if self.lora is None:
            return None
        from peft import LoraConfig

        values = self._checked("lora", self.lora, LoraConfig, lora_alpha=int | float)
        for rank in (values.get("r", 1), *(values.get("rank_pattern") or {}).values()):
            if not isinstance(rank, int) or not 0 < rank <= _MOST_RANK:
                raise UserError(
                    f"{self.path}: lora.r, and each rank in lora.rank_pattern, is a whole number from 1 to "
                    f"{_MOST_RANK:,}, not {rank!r}. Usual ranks are 8 to 256."
                )
        return self.arguments_as(LoraConfig, values, "lora")

    def training_values(self) -> dict[str, Any]:
        """The `training` section, checked. Touches no device."""
        from transformers import TrainingArguments

        from ..runtime.ranks import check_timeout
        from .training_fields import COLLATED_ONLY, REFUSED, TRANSLATED, default_of

        for key, value in self.training.items():
            if home := TRANSLATED.get(key) or (key.startswith("fsdp") and TRANSLATED["fsdp"]):
                raise UserError(f"{self.path}: training.{key} has another home in a recipe. Use {home}.")
            if key in COLLATED_ONLY or (key in REFUSED and value != default_of(key)):
                raise UserError(f"{self.path}: training.{key} can't be used. {(COLLATED_ONLY | REFUSED)[key]}")
        values = self._checked("training", self.training, TrainingArguments, resume_from_checkpoint=bool | str | None)
        check_timeout(values.get("ddp_timeout", 1800))
        return values

    def training_arguments(self) -> "TrainingArguments":
        """Under a launcher, this joins its process group."""
        from transformers import TrainingArguments

        from ..runtime import devices

        values = self.training_values()
        values["use_cpu"] = values.get("use_cpu") or devices.device_type() == "cpu"
        if "WORLD_SIZE" in os.environ and not values.get("ddp_backend"):
            devices.start("cpu" if values["use_cpu"] else None, values.get("ddp_timeout", 1800))
        return self.arguments_as(TrainingArguments, values)

    def arguments_as(self, kind: type[T], values: dict[str, Any], section: str = "training") -> T:
        try:
            return kind(**values)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.path}: {section}: {error}") from None

    def _checked(self, section: str, values: dict[str, Any], kind: Any, **wider: Any) -> dict[str, Any]:
        """Keys and types, by another library's dataclass."""
        hints = typing.get_type_hints(kind) | wider
        names = [field.name for field in dataclasses.fields(kind) if field.init]
        _refuse_unknown(self.path, section, values, names)
        checked = {}
        for key, value in values.items():
            if isinstance(value, bool) and hints[key] in (int, float, int | None, float | None):
                raise UserError(f"{self.path}: {section}.{key} should be a number, and is {value}.")
            checked[key] = _validated(self.path, f"{section}.{key}", hints[key], value)
            if checked[key] == value and not isinstance(checked[key], bool):
                checked[key] = value  # 1 stays an int: some of these tell 1 from 1.0
        return checked

    def write(self, path: Path, args: "TrainingArguments") -> None:
        """The recipe with every value filled in, so that later defaults can't change what it means."""
        from .training_fields import AS_STOCK

        names = [field.name for field in dataclasses.fields(args) if field.name in AS_STOCK - set(_NOT_RECORDED)]
        lora = config.to_dict() if (config := self.peft_config()) else {}
        lora = {key: sorted(value) if isinstance(value, set) else value for key, value in lora.items()}
        values = {
            **{name: dataclasses.asdict(getattr(self, name)) for name in _SECTIONS},
            "lora": {key: value for key, value in lora.items() if value not in (None, {})} or None,
            "training": {name: getattr(args, name) for name in names},
            "early_stopping": self.early_stopping,
            "save_every_minutes": self.save_every_minutes,
            "profile": self.profile,
        }
        yaml = YAML(pure=True)
        yaml.default_flow_style = False
        try:
            yaml.dump(to_jsonable_python(values), path.with_suffix(".new"))
            if not (path.exists() and path.samefile(self.path)):  # never over the user's own file
                path.with_suffix(".new").replace(path)
        except OSError as error:
            raise Failure(f"{path} can't be written: {error.strerror}. Fix that, and run the command again.") from None
        finally:
            path.with_suffix(".new").unlink(missing_ok=True)


def load_recipe(name: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    path = yaml_file.find(os.fspath(name))
    values = yaml_file.read(path)
    written = dict(section) if isinstance(section := values.get("hardware"), dict) else {}
    yaml_file.override(values, overrides)
    recipe = recipe_from(values, path)
    if any(item.startswith(("hardware.memory=", "hardware=")) for item in overrides):
        return recipe
    return dataclasses.replace(recipe, hardware=recipe.hardware.with_own_memory(written))


def recipe_from(values: dict[str, Any], path: Path) -> Recipe:
    """`values` are what the file at `path` holds."""
    _refuse_unknown(path, "", values, _KEYS)
    if isinstance(values.get("objective"), str):
        values["objective"] = {"name": values["objective"]}
    for key in (*_SECTIONS, "lora", "training", "early_stopping"):
        if not isinstance(values.get(key), dict | None):
            raise UserError(f"{path}: {key} is a section, and needs keys below it, not {values[key]!r}.")
    for key, kind in _SECTIONS.items():
        _refuse_unknown(path, key, values.get(key) or {}, _fields(kind))
    for key in _REQUIRED:
        section, _, leaf = key.partition(".")
        if (values.get(section) or {}).get(leaf) in (None, ""):
            raise UserError(f"{path}: {key} is required. Add it to the recipe, or pass {key}=...")
    _look_beside(values, path.absolute().parent)
    sections = {
        key: _validated(path, key, kind, _lower_choices(key, values.get(key) or {})) for key, kind in _SECTIONS.items()
    }
    lora, evaluates = values.get("lora"), sections["data"].eval is not None
    adapter = Path(sections["model"].name, "adapter_config.json")
    if sections["sharding"].quantize and lora is None and not adapter.is_file():
        raise UserError(f"{path}: sharding.quantize freezes the weights that it packs, so it needs a lora section.")
    sections["objective"].check(sections["data"])
    rates = (1e-6, 1e-5) if sections["objective"].pairs else (1e-5, 1e-4)
    defaults = {
        "num_train_epochs": 1,
        "learning_rate": rates[lora is not None],
        "warmup_steps": 0.03,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "log_level_replica": "error",
        "log_on_each_node": False,
        "save_total_limit": 2,
        "restore_callback_states_from_checkpoint": True,
        "eval_strategy": "no" if not evaluates else "steps" if values["training"].get("eval_steps") else "epoch",
    }
    if (stopping := values.get("early_stopping")) is not None:
        _refuse_unknown(path, "early_stopping", stopping, _fields(EarlyStoppingConfig))
        stopping = dataclasses.asdict(_validated(path, "early_stopping", EarlyStoppingConfig, stopping))
        defaults |= _for_the_best_model(defaults | values["training"])
    minutes = _validated(path, "save_every_minutes", Positive | None, values.get("save_every_minutes", 30))
    profile = _validated(path, "profile", bool, values.get("profile", False))
    training = defaults | values["training"]
    return Recipe(
        **sections,
        lora=lora,
        training=training,
        save_every_minutes=minutes,
        profile=profile,
        path=path,
        early_stopping=stopping,
    )


def _for_the_best_model(training: dict[str, Any]) -> dict[str, Any]:
    """Defaults under which a run that stops early ends with its best model."""
    saves = training.get("save_strategy", "steps" if training.get("save_steps") else "best")
    keeps = saves != "no" and training["eval_strategy"] != "no"
    return {"metric_for_best_model": "loss", "save_strategy": saves, "load_best_model_at_end": keeps}


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _refuse_unknown(path: Path, section: str, values: dict[str, Any], known: Sequence[str]) -> None:
    for key in values:
        if key not in known:
            elsewhere = [f"{name}.{key}" for name, kind in _SECTIONS.items() if key in _fields(kind)]
            prefix = f"{section}." if section else ""
            advice = nearest(key, known).replace("mean ", f"mean {prefix}") or " See docs/recipes.md for the keys."
            if elsewhere:
                advice = f" Did you mean {elsewhere[0]}?"
            elif ours := equivalent(key):
                advice = f" {ours}"
            if not section and values.keys() & PEERS:
                advice += "\nTo make a recipe of a LLaMA-Factory or Axolotl file, use `hf-fsdp2 import`."
            raise UserError(f"{path}: there is no key {prefix}{key}.{advice}")


def _lower_choices(name: str, section: dict[str, Any]) -> dict[str, Any]:
    choices = ["precision", "quantize", "activation_checkpointing", "train_on", "on_bad_row", "eval_turns"]
    choices += ["name", "loss"] * (name == "objective")
    return {
        key: value.lower() if key in choices and isinstance(value, str) else value for key, value in section.items()
    }


def _validated(path: Path, key: str, kind: Any, value: Any) -> Any:
    config = None if dataclasses.is_dataclass(kind) else ConfigDict(arbitrary_types_allowed=True)
    try:
        return TypeAdapter(kind, config=config).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([key, *map(str, first["loc"][: config is None])])
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        found = "" if place == key and config is None else f" It is {first['input']!r}."
        raise UserError(f"{path}: {place}: {problem}.{found}") from None


def _look_beside(values: dict[str, Any], folder: Path) -> None:
    """An input path that finds nothing in the working directory may be meant from the recipe."""

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return [found(each) for each in value]
        if isinstance(value, dict):
            return {key: found(each) for key, each in value.items()}
        if not isinstance(value, str) or not value or os.path.exists(value) or glob.glob(value, recursive=True):
            return value
        if os.path.exists(folder / value):
            return str(folder / value)
        matches = glob.glob(value, root_dir=folder, recursive=True)
        return os.path.join(glob.escape(str(folder)), value) if matches else value

    def source(value: Any) -> Any:
        if not isinstance(value, dict):
            return [source(each) for each in value] if isinstance(value, list) else found(value)
        # In a folder or a Hub data set, `data_files` and `data_dir` are names inside it.
        key = "path"
        if value.get("path") in FILE_KINDS and value.get("data_files"):
            key = "data_dir" if value.get("data_dir") else "data_files"
        return value | {key: found(value.get(key))}

    def metric(value: Any) -> Any:
        module, colon, function = str(value).rpartition(":")
        file = f"{module.removesuffix('.py')}.py"
        return f"{found(file)}:{function}" if colon and found(file) != file else value

    for place in _PATHS:
        section, key = place.split(".")
        if key in (values.get(section) or {}):
            values[section][key] = source(values[section][key])
    if isinstance(metrics := values["data"].get("metrics"), list | str):
        values["data"]["metrics"] = [metric(each) for each in ([metrics] if isinstance(metrics, str) else metrics)]
