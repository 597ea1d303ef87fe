"""Which settings a resume compares, and which the ranks compare. One with no mark here is compared by both."""

import dataclasses
from enum import Enum, auto
from typing import Any

from transformers import TrainingArguments

from .data_config import DataConfig
from .early_stopping_config import EarlyStoppingConfig
from .model_config import ModelConfig
from .objective_config import ObjectiveConfig
from .sharding_config import ShardingConfig
from .training_fields import REFUSED, TRANSLATED

SECTIONS: dict[str, Any] = {
    "model": ModelConfig,
    "objective": ObjectiveConfig,
    "data": DataConfig,
    "sharding": ShardingConfig,
    "training": TrainingArguments,
    "early_stopping": EarlyStoppingConfig,
}


class Mark(Enum):
    FIXED = auto()
    """Another value is another run."""
    ADJUSTABLE = auto()
    """A resume may change it if the user names the checkpoint."""
    INDIRECT = auto()
    """A resume compares what it leads to: the examples, the batch or the trained weights."""
    FREE = auto()
    """A resume may change it. The ranks of one job must still agree."""
    PATH = auto()
    """Both compare what is there, and not where it is."""
    LOCAL = auto()
    """It may even differ from rank to rank."""


_MARKED = {
    Mark.ADJUSTABLE: {
        "model": "learning_rates",
        "training": """
            learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps max_steps num_train_epochs optim
            optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm metric_for_best_model
            greater_is_better
        """,
    },
    Mark.INDIRECT: {
        "model": "freeze",
        "data": "columns system train_on max_length min_pixels max_pixels video_fps max_frames batch_size batch_tokens",
        "training": "per_device_train_batch_size gradient_accumulation_steps",
    },
    Mark.FREE: {
        "model": "revision trust_remote_code",
        "data": "micro_batch_tokens on_bad_row eval_generations metrics eval_turns",
        "sharding": "*",
        "early_stopping": "*",
        "training": f"""
            logging_strategy logging_steps logging_first_step logging_nan_inf_filter include_num_input_tokens_seen
            eval_strategy eval_steps eval_delay eval_on_start prediction_loss_only per_device_eval_batch_size
            eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
            save_strategy save_steps save_total_limit save_only_model load_best_model_at_end push_to_hub hub_strategy
            ignore_data_skip restore_callback_states_from_checkpoint tf32 full_determinism use_cpu accelerator_config
            ddp_backend ddp_find_unused_parameters {" ".join([*TRANSLATED, *REFUSED])}
        """,
    },
    Mark.PATH: {"model": "name chat_template tokenizer", "data": "train eval"},
    Mark.LOCAL: {
        "data": "cache_dir",
        "training": """
            output_dir resume_from_checkpoint local_rank ddp_timeout do_train do_eval do_predict
            disable_tqdm log_level log_level_replica log_on_each_node skip_memory_metrics torch_empty_cache_steps
            report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
            hub_token hub_private_repo hub_model_id hub_always_push hub_revision
            dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
            dataloader_multiprocessing_context
        """,
    },
}
MARKS = {
    f"{section}.{name}": mark
    for mark, sections in _MARKED.items()
    for section, names in sections.items()
    for name in names.split()
}


def marked(configs: dict[str, Any], *marks: Mark) -> dict[str, Any]:
    """The values that have one of these marks, by their keys in a recipe. `configs` has an object for each section."""
    return {
        key: getattr(config, field.name)
        for section, config in configs.items()
        if config is not None
        for key, field in _fields(section).items()
        if MARKS.get(key, MARKS.get(f"{section}.*", Mark.FIXED)) in marks
    }


def defaults() -> dict[str, Any]:
    return {
        key: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for section in SECTIONS
        for key, field in _fields(section).items()
        if (field.default, field.default_factory) != (dataclasses.MISSING, dataclasses.MISSING)
    }


def _fields(section: str) -> dict[str, Any]:
    return {f"{section}.{field.name}": field for field in dataclasses.fields(SECTIONS[section])}
