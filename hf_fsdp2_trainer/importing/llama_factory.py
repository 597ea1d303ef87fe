"""LLaMA-Factory's keys and defaults."""

import re
from typing import Literal

from ..recipe.constraints import Count, Positive
from ..recipe.other_trainers import EXPLAINED, RENAMED
from . import common
from .dataset_info import DatasetInfo
from .draft import PeerKeys

_CANNOT = {
    "use_galore": "GaLore",
    "use_apollo": "APOLLO",
    "use_badam": "BAdam",
    "use_muon": "Muon",
    "use_adam_mini": "Adam-mini",
    "use_llama_pro": "LLaMA Pro",
    "use_dft_loss": "The DFT loss",
    "pissa_init": "PiSSA",
    "shift_attn": "Shifted attention",
    "mixture_of_depths": "Mixture of depths",
    "train_from_scratch": "Training from random weights",
    "dpo_label_smoothing": "DPO with label smoothing",
    "ref_model_adapters": "A reference model with adapters",
    "create_new_adapter": "A second adapter",
}
_REASONS = {
    **dict.fromkeys(("quantization_method", "quantization_type", "double_quantization"), "The only 4-bit kind is NF4."),
    **dict.fromkeys(("video_max_pixels", "video_min_pixels"), "Frames follow data.max_pixels and data.max_length."),
    "resize_vocab": "The embeddings grow by themselves for model.add_tokens.",
    "media_dir": "Images and videos are looked for beside their data file, then in the working directory.",
    "tool_format": "The model's chat template writes the tool calls.",
    "enable_thinking": "A row's chat_template_kwargs sets it.",
}


def translate(keys: PeerKeys) -> None:
    stage = keys.take("stage", str, "sft").lower()
    if stage not in ("sft", "pt", "dpo"):
        keys.refuse("stage", f"{stage} can't be done here. {common.CAN_DO}")
    if keys.left.get("do_train") is False or "dataset" not in keys.left:
        keys.refuse("dataset", "This file does not train: it needs a dataset, and do_train.")
    keys.refuse_any(_CANNOT)
    common.model_name(keys, "model_name_or_path")
    _data(keys, stage)
    _vision(keys)
    base = keys.draft.get("model.name")
    _method(keys)
    if stage == "dpo":
        _preference(keys, base)
    else:
        keys.drop("stage", "Each row's format says whether it is a chat or plain text.")
    _training(keys)
    common.the_rest(keys, _REASONS)


def _data(keys: PeerKeys, stage: str) -> None:
    draft, info = keys.draft, DatasetInfo(keys, stage)
    train = [info.source(name) for name in keys.names("dataset")]
    if not train:
        keys.refuse("dataset", "It names no data set.")
    draft.set("data.train", train)
    keys.became("dataset", "data.train")
    _mix(keys, train)
    tagged = keys.is_on("eval_on_each_dataset")
    keys.became("eval_on_each_dataset", "tag")
    if names := keys.names("eval_dataset"):
        tags = [{"tag": re.sub(r"[^A-Za-z0-9_-]", "_", name)} if tagged else {} for name in names]
        draft.set("data.eval", [info.source(name) | tag for name, tag in zip(names, tags, strict=True)])
        keys.became("eval_dataset", "data.eval")
    keys.move("cutoff_len", Count, 2048)
    for key, (ours, value) in {
        "train_on_prompt": ("data.train_on", "all"),
        "mask_history": ("data.train_on", "last_turn"),
        "disable_shuffling": ("data.shuffle", False),
    }.items():
        if keys.is_on(key):
            draft.set(ours, value)
            keys.became(key, ours)
    if keys.is_on("streaming"):
        common.stream(keys, "streaming", "buffer_size")
    common.hold_out(keys, "val_size")
    packed = keys.take("packing", bool, stage == "pt") | keys.is_on("neat_packing")
    common.batch(keys, "per_device_train_batch_size", 8, packed=packed and stage != "dpo")
    for key in ("packing", "neat_packing"):
        keys.change(key, "Examples are always packed, and attention stays inside each.")


def _mix(keys: PeerKeys, sources: list[common.DataSource]) -> None:
    if keys.take("mix_strategy", str, "concat") == "concat":
        keys.drop("mix_strategy", "Sources with no weight are joined.")
        return
    if isinstance(shares := keys.left.get("interleave_probs", [1] * len(sources)), str):
        shares = shares.split(",")
    keys.left["interleave_probs"] = shares if isinstance(shares, list) else [shares]
    weights = keys.take("interleave_probs", list[Positive])
    if len(weights) != len(sources):
        keys.refuse("interleave_probs", f"It has {len(weights)} numbers for {len(sources)} data sets.")
    for source, weight in zip(sources, weights, strict=True):
        source["weight"] = weight
    keys.became("interleave_probs", "weight")
    keys.change("mix_strategy", "Each source has a weight. An epoch may have another length: `hf-fsdp2 inspect` says.")


def _vision(keys: PeerKeys) -> None:
    draft = keys.draft
    has_media = any(source["columns"].keys() & {"images", "videos"} for source in draft.get("data.train"))
    by_template = re.search("vl|llava", str(keys.left.get("template")))
    if not (has_media or by_template or common.has_vision_tower(draft.get("model.name"))):
        return
    frozen = []
    for part, key in {
        "vision": "freeze_vision_tower",
        "projector": "freeze_multi_modal_projector",
        "language": "freeze_language_model",
    }.items():
        if keys.take(key, bool, part != "language"):
            frozen.append(part)
        elif part != "language" and str(keys.left.get("finetuning_type", "lora")).lower() == "lora":
            keys.change(key, "Adapters go on the language model alone, unless lora.target_modules names other layers.")
        keys.became(key, "model.freeze")
    draft.set("model.freeze", frozen)
    keys.move("image_max_pixels", Count, 768 * 768)


def _method(keys: PeerKeys) -> None:
    draft, method = keys.draft, keys.take("finetuning_type", str, "lora").lower()
    if method not in ("lora", "full"):
        keys.refuse("finetuning_type", f"{method} can't be done here. Use lora or full.")
    keys.change("finetuning_type", EXPLAINED["finetuning_type"])
    if adapters := keys.names("adapter_name_or_path"):
        if len(adapters) > 1:
            keys.refuse("adapter_name_or_path", "Only one adapter can be trained on. Merge the others first.")
        common.adapter_to_go_on_with(keys, "adapter_name_or_path", adapters[0])
    elif method == "lora":
        keys.move("lora_alpha", Count | Positive, 2 * keys.move("lora_rank", Count, 8), to="lora.lora_alpha")
        if keys.left.get("lora_target") in ("all", ["all"]):
            keys.drop("lora_target", "All linear layers of the language model are the default.")
        for key in ("lora_target", "additional_target"):
            if names := keys.names(key):
                draft.set(RENAMED[key], names)
                keys.became(key, RENAMED[key])
    if keys.take("quantization_bit", int) == 4:
        draft.set("sharding.quantize", "nf4")
        keys.became("quantization_bit", "sharding.quantize")
    else:
        keys.drop("quantization_bit", "The base model is not quantised. For 4 bits, set sharding.quantize: nf4.")
    for key in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        if tokens := keys.names(key):
            draft.set("model.add_tokens", [*(draft.get("model.add_tokens") or []), *tokens])
            keys.became(key, "model.add_tokens")


def _preference(keys: PeerKeys, base: str) -> None:
    loss = keys.take("pref_loss", Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"], "sigmoid")
    name = loss if loss in ("orpo", "simpo") else "dpo"
    keys.draft.set("objective.name", name)
    keys.became("stage", "objective.name")
    keys.became("pref_loss", "objective.loss" if name == "dpo" else "objective.name")
    keys.move("pref_beta", float, 0.1, to="objective.beta")
    if keys.left.get("pref_ftx") and name != "orpo":
        keys.move("pref_ftx", float, to="objective.sft_weight")
    if name == "simpo":
        keys.move("simpo_gamma", float, 0.5, to="objective.margin")
    if name == "dpo":
        keys.draft.set("objective.loss", loss)
        if reference := keys.move("ref_model", str, to="objective.reference"):
            keys.draft.set("objective.reference", keys.draft.find(reference) or reference)
        elif keys.draft.get("model.name") != base:
            keys.draft.set("objective.reference", base)
            keys.change(
                "adapter_name_or_path",
                "As in LLaMA-Factory, objective.reference is the base model. Without it, it would have this adapter.",
            )


def _training(keys: PeerKeys) -> None:
    keys.move("output_dir", str, "trainer_output", to="training.output_dir")
    keys.move("learning_rate", float, 5e-5, to="training.learning_rate")
    keys.move("num_train_epochs", float, 3, to="training.num_train_epochs")
    common.warmup(keys, 0)
    common.optimizer(keys, "optim")
    common.precision(keys)
    if keys.is_on("pure_bf16"):
        keys.draft.set("sharding.precision", "bf16")
        keys.became("pure_bf16", "sharding.precision")
    if keys.is_on("disable_gradient_checkpointing"):
        keys.draft.set("sharding.activation_checkpointing", "none")
        keys.became("disable_gradient_checkpointing", "sharding.activation_checkpointing")
    keys.drop("gradient_checkpointing", "sharding.activation_checkpointing is on by default.")
    common.sharding(keys)
    keys.move("early_stopping_steps", Count, to="early_stopping.patience")
