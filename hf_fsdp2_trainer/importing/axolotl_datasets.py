"""An entry of Axolotl's `datasets`, as a source."""

import os
import re
from pathlib import Path
from typing import Any

from ..data.read.files import kind_of_file
from ..recipe.data_config import FILE_KINDS
from . import common
from .common import DataSource
from .draft import PeerKeys

_INSTRUCTIONS = {
    "alpaca": {"instruction": "instruction"},
    "gpteacher": {"instruction": "instruction", "output": "response"},
    "oasst": {"prompt": "INSTRUCTION", "completion": "RESPONSE"},
    "summarizetldr": {"prompt": "article", "completion": "summary"},
}
# By what follows the dot in such as `chatml.intel`.
_PAIRS = {
    "intel": {"prompt": "question"},
    "icr": {"prompt": "input"},
    "argilla": {"prompt": "instruction", "chosen": "chosen_response", "rejected": "rejected_response"},
    **{name: {} for name in ("argilla_chat", "prompt_pairs", "ultra")},
}
_OWN_TEMPLATE = (
    "Rows go through the model's chat template, not Axolotl's prompt. "
    "A base model needs a Jinja file in model.chat_template."
)
_REASONS = {
    **dict.fromkeys(("shards", "shards_idx", "skip"), 'All rows are read. To take a part, use split: "train[:10%]".'),
    **dict.fromkeys(("train_on_eos", "train_on_eot"), "The token that ends each learned turn is always learned."),
    **dict.fromkeys(("chat_template", "conversation"), _OWN_TEMPLATE),
    "chat_template_jinja": "One template serves every source: model.chat_template.",
    "split_thinking": "A <think> block is always read as reasoning.",
}


def source_of(entry: PeerKeys, *, pairs: bool, default_type: str | None) -> DataSource:
    source = _place(entry)
    kind = entry.take("type", str | dict[str, Any], default_type)
    if isinstance(kind, dict):
        columns = _user_defined(entry.within("type", kind), pairs=pairs)
    else:
        columns = _pair_columns(entry, kind) if pairs else _columns(entry, kind)
    _check_messages(entry)
    if weight := entry.take("weight", float):
        source["weight"] = weight
    entry.finish(_REASONS)
    return source | ({"columns": columns} if columns else {})


def _place(entry: PeerKeys) -> DataSource:
    if not (path := entry.take("path", str)):
        entry.refuse("path", "It is missing. Name a file, a folder or a Hub data set.")
    files, kind = entry.take("data_files", str | list[str], []), entry.take("ds_type", str)
    entry.became("ds_type", "path")
    source: DataSource = {"path": path}
    if files:
        source["data_files"] = files = [files] if isinstance(files, str) else files
    if "://" in path:
        source = {"path": kind or "json", "data_files": path}
    elif files and (path in FILE_KINDS or (kind and all(map(entry.draft.find, files)))):
        listed = [name if "://" in name else common.local_file(entry, "data_files", name) for name in files]
        source = {"path": kind or path, "data_files": listed}
    elif entry.draft.find(path) or kind_of_file(Path(path)) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        source["path"] = path = common.local_file(entry, "path", path)
        if kind and os.path.isfile(path) and not kind_of_file(Path(path)):
            source = {"path": kind, "data_files": path}
        if (split := entry.take("split", str, "train")) != "train":
            source["split"] = split
    else:
        source |= {key: value for key in ("name", "revision") if (value := entry.take(key, str))}
        source["split"] = entry.take("split", str, "train")
    return source | ({"split": split} if (split := entry.take("split", str)) else {})


def _fields(entry: PeerKeys, **fields: str) -> dict[str, str]:
    """Our columns, from the keys in which the entry names them."""
    columns = {ours: name for ours, key in fields.items() if (name := entry.take(key, str))}
    for ours in columns:
        entry.became(fields[ours], f"columns.{ours}")
    return columns


def _columns(entry: PeerKeys, kind: str | None) -> dict[str, str]:
    if kind in _INSTRUCTIONS:
        entry.change("type", _OWN_TEMPLATE)
        return dict(_INSTRUCTIONS[kind])
    if kind not in (None, "completion", "pretrain", "chat_template", "sharegpt"):
        known = ", ".join(("chat_template", "sharegpt", *_INSTRUCTIONS, "completion"))
        entry.refuse("type", f"{kind} can't be read here. These can: {known}, named fields, and tokenised rows.")
    entry.became("type", "columns")
    if kind in ("completion", "pretrain"):
        return {"text": "text"} | _fields(entry, text="field") | _fields(entry, text="text_column")
    return _fields(entry, messages="field_messages", tools="field_tools")


def _pair_columns(entry: PeerKeys, kind: str | None) -> dict[str, str]:
    family, _, layout = (kind or "").partition(".")
    columns = {"chosen": "chosen", "rejected": "rejected"}
    if family == "chat_template":
        columns |= {"prompt": "messages"} if layout in ("", "default") else {}
    elif family in ("chatml", "llama3") and (layout or "argilla") in _PAIRS:
        columns |= _PAIRS[layout or "argilla"]
    elif kind is not None:
        entry.refuse("type", f"{kind} can't be read here. Name the columns in field_prompt, _chosen and _rejected.")
    entry.change("type", _OWN_TEMPLATE)
    return columns | _fields(entry, prompt="field_messages", chosen="field_chosen", rejected="field_rejected")


def _user_defined(kind: PeerKeys, *, pairs: bool) -> dict[str, str]:
    if pairs:
        columns = _fields(kind, prompt="field_prompt", chosen="field_chosen", rejected="field_rejected")
    else:
        columns = _fields(kind, instruction="field_instruction", input="field_input", output="field_output")
    columns |= _fields(kind, system="field_system")
    if system := kind.take("system_prompt", str):
        if kind.draft.get("data.system") not in (None, system):
            kind.refuse("system_prompt", 'One system prompt serves every source. Give the rows a "system" column.')
        kind.draft.set("data.system", system)
        kind.change("system_prompt", "It is data.system, which goes to the rows of every source that have none.")
    kind.finish({key: _OWN_TEMPLATE for key in kind.left if key.endswith("format")})
    return columns


def _check_messages(entry: PeerKeys) -> None:
    """The usual names of keys and roles are recognised without being told."""
    entry.refuse_any({"message_field_training_detail": "Learning a part of a turn", "drop_system_message": "That"})
    mapped = entry.take("message_property_mappings", dict[str, str], {})
    common.check_message_keys(
        entry, "message_property_mappings", **{k: mapped[k] for k in mapped.keys() & {"role", "content"}}
    )
    common.check_message_keys(entry, "message_field_role", role=entry.take("message_field_role", str, "role"))
    common.check_message_keys(entry, "message_field_content", content=entry.take("message_field_content", str, "text"))
    for role, names in entry.take("roles", dict[str, list[str]], {}).items():
        for name in names:
            common.check_role(entry, "roles", name, {"input": "user", "output": "assistant"}.get(role, role))
    if any(role not in ("assistant", "gpt", "model") for role in entry.take("roles_to_train", list[str], [])):
        entry.refuse("roles_to_train", "The assistant's turns are learned, or with train_on_inputs all of them.")
    if entry.take("message_field_training", str, "train") not in ("train", "training", "weight"):
        entry.refuse("message_field_training", 'In the data, rename that key to "weight".')
    for key in ("message_property_mappings", "message_field_role", "message_field_content", "message_field_training"):
        entry.drop(key, "These names are recognised without it.")
    entry.drop("roles", "These names are recognised without it.")
    entry.drop("roles_to_train", "The assistant's turns are learned by default.")
