"""Every field of `TrainingArguments`: it takes effect, has another home in a recipe, or is refused."""

import dataclasses
from typing import Any

from transformers import TrainingArguments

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

NO_PREDICTIONS = "With `data`, evaluation gives the loss alone. Use `hf-fsdp2 evaluate` to score answers."
_NO_COLLATOR = "With `data` there is no collator. Use data.columns to name the columns."
COLLATED_ONLY = {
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
    "eval_do_concat_batches": NO_PREDICTIONS,
    "eval_use_gather_object": NO_PREDICTIONS,
    "eval_accumulation_steps": NO_PREDICTIONS,
    "include_for_metrics": NO_PREDICTIONS,
    "batch_eval_metrics": NO_PREDICTIONS,
}
"""As in the stock Trainer with your own dataset and collator, and refused on the packed path."""

_NO_DDP = "It tunes DDP, which does not run here. Leave it out."
_NO_LIGER = "Liger rewrites the model's code. The loss is chunked already; for fused kernels, use compilation."
REFUSED = {
    "deepspeed": "FSDP2 does the sharding. Leave it out; for ZeRO-Offload, use sharding.cpu_offload.",
    "parallelism_config": "Use sharding.replicas, context_parallel, tensor_parallel and expert_parallel.",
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


def default_of(name: str) -> Any:
    field = TrainingArguments.__dataclass_fields__[name]
    return field.default_factory() if field.default is dataclasses.MISSING else field.default
