"""Axolotl's keys and defaults."""

from typing import Any

from ..recipe.constraints import Count, CountOrZero, Positive
from ..recipe.other_trainers import EXPLAINED
from . import common
from .axolotl_datasets import source_of
from .draft import PeerKeys

_CANNOT = {
    "reward_model": "Training a reward model",
    "process_reward_model": "Training a reward model",
    "unfrozen_parameters": "Training weights that are chosen by name",
    "gptq": "Training on a GPTQ model",
    "qat": "Quantisation-aware training",
    "relora": "ReLoRA",
    "relora_steps": "ReLoRA",
    "lisa_n_layers": "LISA",
    "kd_trainer": "Distillation",
    "peft": "LoftQ or another quantisation backend",
    "peft_layer_replication": "Replicating layers",
    "dpo_label_smoothing": "DPO with label smoothing",
    "added_tokens_overrides": "Renaming tokens",
    "reinit_weights": "Training from random weights",
}
_ONE_GPU = "For the batch, so many GPUs count as one."
_GROUPS = {
    "sequence_parallel_degree": "sharding.context_parallel",
    "context_parallel_size": "sharding.context_parallel",
    "tensor_parallel_size": "sharding.tensor_parallel",
}
_REASONS = {
    **dict.fromkeys(("model_type", "tokenizer_type", "processor_type"), "The model's files say which class it is."),
    **dict.fromkeys(("wandb_entity", "wandb_mode", "wandb_watch", "wandb_log_model"), "Set W&B's own variable."),
    **dict.fromkeys(("loss_watchdog_threshold", "loss_watchdog_patience"), "Steps that are not finite end a run."),
    "chat_template": "The model's own chat template is used. A base model needs a Jinja file in model.chat_template.",
    "plugins": "Plugins do not run here. The loss is chunked already; for fused kernels, use sharding.compile.",
    "load_in_8bit": "The base model is not quantised. For 4 bits, set sharding.quantize: nf4.",
    "save_safetensors": "Weights are always saved as safetensors.",
    "evals_per_epoch": "There is nothing to evaluate on.",
    "strict": "An unknown key in a recipe is always an error.",
}
_ENDS = ("embed_tokens", "lm_head")
_TRACKERS = {"use_tensorboard": "tensorboard", "use_mlflow": "mlflow", "use_comet": "comet_ml", "use_wandb": "wandb"}


def translate(keys: PeerKeys) -> None:
    method = keys.take("rl", str, "").lower() or None
    if method not in (None, "dpo", "ipo", "orpo", "simpo"):
        keys.refuse("rl", f"{method} can't be done here. {common.CAN_DO}")
    keys.refuse_any(_CANNOT)
    _model(keys)
    _data(keys, pairs=method is not None)
    _adapter(keys)
    if method is not None:
        _preference(keys, method)
    _schedule(keys)
    _intervals(keys)
    _memory(keys)
    _outputs(keys)
    common.the_rest(keys, _REASONS)


def _model(keys: PeerKeys) -> None:
    draft = keys.draft
    common.model_name(keys, "base_model")
    keys.move("overrides_of_model_config", dict[str, Any], to="model.config")
    if tokenizer := keys.take("tokenizer_config", str):
        draft.set("model.tokenizer", draft.find(tokenizer) or tokenizer)
        keys.became("tokenizer_config", "model.tokenizer")
    if template := keys.take("chat_template_jinja", str):
        if "{" in template:
            keys.refuse("chat_template_jinja", "A recipe names a template's file. Save it as one, and give its path.")
        draft.set("model.chat_template", common.local_file(keys, "chat_template_jinja", template))
        keys.became("chat_template_jinja", "model.chat_template")
        keys.drop("chat_template", "model.chat_template names the template.")
    special = keys.within("special_tokens", keys.take("special_tokens", dict[str, Any], {}))
    if tokens := keys.take("tokens", list[str], []) + special.take("additional_special_tokens", list[str], []):
        draft.set("model.add_tokens", tokens)
        keys.became("tokens", "model.add_tokens")
        special.became("additional_special_tokens", "model.add_tokens")
    special.drop("pad_token", "Nothing is padded.")
    special.finish(dict.fromkeys(special.left, "The tokenizer keeps its own. The chat template says how a turn ends."))
    if size := keys.take("image_size", Count | tuple[Count, Count]):
        draft.set("data.max_pixels", size**2 if isinstance(size, int) else size[0] * size[1])
        keys.change("image_size", "It is data.max_pixels, which limits an image's area and keeps its shape.")
    if keys.is_on("freeze_mm_modules"):
        draft.set("model.freeze", ["vision", "projector"])
        keys.became("freeze_mm_modules", "model.freeze")


def _data(keys: PeerKeys, *, pairs: bool) -> None:
    draft, pretrains = keys.draft, "pretraining_dataset" in keys.left
    train = "pretraining_dataset" if pretrains else "datasets"
    if train not in keys.left:
        keys.refuse("datasets", "This file does not train: it names no data set.")
    for key, ours in {train: "data.train", "test_datasets": "data.eval"}.items():
        listed = keys.take(key, list[dict[str, Any]] | str, [])
        if entries := [{"path": listed}] if isinstance(listed, str) else listed:
            usual = "pretrain" if key == "pretraining_dataset" else None
            each = (keys.within(f"{key}[{index}]", entry) for index, entry in enumerate(entries))
            draft.set(ours, [source_of(entry, pairs=pairs, default_type=usual) for entry in each])
            keys.became(key, ours)
    if keys.is_on("streaming") or pretrains:
        common.stream(keys, train if pretrains else "streaming", "streaming_multipack_buffer_size")
    common.hold_out(keys, "val_set_size")
    draft.set("data.max_length", keys.take("sequence_len", Count, 512))
    keys.change("sequence_len", "It is data.max_length. A longer chat is cut short, not left out.")
    if keys.is_on("train_on_inputs"):
        draft.set("data.train_on", "all")
        keys.became("train_on_inputs", "data.train_on")
    packed = keys.is_on("sample_packing")
    keys.change("sample_packing", "Examples are always packed, and attention stays inside each.")
    if total := keys.take("batch_size", Count):
        keys.left["gradient_accumulation_steps"] = max(total // (each := keys.take("micro_batch_size", Count, 1)), 1)
        keys.left["micro_batch_size"] = each
        keys.change("batch_size", "It gives gradient_accumulation_steps, as in Axolotl.")
    common.batch(keys, "micro_batch_size", 1, packed=packed and not pairs)


def _adapter(keys: PeerKeys) -> None:
    adapter = keys.take("adapter", str, "").lower() or None
    if adapter not in (None, "lora", "qlora"):
        keys.refuse("adapter", f"{adapter} can't be done here. Use lora or qlora, or leave it out.")
    keys.change("adapter", EXPLAINED["adapter"])
    if keys.is_on("load_in_4bit") or adapter == "qlora":
        keys.draft.set("sharding.quantize", "nf4")
        keys.became("load_in_4bit", "sharding.quantize")
    if folder := keys.take("lora_model_dir", str):
        common.adapter_to_go_on_with(keys, "lora_model_dir", folder)
    elif adapter:
        keys.move("lora_r", Count, 8)
        if keys.left.get("peft_init_lora_weights", True) not in (True, "gaussian", "orthogonal"):
            keys.refuse("peft_init_lora_weights", "It reads whole base weights, which no rank holds. Remove the key.")
        keys.move("peft_init_lora_weights", bool | str, to="lora.init_lora_weights")
        if keys.is_on("lora_target_linear"):
            keys.drop("lora_target_linear", "All linear layers of the language model are the default.")
            if ends := [name for name in keys.names("lora_target_modules") if name.endswith(_ENDS)]:
                lost = " or ".join(ends)
                keys.change("lora_target_modules", f"There is no adapter on {lost}. To train it, use modules_to_save.")
            else:
                keys.drop("lora_target_modules", "All linear layers of the language model are the default.")


def _preference(keys: PeerKeys, method: str) -> None:
    name = "dpo" if method == "ipo" else method
    keys.draft.set("objective.name", name)
    keys.became("rl", "objective.name")
    keys.draft.set("objective.beta", 0.1)
    for key in ("dpo_beta", "rl_beta", *["orpo_alpha"] * (name == "orpo")):
        keys.move(key, float, to="objective.beta")
    if name == "simpo":
        keys.move("simpo_gamma", float, 0.5, to="objective.margin")
        keys.move("cpo_alpha", float, 1.0, to="objective.sft_weight")
    if name == "dpo":
        keys.move("rpo_alpha", float, to="objective.sft_weight")
        losses = keys.names("dpo_loss_type") or ["ipo" if method == "ipo" else "sigmoid"]
        if len(losses) > 1:
            keys.refuse("dpo_loss_type", "Only one loss can be used: sigmoid, hinge or ipo.")
        keys.draft.set("objective.loss", losses[0])
        keys.became("dpo_loss_type", "objective.loss")


def _schedule(keys: PeerKeys) -> None:
    draft = keys.draft
    keys.move("learning_rate", float, to="training.learning_rate")
    keys.move("num_epochs", Count | Positive, 1)
    common.warmup(keys, 0.03)
    common.optimizer(keys, "optimizer")
    schedule = keys.move("lr_scheduler", str, "cosine")
    if schedule in ("one_cycle", "rex", "log_sweep"):
        keys.refuse("lr_scheduler", f"{schedule} is Axolotl's own. Use one of transformers', such as cosine.")
    if schedule == "cosine" and (least := keys.take("cosine_min_lr_ratio", float)) is not None:
        draft.set("training.lr_scheduler_type", "cosine_with_min_lr")
        draft.set("training.lr_scheduler_kwargs", {"min_lr_rate": least})
        keys.became("cosine_min_lr_ratio", "training.lr_scheduler_kwargs")
    if rate := keys.take("embedding_lr", float):
        draft.set("model.learning_rates", {"embeddings": rate})
        keys.became("embedding_lr", "model.learning_rates")
    if isinstance(options := keys.left.get("optim_args"), dict):
        keys.left["optim_args"] = ",".join(f"{key}={value}" for key, value in options.items())


def _intervals(keys: PeerKeys) -> None:
    """Axolotl counts evaluations and saves by the epoch. `TrainingArguments` takes a share of the run."""
    draft = keys.draft
    draft.set("training.save_strategy", "epoch")
    for kind in ("save", "eval")[: 2 if draft.get("data.eval") else 1]:
        key = f"{kind}s_per_epoch"
        if (times := keys.take(key, CountOrZero, 1)) > 1:
            draft.set(f"training.{kind}_steps", min(1 / (times * draft.get("training.num_train_epochs")), 0.999))
        keys.became(key, f"training.{kind}_{'steps' if times > 1 else 'strategy'}")
        keys.move(f"{kind}_steps", Count | float, to=f"training.{kind}_steps")
        if draft.get(f"training.{kind}_steps"):
            draft.set(f"training.{kind}_strategy", "steps")
    if keys.move("early_stopping_patience", Count, to="early_stopping.patience"):
        draft.set("training.load_best_model_at_end", True)


def _memory(keys: PeerKeys) -> None:
    common.precision(keys)
    common.sharding(keys)
    if (checkpointing := keys.take("gradient_checkpointing", bool | str)) is not None:
        keys.draft.set("sharding.activation_checkpointing", "full" if checkpointing else "none")
        keys.became("gradient_checkpointing", "sharding.activation_checkpointing")
    if keys.take("activation_offloading", bool | str) or isinstance(checkpointing, str):
        keys.draft.set("sharding.activation_offload", True)
    keys.became("activation_offloading", "sharding.activation_offload")
    for key, ours in _GROUPS.items():
        if keys.move(key, Count, to=ours) not in (None, 1):
            keys.change(key, _ONE_GPU)
    if (compiled := keys.take("torch_compile", bool | str)) in (True, "auto"):
        keys.draft.set("sharding.compile", compiled)
        keys.became("torch_compile", "sharding.compile")
    else:
        keys.drop("torch_compile", "Nothing is compiled unless sharding.compile is set.")


def _outputs(keys: PeerKeys) -> None:
    draft = keys.draft
    keys.move("output_dir", str, "model-out", to="training.output_dir")
    used = [key for key in _TRACKERS if keys.is_on(key) or (key == "use_wandb" and "wandb_project" in keys.left)]
    if used:
        draft.set("training.report_to", [_TRACKERS[key] for key in used])
    for key in used:
        keys.became(key, "training.report_to")
    keys.change("wandb_project", "training.report_to has wandb. Put the project's name in the variable WANDB_PROJECT.")
    if keys.move("hub_model_id", str, to="training.hub_model_id"):
        draft.set("training.push_to_hub", True)
        draft.set("training.hub_private_repo", True)
        keys.change("hub_model_id", "As in Axolotl, it turns on training.push_to_hub, to a private repository.")
