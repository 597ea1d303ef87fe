"""What each field of `TrainingArguments` means under sharding: it takes effect, or it is refused."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_optimizer import _parse_optim_args

from .. import console, ranks
from ..errors import UserError
from ..sharding.config import ShardingConfig
from ..sharding.shard import Compute

AS_STOCK = frozenset(
    """
    output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim
    optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm tf32 torch_empty_cache_steps
    logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter
    include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
    prediction_loss_only eval_on_start save_only_model save_strategy save_steps save_total_limit
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push
    hub_revision load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
    restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu accelerator_config
    dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context ddp_backend ddp_timeout
    ddp_find_unused_parameters skip_memory_metrics do_train do_eval do_predict resume_from_checkpoint local_rank
    """.split()  # noqa: SIM905
)

TRANSLATED = {
    "bf16": "sharding.precision",
    "fsdp": "the sharding section",
    "fsdp_config": "the sharding section",
    "activation_checkpointing": "sharding.activation_checkpointing",
    "activation_checkpointing_kwargs": "sharding.activation_checkpointing",
    "gradient_checkpointing": "sharding.activation_checkpointing",
    "gradient_checkpointing_kwargs": "sharding.activation_checkpointing",
    "torch_compile": "sharding.compile",
    "torch_compile_backend": "sharding.compile",
    "torch_compile_mode": "sharding.compile",
}
"""Followed in Python. A recipe has another home for each."""

_NO_PREDICTIONS = "With `data`, evaluation gives the loss alone. Use `hf-fsdp2 evaluate` to score answers."
_NO_COLLATOR = "With `data` there is no collator. Use data.columns to name the columns."
OWN_DATA_ONLY = {
    "per_device_train_batch_size": "Use data.batch_size, which counts over all ranks.",
    "gradient_accumulation_steps": "Use data.batch_size; data.micro_batch_tokens sets how it is split.",
    "per_device_eval_batch_size": "Use data.micro_batch_tokens.",
    "train_sampling_strategy": "Use data.shuffle. Examples are balanced over the ranks in any case.",
    "length_column_name": _NO_COLLATOR,
    "remove_unused_columns": _NO_COLLATOR,
    "label_names": _NO_COLLATOR,
    "average_tokens_across_devices": "With `data`, the loss is always the mean over the step's labels.",
    "label_smoothing_factor": "It needs whole logits. Pass your own dataset and collator, in Python.",
    "neftune_noise_alpha": "Its noise would depend on the packing. Pass your own dataset and collator, in Python.",
    "eval_do_concat_batches": _NO_PREDICTIONS,
    "eval_use_gather_object": _NO_PREDICTIONS,
    "eval_accumulation_steps": _NO_PREDICTIONS,
    "include_for_metrics": _NO_PREDICTIONS,
    "batch_eval_metrics": _NO_PREDICTIONS,
}
"""As in the stock Trainer with your own dataset and collator, and refused on the tuned path."""

_NO_DDP = "It tunes DDP, which does not run here. Leave it out."
_NO_LIGER = "Liger rewrites the model's code. The loss is chunked already; for fused kernels, use compilation."
REFUSED = {
    "deepspeed": "FSDP2 does the sharding. Leave it out; for ZeRO-Offload, use sharding.cpu_offload.",
    "parallelism_config": "Only data parallelism runs here. For HSDP, use sharding.replicas.",
    "fp16": "There is no loss scaling over shards. Use bf16 (sharding.precision=mixed), or fp32.",
    "fp16_full_eval": "It would cast the shards for good. Evaluation computes as training does.",
    "bf16_full_eval": "It would cast the shards for good. Evaluation computes as training does.",
    "use_liger_kernel": _NO_LIGER,
    "liger_kernel_config": _NO_LIGER,
    "use_cache": "Training builds no cache. Generation uses one, and the saved config keeps its own value.",
    "auto_find_batch_size": "One rank can't retry alone. Use `hf-fsdp2 plan` to find what fits.",
    "optim_target_modules": "Those optimizers need whole matrices. Use LoRA, or optim=adamw_torch_8bit.",
    "enable_jit_checkpoint": "A SIGTERM always saves here, with all ranks agreeing. Leave it out.",
    "save_on_each_node": "Each rank writes only its shards. Put output_dir on storage that all nodes share.",
    "dataloader_in_order": "All ranks must take the same step next. Leave it out.",
    "debug": "It would read shards as if they were whole. Steps that are not finite are reported in any case.",
    "ddp_bucket_cap_mb": _NO_DDP,
    "ddp_broadcast_buffers": _NO_DDP,
    "ddp_static_graph": _NO_DDP,
}
"""Refused unless left at the default, or off."""

# Another name for what we always do.
_FSDP_BUILT_IN = {
    *("version", "cpu_ram_efficient_loading", "sync_module_states", "use_orig_params", "forward_prefetch"),
    *("backward_prefetch", "limit_all_gathers", "state_dict_type", "xla_fsdp_v2", "xla_fsdp_grad_ckpt"),
}


def default_of(name: str) -> Any:
    field = TrainingArguments.__dataclass_fields__[name]
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def _is_set(args: TrainingArguments, name: str) -> bool:
    value, default = getattr(args, name), default_of(name)
    return value != default and bool(value or default)


def check(args: TrainingArguments, *, tuned: bool) -> None:
    for name, reason in (REFUSED | (OWN_DATA_ONLY if tuned else {})).items():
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
    if getattr(args, "predict_with_generate", False):
        raise UserError("predict_with_generate belongs to Seq2SeqTrainer. Call trainer.model.generate() on every rank.")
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
    if tuned and not (args.metric_for_best_model or "loss").endswith("loss"):
        raise UserError(f"metric_for_best_model={args.metric_for_best_model} is never measured. {_NO_PREDICTIONS}")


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


def sharding_for(
    args: TrainingArguments, given: ShardingConfig | None, *, tuned: bool
) -> tuple[ShardingConfig, Compute | None]:
    """The sharding to use and, where `args` alone decide, how the stock Trainer would compute."""
    bf16 = args.mixed_precision == "bf16"
    asker = "TrainingArguments.bf16" if args.bf16 else "The accelerate config's mixed_precision"
    from_fsdp = _from_fsdp_config(args)
    if given is None and not tuned:
        if bf16 and not args.bf16:
            console.warn(f"{asker} makes this run compute in bf16.")
        settings = {"activation_checkpointing": "none", "compile": args.torch_compile} | from_fsdp
        return ShardingConfig(**settings), Compute(torch.bfloat16 if bf16 else None, autocast=bf16)
    if given is not None and any(getattr(given, key) != value for key, value in from_fsdp.items()):
        raise UserError("TrainingArguments.fsdp_config and `sharding` disagree. Keep only `sharding`.")
    sharding = given or ShardingConfig(**from_fsdp)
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
    return dataclasses.replace(sharding, compile=sharding.compile or args.torch_compile), None


def _from_fsdp_config(args: TrainingArguments) -> dict[str, Any]:
    config = args.fsdp_config or {}
    if isinstance(config, str):
        config = json.loads(Path(config).read_text())
    settings: dict[str, Any] = {}
    for long_key, value in config.items():
        key, word = long_key.removeprefix("fsdp_"), str(value).lower()
        if key in ("cpu_offload", "offload_params"):
            settings["cpu_offload"] = word == "true"
        elif key == "activation_checkpointing":
            settings[key] = "full" if word == "true" else "none"
        elif key == "transformer_layer_cls_to_wrap":
            settings["blocks"] = value.split(",") if isinstance(value, str) else list(value)
        elif key in ("reshard_after_forward", "sharding_strategy"):
            settings["reshard_after_forward"] = word in ("true", "full_shard", "hybrid_shard")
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


@contextmanager
def overridden(args: TrainingArguments, **values: Any) -> Iterator[None]:
    """Hide from the stock code what we do ourselves. The user's object is as it was afterwards."""
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        vars(args).update(before)
