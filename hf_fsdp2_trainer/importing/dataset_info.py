"""LLaMA-Factory's `dataset_info.json`: from a data set's name to a source."""

import glob
import json
import os
from pathlib import Path
from typing import Any, Literal

from ..recipe.constraints import Count
from ..recipe.yaml_file import nearest
from ..runtime.errors import UserError
from . import common
from .common import DataSource
from .draft import PeerKeys

_FILE = "dataset_info.json"
_BESIDE = {name: name for name in ("system", "tools", "images", "videos", "chosen", "rejected")}
_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"} | _BESIDE,
    "sharegpt": {"messages": "messages"} | _BESIDE,
}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "call",
}


class DatasetInfo:
    def __init__(self, keys: PeerKeys, stage: str) -> None:
        self._keys, self._stage = keys, stage
        self._most = keys.take("max_samples", Count)
        keys.became("max_samples", "max_rows")
        folder = keys.take("dataset_dir", str, "data")
        self._path = None if folder == "ONLINE" else self._find(folder)
        self._entries = self._read(self._path) if self._path else {}
        keys.change("dataset_dir", "The recipe names each source itself.")

    def _find(self, folder: str) -> Path:
        if (found := self._keys.draft.find(os.path.join(folder, _FILE), upward=True)) is None:
            self._keys.refuse(
                "dataset_dir",
                f"There is no {folder}/{_FILE} in the working directory, beside the file or above it.\n"
                "Run the command where you run LLaMA-Factory, or set dataset_dir to a folder on this machine.",
            )
        return Path(found)

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        try:
            entries = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{path} can't be read as JSON: {error}.") from None
        if not isinstance(entries, dict):
            raise UserError(f"{path} must be an object that maps each data set's name to its entry.")
        return entries

    def source(self, name: str) -> DataSource:
        values = self._entries.get(name) if self._path else {"hf_hub_url": name}
        if not isinstance(values, dict):
            raise UserError(f'{self._path} has no entry "{name}".{nearest(name, set(self._entries) - {name})}')
        entry = self._keys.within(f"{_FILE}[{name}]", values)
        source = self._place(entry) | {"columns": self._columns(entry)}
        if counts := [count for count in (entry.take("num_samples", Count), self._most) if count]:
            source["max_rows"] = min(counts)
        entry.change("num_samples", "The first rows are taken, not a random sample, and none is repeated.")
        entry.finish({})
        return source

    def _place(self, entry: PeerKeys) -> DataSource:
        if name := entry.take("hf_hub_url", str):
            entry.became("hf_hub_url", "path")
            source = {"path": name, "split": entry.take("split", str, "train")}
            for theirs, ours in {"subset": "name", "folder": "data_dir"}.items():
                if value := entry.take(theirs, str):
                    source[ours] = value
                    entry.became(theirs, ours)
            return source
        if self._path is None or not (name := entry.take("file_name", str)):
            entry.refuse("file_name", "It is missing. Only local files and the Hugging Face Hub (hf_hub_url) are read.")
        entry.became("file_name", "path")
        path = common.local_file(entry, "file_name", str(self._path.parent / name))
        return {"path": os.path.join(glob.escape(path), "*") if os.path.isdir(path) else path}

    def _columns(self, entry: PeerKeys) -> dict[str, str]:
        is_alpaca = entry.take("formatting", Literal["alpaca", "sharegpt", "openai"], "alpaca") == "alpaca"
        entry.became("formatting", "columns")
        if entry.take("ranking", bool, False) != (is_pairs := self._stage == "dpo"):
            entry.refuse("ranking", f"It must be {str(is_pairs).lower()} for the stage {self._stage}.")
        entry.became("ranking", "columns")
        self._check_tags(entry.within("tags", entry.take("tags", dict[str, str], {})))
        given = entry.within("columns", entry.take("columns", dict[str, str | None], {}))
        given.refuse_any({"audios": "Training on audio", "kto_tag": "KTO"})
        columns = {"instruction": "instruction"} if is_alpaca else {"messages": "conversations"}
        for theirs, ours in _COLUMNS["alpaca" if is_alpaca else "sharegpt"].items():
            if name := given.take(theirs, str):
                columns[ours] = name
        given.finish({})
        if self._stage == "pt":
            if not is_alpaca:
                entry.refuse("formatting", "Pretraining reads one column of text. Name it in columns.prompt.")
            return {"text": columns["instruction"]}
        if is_pairs and not is_alpaca:
            columns["prompt"] = columns.pop("messages")
        return columns

    @staticmethod
    def _check_tags(tags: PeerKeys) -> None:
        """The usual names of keys and roles are recognised without being told."""
        common.check_message_keys(tags, "role_tag", role=tags.take("role_tag", str, "from"))
        common.check_message_keys(tags, "content_tag", content=tags.take("content_tag", str, "value"))
        for key, role in _ROLE_TAGS.items():
            if written := tags.take(key, str):
                common.check_role(tags, key, written, role)
        tags.finish({})
