"""The keys of LLaMA-Factory, Axolotl and TRL, in our terms. `import` follows them, and a recipe's errors cite them."""

PEERS = {"model_name_or_path": "LLaMA-Factory", "base_model": "Axolotl"}
"""The key that shows whose file it is."""

RENAMED = {
    **dict.fromkeys(PEERS, "model.name"),
    **dict.fromkeys(("model_revision", "revision_of_model"), "model.revision"),
    **dict.fromkeys(("cutoff_len", "sequence_len", "max_seq_length"), "data.max_length"),
    **dict.fromkeys(("val_size", "val_set_size"), "data.eval"),
    **dict.fromkeys(("default_system", "default_system_message"), "data.system"),
    "image_max_pixels": "data.max_pixels",
    "image_min_pixels": "data.min_pixels",
    "video_maxlen": "data.max_frames",
    **dict.fromkeys(("lora_rank", "lora_r"), "lora.r"),
    **dict.fromkeys(("lora_target", "lora_target_modules"), "lora.target_modules"),
    **dict.fromkeys(("additional_target", "lora_modules_to_save"), "lora.modules_to_save"),
    "lora_target_parameters": "lora.target_parameters",
    "lora_fan_in_fan_out": "lora.fan_in_fan_out",
    "peft_use_dora": "lora.use_dora",
    "peft_use_rslora": "lora.use_rslora",
    "peft_layers_to_transform": "lora.layers_to_transform",
    "peft_layers_pattern": "lora.layers_pattern",
    "torch_compile": "sharding.compile",
    "fp8": "sharding.fp8",
    "num_epochs": "training.num_train_epochs",
    "optimizer": "training.optim",
    "lr_scheduler": "training.lr_scheduler_type",
    "evaluation_strategy": "training.eval_strategy",
    "wandb_name": "training.run_name",
}
"""These mean the same under our name."""

_BATCH = "data.batch_size counts the examples of one step, over all GPUs. data.micro_batch_tokens sets how it is split."
EXPLAINED = {
    **dict.fromkeys(
        ("packing", "neat_packing", "sample_packing", "eval_sample_packing", "padding_free", "pad_to_sequence_len"),
        "Examples are always packed, with no padding. To count the batch in tokens, use data.batch_tokens.",
    ),
    **dict.fromkeys(("gradient_accumulation_steps", "per_device_train_batch_size", "micro_batch_size"), _BATCH),
    "max_samples": "Limit each source in data.train: {path: a.jsonl, max_rows: 1000}.",
    **dict.fromkeys(
        ("interleave_probs", "mix_strategy"), "Weight each source in data.train: {path: a.jsonl, weight: 3}."
    ),
    "warmup_ratio": "training.warmup_steps takes a ratio too: below 1, it is a share of the run.",
    **dict.fromkeys(("dataset", "datasets"), "data.train names the files or Hub data sets."),
    **dict.fromkeys(("eval_dataset", "test_datasets"), "data.eval names the files or Hub data sets."),
    "template": "The model's own chat template is used. A base model needs a Jinja file in model.chat_template.",
    **dict.fromkeys(("train_on_prompt", "train_on_inputs"), "data.train_on: all learns the prompts too."),
    "mask_history": "data.train_on: last_turn learns the last answer alone.",
    **dict.fromkeys(("finetuning_type", "adapter"), "A lora section turns LoRA on. Without one, all weights learn."),
    **dict.fromkeys(("quantization_bit", "load_in_4bit"), "sharding.quantize: nf4 keeps frozen weights in 4 bits."),
    **dict.fromkeys(
        ("flash_attn", "flash_attention", "sdp_attention", "xformers_attention", "attn_implementation"),
        "On a GPU, torch's own flash attention is always used.",
    ),
    **dict.fromkeys(
        ("preprocessing_num_workers", "dataset_processes", "dataset_num_proc"), "Tokenising uses every core."
    ),
    **dict.fromkeys(
        ("overwrite_cache", "dataset_prepared_path"),
        "Tokens are cached by their content, under data.cache_dir.",
    ),
    "overwrite_output_dir": "A second start resumes. For a new run, choose another training.output_dir.",
    "group_by_length": "There is no padding to save, and the ranks are balanced in any case.",
    "plot_loss": "`hf-fsdp2 report` draws the curves.",
}
"""These have no key of the same meaning. Each sentence says what to do in its place."""


def equivalent(key: str) -> str | None:
    """Advice for a user who wrote another trainer's key."""
    return f"Here that is {RENAMED[key]}." if key in RENAMED else EXPLAINED.get(key)
