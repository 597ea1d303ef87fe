"""What each field of `TrainingArguments` means under sharding: it takes effect, or it is refused."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate.utils.constants import FSDP_SHARDING_STRATEGY
from torch.utils.data import DataLoader
from transformers import TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_optimizer import _parse_optim_args

from ..parallel.fsdp import Compute
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig
from ..recipe.training_fields import COLLATED_ONLY, REFUSED, default_of
from ..runtime import console, ranks
from ..runtime.errors import UserError

# Another name for what we always do.
_FSDP_BUILT_IN = {
    *("version", "cpu_ram_efficient_loading", "sync_module_states", "use_orig_params", "forward_prefetch"),
    *("backward_prefetch", "limit_all_gathers", "state_dict_type", "xla_fsdp_v2", "xla_fsdp_grad_ckpt"),
}
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0", "none"), False)
_STRATEGIES = {word: "full_shard" if on else "shard_grad_op" for word, on in _SWITCH.items()} | {
    word: name.lower() for number, name in enumerate(FSDP_SHARDING_STRATEGY, 1) for word in (name.lower(), str(number))
}

T = TypeVar("T")


def _is_set(args: TrainingArguments, name: str) -> bool:
    value, default = getattr(args, name), default_of(name)
    return value != default and bool(value or default)


def check(args: TrainingArguments, *, packed: bool, seq2seq: bool = False) -> None:
    for name, reason in (REFUSED | (COLLATED_ONLY if packed else {})).items():
        if _is_set(args, name):
            raise UserError(f"TrainingArguments.{name} can't be used. {reason}")
    if args.train_sampling_strategy == "batch_rebalance":
        raise UserError(
            "TrainingArguments.train_sampling_strategy=batch_rebalance makes the batches depend on the number "
            "of ranks. Pass data=DataConfig(...), which balances them and does not."
        )
    config = args.accelerator_config
    if config.split_batches or config.dispatch_batches or not config.use_seedable_sampler:
        raise UserError(
            "TrainingArguments.accelerator_config: split_batches, dispatch_batches and use_seedable_sampler "
            "can't be changed. Each rank reads its own per_device_train_batch_size rows of one seeded order."
        )
    if getattr(args, "predict_with_generate", False) and (packed or not seq2seq):
        remedy = "Use data.eval_generations." if packed else "Import Seq2SeqTrainer from hf_fsdp2_trainer."
        raise UserError(f"predict_with_generate is for Seq2SeqTrainer with your own dataset and collator. {remedy}")
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) != args.world_size:
        raise UserError(
            f"{launched} processes were started, but each believes that it is one of {args.world_size}.\n"
            "With no GPU, pass TrainingArguments(use_cpu=True) or set ACCELERATE_USE_CPU=true."
        )
    if args.n_gpu > 1:
        raise UserError(
            f"One process sees {args.n_gpu} GPUs, and sharding needs a process for each.\n"
            f"Start it with `torchrun --nproc-per-node {args.n_gpu}`, or pick one with CUDA_VISIBLE_DEVICES."
        )
    check_trackers(args.report_to)
    _check_values(args)
    _check_numbers(args)
    if packed:
        check_length(args)


def _check_values(args: TrainingArguments) -> None:
    """Have each library look at its settings now. It would otherwise wait until the weights are loaded."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    trials: dict[str, Callable[[], Any]] = {
        "learning_rate, weight_decay or adam_*": lambda: torch.optim.AdamW(
            [torch.zeros(1)],
            args.learning_rate,
            (args.adam_beta1, args.adam_beta2),
            args.adam_epsilon,
            args.weight_decay,
        ),
        "optim_args": lambda: _parse_optim_args(args.optim_args),
        "lr_scheduler_kwargs": lambda: get_scheduler(
            args.lr_scheduler_type, optimizer, 1, 1_000_000, dict(args.lr_scheduler_kwargs or {})
        ),
        "seed": lambda: np.random.RandomState(args.seed),
        "dataloader_*": lambda: DataLoader(
            [],  # type: ignore[arg-type]
            num_workers=args.dataloader_num_workers,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        ),
    }
    for names, trial in trials.items():
        try:
            trial()
        except (TypeError, ValueError) as error:
            raise UserError(f"TrainingArguments.{names} can't be used as given: {error}") from None


def _check_numbers(args: TrainingArguments) -> None:
    """What the libraries take, although it means nothing."""
    counts = ["learning_rate", "weight_decay", "adam_epsilon", "warmup_steps", "eval_delay"]
    counts += [f"{kind}_steps" for kind in ("logging", "eval", "save") if getattr(args, f"{kind}_strategy") == "steps"]
    for name in counts:
        if not 0 <= (getattr(args, name) or 0) < math.inf:
            raise UserError(f"TrainingArguments.{name} is {getattr(args, name)}. Give a finite number, not below 0.")
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if getattr(args, name) < 1:
            raise UserError(f"TrainingArguments.{name} is {getattr(args, name)}. Give 1 or more.")
    if math.isnan(args.max_grad_norm or 0):
        raise UserError("TrainingArguments.max_grad_norm is nan. Give a number, or 0 for no clipping.")


def check_length(args: TrainingArguments) -> None:
    """For training alone: a script that only evaluates may leave these at anything."""
    if not (args.max_steps == -1 or 1 <= args.max_steps < math.inf):
        raise UserError(
            f"TrainingArguments.max_steps is {args.max_steps}. Give 1 or more, or -1 to go by num_train_epochs."
        )
    if args.max_steps == -1 and not 0 < args.num_train_epochs < math.inf:
        raise UserError(
            f"TrainingArguments.num_train_epochs is {args.num_train_epochs}. Give a finite number above 0, "
            "or set max_steps in its place."
        )


def agree_on_output_dir(args: TrainingArguments) -> None:
    """A name made from the time differs by rank, which the stock Trainer, where rank 0 writes all, never notices."""
    first = ranks.on_main(lambda: args.output_dir)
    if any(ranks.gather(args.output_dir != first)):
        if args.save_strategy != "no":
            raise UserError(
                f"output_dir is {first} on rank 0 and something else on another rank. Every rank writes its part "
                "of a checkpoint.\nName one folder on a shared file system."
            )
        args.output_dir = first

    def make() -> None:
        try:
            os.makedirs(first, exist_ok=True)
        except OSError as error:
            raise UserError(f"output_dir: the folder {first} can't be made: {error.strerror}. Name another.") from None

    ranks.on_main(make)


def check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise UserError(f"report_to: there is no tracker {name!r}. Use {', '.join(INTEGRATION_TO_CALLBACK)}.")
        if name not in get_available_reporting_integrations():
            raise UserError(f"report_to: {name} is not installed, or is turned off. Run `pip install {name}`.")


def check_launcher() -> None:
    """`accelerate launch` hands its config file down in the environment, also a file left over from other work."""

    def value(name: str) -> str:
        return os.environ.get(f"ACCELERATE_{name}", "").lower()

    asked = {
        "DeepSpeed": value("USE_DEEPSPEED") == "true",
        "its own FSDP": value("USE_FSDP") == "true",
        "Megatron-LM": value("USE_MEGATRON_LM") == "true",
        "a parallelism_config": value("USE_PARALLELISM_CONFIG") == "true",
        f"mixed_precision: {value('MIXED_PRECISION')}": value("MIXED_PRECISION") not in ("", "no", "bf16"),
        f"dynamo_backend: {value('DYNAMO_BACKEND')}": value("DYNAMO_BACKEND") not in ("", "no"),
        "gradient_accumulation_steps": value("GRADIENT_ACCUMULATION_STEPS") not in ("", "1", "auto"),
    }
    for what, on in asked.items():
        if on:
            raise UserError(
                f"The accelerate config asks for {what}, but sharding and precision are set in the recipe or the "
                "trainer's arguments.\nLaunch with a plain config: --config_file configs/accelerate/one-node.yaml"
            )


def model_section(model: Any) -> ModelConfig:
    """For the trainer's `model`. One that is built already has the defaults."""
    if isinstance(model, ModelConfig):
        return model
    return ModelConfig(os.fspath(model) if isinstance(model, str | os.PathLike) else "a model object")


def sharding_for(
    args: TrainingArguments, asked: ShardingConfig | None, *, packed: bool
) -> tuple[ShardingConfig, Compute | None]:
    """The sharding to use and, where `args` alone decide, how the stock Trainer would compute."""
    bf16 = args.mixed_precision == "bf16"
    asker = "TrainingArguments.bf16" if args.bf16 else "The accelerate config's mixed_precision"
    from_fsdp = _from_fsdp_config(args)
    if asked is not None and asked.group_size > 1 and not packed:
        raise UserError(
            f"sharding.{asked.group_key} cuts rows that are packed here, and can't cut the batches of your own "
            "dataset and collator.\nPass raw rows and data=DataConfig(), or set it to 1."
        )
    if asked is None and not packed:
        if bf16 and not args.bf16:
            console.warn(f"{asker} makes this run compute in bf16.")
        settings = {"activation_checkpointing": "none", "compile": args.torch_compile} | from_fsdp
        return ShardingConfig(**settings), Compute(torch.bfloat16 if bf16 else None, autocast=bf16)
    if asked is not None and any(getattr(asked, key) != value for key, value in from_fsdp.items()):
        raise UserError("TrainingArguments.fsdp_config and `sharding` disagree. Keep only `sharding`.")
    sharding = asked or ShardingConfig(**from_fsdp)
    if bf16 and sharding.precision == "fp32":
        raise UserError(f"{asker} asks for bf16, and sharding.precision for fp32. Keep only sharding.precision.")
    if bf16 and sharding.precision == "auto":
        sharding = dataclasses.replace(sharding, precision="mixed")
        if not args.bf16:
            console.warn(f"{asker} sets sharding.precision to mixed.")
    options = set(args.activation_checkpointing_kwargs or {}) - {"use_reentrant"}
    if args.activation_checkpointing and (options or sharding.activation_checkpointing == "none"):
        raise UserError(
            "TrainingArguments.activation_checkpointing and `sharding` disagree. "
            "Keep only sharding.activation_checkpointing."
        )
    return dataclasses.replace(sharding, compile=args.torch_compile or sharding.compile), None


def _from_fsdp_config(args: TrainingArguments) -> dict[str, Any]:
    config = args.fsdp_config or {}
    if isinstance(config, str):
        config = json.loads(Path(config).read_text())
    settings: dict[str, Any] = {}
    for long_key, value in config.items():
        key, word = long_key.removeprefix("fsdp_"), str(value).lower()
        if key in ("cpu_offload", "offload_params"):
            settings["cpu_offload"] = _choice(long_key, word, _SWITCH)
        elif key == "activation_checkpointing":
            settings[key] = "full" if _choice(long_key, word, _SWITCH) else "none"
        elif key == "transformer_layer_cls_to_wrap":
            settings["blocks"] = value.split(",") if isinstance(value, str) else list(value)
        elif key in ("reshard_after_forward", "sharding_strategy"):
            word = _choice(long_key, word, _STRATEGIES)
            settings["reshard_after_forward"] = word in ("full_shard", "hybrid_shard")
            if word.startswith("hybrid"):
                settings["replicas"] = args.world_size // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            elif word == "no_shard":
                settings["replicas"] = args.world_size
        elif not (key in _FSDP_BUILT_IN or word in ("false", "0", "transformer_based_wrap")):
            raise UserError(
                f"TrainingArguments.fsdp_config[{long_key!r}]={value!r} can't be used. Each block of the model "
                "is a unit; name the blocks' classes in transformer_layer_cls_to_wrap if they are not found."
            )
    return settings


def _choice(key: str, word: str, meanings: dict[str, T]) -> T:
    if word not in meanings:
        raise UserError(f"TrainingArguments.fsdp_config[{key!r}] is {word}. Use one of {', '.join(meanings)}.")
    return meanings[word]


@contextmanager
def overridden(args: Any, **values: Any) -> Iterator[None]:
    """Hide from the stock code what we do ourselves. The user's object is as it was afterwards."""
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)


@contextmanager
def hidden_from_stock(args: TrainingArguments, model: Any) -> Iterator[None]:
    """The stock constructor would shard, compile, and turn off `use_cache` in the config that is saved."""
    config = getattr(getattr(model, "config", None), "__dict__", {})
    own = {key: value for key, value in config.items() if key == "use_cache"}
    with overridden(args, fsdp=None, fsdp_plugin_args=None, torch_compile_backend="no"):
        yield
    config.pop("use_cache", None)
    config.update(own)
