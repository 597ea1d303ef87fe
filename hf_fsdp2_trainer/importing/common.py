"""What both peers have: the model's name, the batch, the optimizer, and the fields of `TrainingArguments`."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ..data.chat.messages import ROLES
from ..optim.choice import ADAMW, EIGHT_BIT, ON_SHARDS
from ..recipe.constraints import Count, CountOrZero
from ..recipe.other_trainers import EXPLAINED, RENAMED
from ..recipe.training_fields import AS_STOCK, COLLATED_ONLY, REFUSED
from .draft import PeerKeys

DataSource = dict[str, Any]
"""One entry of `data.train` or `data.eval`."""

CAN_DO = "Supervised fine-tuning, pretraining, DPO, SimPO and ORPO can."
_SAME_NAME = {
    "trust_remote_code": "model",
    "video_fps": "data",
    **dict.fromkeys(("lora_alpha", "lora_dropout", "use_dora", "use_rslora"), "lora"),
}
_NOT_CARRIED = {
    **dict.fromkeys(("hub_token", "hf_hub_token"), "A secret stays out of the recipe. Run `hf auth login`."),
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "The command that you run decides."),
    **dict.fromkeys(("local_rank", "ddp_backend", "ddp_find_unused_parameters"), "`hf-fsdp2 train` starts the ranks."),
    **dict.fromkeys(
        ("resume_from_checkpoint", "auto_resume_from_checkpoints"),
        "A second start resumes by itself. Another trainer's checkpoint can't be resumed.",
    ),
    **dict.fromkeys(
        ("enable_liger_kernel", "use_unsloth", "use_unsloth_gc"), "For fused kernels, use sharding.compile."
    ),
    **dict.fromkeys(("gradient_checkpointing_kwargs", "use_reentrant_gc"), "Checkpointing is never reentrant here."),
    **dict.fromkeys(("loraplus_lr_ratio", "loraplus_lr_embedding"), "There is no LoRA+: all adapters share one rate."),
    "predict_with_generate": "Set data.eval_generations and data.metrics, or run `hf-fsdp2 evaluate`.",
    "tf32": "It does nothing in bf16. For an fp32 run, set training.tf32.",
    "ddp_timeout": "Preparing the data needs no long timeout here, and a short one ends a run that hangs.",
    "eval_batch_size": COLLATED_ONLY["per_device_eval_batch_size"],
    "rope_scaling": "Positions are not rescaled. For that, set rope_parameters in model.config.",
}


def model_name(keys: PeerKeys, key: str) -> None:
    """A Hub id as it is, and a folder by its whole path."""
    if (name := keys.take(key, str)) is None:
        keys.refuse(key, "It is empty. Name the model.")
    keys.draft.set("model.name", keys.draft.find(name) or name)
    keys.became(key, "model.name")


def adapter_to_go_on_with(keys: PeerKeys, key: str, name: str) -> None:
    keys.draft.set("model.name", keys.draft.find(name) or name)
    keys.change(key, "It is model.name. Its adapter_config.json names the base model, and gives the LoRA settings.")


def has_vision_tower(name: str) -> bool:
    try:
        return "vision_config" in json.loads(Path(name, "config.json").read_bytes())
    except (OSError, ValueError):  # A Hub id: importing needs no network.
        return False


def local_file(keys: PeerKeys, key: str, name: str) -> str:
    if (found := keys.draft.find(name)) is None:
        keys.change(key, f"{name} was not found. Check its path in the recipe.")
    return found or os.path.abspath(os.path.expanduser(name))


def check_role(keys: PeerKeys, key: str, written: str, role: str) -> None:
    if ROLES.get(written.lower()) != role:
        known = ", ".join(name for name, meant in ROLES.items() if meant == role) or "no name"
        keys.refuse(key, f'"{written}" can\'t be read as that role. In the data, rename it to one of: {known}.')


def check_message_keys(keys: PeerKeys, key: str, *, role: str = "role", content: str = "content") -> None:
    if role not in ("role", "from") or content not in ("content", "value", "text"):
        keys.refuse(key, 'A message needs "role" and "content", or "from" and "value". Rename the keys in the data.')


def stream(keys: PeerKeys, key: str, buffer_key: str) -> None:
    if "max_steps" not in keys.left:
        keys.refuse(key, "A stream has no epochs. Set max_steps.")
    keys.draft.set("data.streaming", True)
    keys.change(key, "It is data.streaming. Sources with no weight take turns, and the run fails if all of them end.")
    if keys.draft.get("data.shuffle") is not False:
        keys.move(buffer_key, Count, to="data.shuffle_buffer")


def hold_out(keys: PeerKeys, key: str) -> None:
    """A fraction of the training rows, or a number of them."""
    size = keys.take(key, float, 0)
    if size <= 0:
        keys.drop(key, "It holds nothing out.")
    elif keys.draft.get("data.eval"):
        keys.drop(key, "The file also names data sets to evaluate on.")
    elif keys.draft.get("data.streaming"):
        keys.drop(key, "Nothing can be held out of a stream. Name a set of its own in data.eval.")
    elif size < 1:
        keys.draft.set("data.eval", size)
        keys.became(key, "data.eval")
    else:
        first = keys.draft.get("data.train")[0]
        split, count = first.get("split", "train"), int(size)
        if not split.isidentifier() or first.get("max_rows", math.inf) <= count:
            keys.refuse(key, f"{count:,} rows can't be taken from the first source, as it is cut. Give a fraction.")
        held = {name: value for name, value in first.items() if name != "weight"}
        keys.draft.set("data.eval", [held | {"max_rows": count}])
        first["split"] = f"{split}[{count}:]"
        if "max_rows" in first:
            first["max_rows"] -= count
        keys.change(key, f"The first {count:,} rows of the first source are held out. A fraction is drawn at random.")


def batch(keys: PeerKeys, key: str, default: int, *, packed: bool) -> None:
    """`key` counts what one GPU takes in one pass: examples or, if `packed`, full rows of tokens."""
    each, passes = keys.take(key, Count, default), keys.take("gradient_accumulation_steps", Count, 1)
    ours, factors, length = "data.batch_size", f"{each} x {passes}", 1
    if packed:
        ours, length = "data.batch_tokens", keys.draft.get("data.max_length")
        factors += f" x {length} tokens"
    keys.draft.set(ours, each * passes * length)
    keys.draft.changed.append(
        f"{key}, gradient_accumulation_steps: {ours} is {factors}, the batch on ONE GPU. It counts over all GPUs "
        "here, so multiply it by the number that you trained on."
    )


def warmup(keys: PeerKeys, default: float) -> None:
    steps, ratio = keys.take("warmup_steps", CountOrZero | float), keys.take("warmup_ratio", float)
    if ratio is not None and not 0 <= ratio < 1:
        keys.refuse("warmup_ratio", f"It must be at least 0 and below 1, and is {ratio}.")
    if steps:
        keys.drop("warmup_ratio", "warmup_steps overrules it.")
    else:
        keys.change("warmup_ratio", EXPLAINED["warmup_ratio"])
    keys.draft.set("training.warmup_steps", steps or ratio or (default if steps is None and ratio is None else 0))


def optimizer(keys: PeerKeys, key: str) -> None:
    name = keys.take(key, str)
    if name in ON_SHARDS:
        keys.draft.set("training.optim", name)
        keys.became(key, "training.optim")
    elif name is not None:
        if "adamw" not in name or any(word in name for word in ("galore", "apollo", "schedule_free", "adopt")):
            keys.refuse(key, f"{name} does not work on sharded weights. Use {', '.join(ON_SHARDS)}.")
        ours = EIGHT_BIT if any(word in name for word in ("8bit", "4bit", "fp8")) else ADAMW[0]
        keys.draft.set("training.optim", ours)
        keys.change(key, f"{name} does not work on sharded weights. {ours} is the nearest that does.")


def precision(keys: PeerKeys) -> None:
    if keys.take("bf16", bool | str) is True:
        keys.draft.set("sharding.precision", "mixed")
        keys.became("bf16", "sharding.precision")
    else:
        keys.change("bf16", "sharding.precision is auto: bf16 on a GPU that has it, else fp32.")
    if keys.is_on("fp16"):
        keys.change("fp16", "There is no fp16 here. The run computes in bf16 on a GPU that has it, else in fp32.")


def sharding(keys: PeerKeys) -> None:
    """Of DeepSpeed's and FSDP's settings only the offload carries over."""
    for key in ("deepspeed", "fsdp", "fsdp_config"):
        value = keys.left.get(key)
        if isinstance(value, str) and (file := keys.draft.find(value, upward=True)):
            try:
                value = json.loads(Path(file).read_bytes())
            except (OSError, ValueError):
                keys.refuse(key, f"{file} can't be read as JSON. Fix it, or remove the key.")
        if _offloads(value):
            keys.draft.set("sharding.cpu_offload", True)
            keys.change(key, "FSDP2 shards everything, as ZeRO-3 does. Its offload is sharding.cpu_offload.")
        else:
            keys.drop(key, "FSDP2 shards everything, as ZeRO-3 does.")


def _offloads(value: Any) -> bool:
    if not isinstance(value, dict):
        return "offload" in str(value)  # a list of options, or the name of a file that is not here
    return any(
        each is True or (isinstance(each, dict) and each.get("device") in ("cpu", "nvme"))
        if "offload" in str(key)
        else isinstance(each, dict) and _offloads(each)
        for key, each in value.items()
    )


def the_rest(keys: PeerKeys, reasons: dict[str, str]) -> None:
    """Carry over what keeps its meaning, and list all else."""
    reasons = COLLATED_ONLY | REFUSED | EXPLAINED | _NOT_CARRIED | reasons
    for key in list(keys.left):
        section = _SAME_NAME.get(key, "training" if key in AS_STOCK else None)
        ours = f"{section}.{key}" if section else RENAMED.get(key)
        if ours is None or key in reasons:
            continue
        if ours.startswith("lora.") and "lora" not in keys.draft.recipe:
            keys.drop(key, "The run makes no new adapter.")
        elif ours.startswith("training.eval_") and not keys.draft.get("data.eval"):
            keys.drop(key, "There is nothing to evaluate on.")
        elif ours == "model.revision" and os.path.isabs(keys.draft.get("model.name")):
            keys.drop(key, "The model is a folder.")
        else:
            keys.move(key, Any, to=ours)
    keys.finish(reasons)
