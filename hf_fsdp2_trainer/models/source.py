"""Where a model's files are: from its name to its small files, on every rank."""

import atexit
import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)
from transformers.trainer_utils import suppress_progress_bars

from ..recipe.model_config import ModelConfig
from ..runtime import ranks
from ..runtime.errors import UserError
from .vocabulary import Vocabulary

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "adapter_model.safetensors"]
_OTHER_RUNTIMES = ["onnx/*", "original/*", "openvino/*", "coreml/*", "runs/*", "checkpoint-*/*"]


@dataclass(frozen=True)
class Source:
    """A pretrained model."""

    name: str
    """The Hub id, or the folder as an absolute path."""
    revision: str | None
    """The commit, for a Hub model."""
    folder: Path
    """On rank 0, the config, tokenizer and processor files. Weights are there once they are fetched."""
    trust_remote_code: bool = False
    adapter: Path | None = None
    """A PEFT adapter that goes on top. The other fields then describe its base model."""
    overrides: dict[str, Any] = field(default_factory=dict, hash=False)
    """Of config.json: the recipe's `model.config`."""
    tokenizer: Path | None = None
    """The files of `model.tokenizer`."""
    add_tokens: tuple[str, ...] = ()
    vocabulary: Vocabulary | None = None
    """How the model that was built from this differs from its files, if it does."""

    @property
    def changes_tokenizer(self) -> bool:
        return self.tokenizer is not None or bool(self.add_tokens)


def locate(config: ModelConfig) -> Source:
    """Find the model. Rank 0 asks the Hub, and sends the small files to ranks that can't see them."""
    source = ranks.on_main(lambda: _find(config))
    adapter = source.adapter and _visible(source.adapter, "adapter_config.json")
    return with_settings(replace(source, folder=_visible(source.folder, "config.json"), adapter=adapter), config)


def with_settings(source: Source, config: ModelConfig) -> Source:
    """With what the `model` section changes in the config and the tokenizer."""
    source, name = replace(source, overrides=config.config, add_tokens=tuple(config.add_tokens)), config.tokenizer
    return replace(source, tokenizer=_visible(*ranks.on_main(lambda: _find_tokenizer(name)))) if name else source


def _find_tokenizer(name: str) -> tuple[Path, str]:
    """Its folder, and one of its files."""
    if Path(name).expanduser().is_file():
        raise UserError(f"model.tokenizer: {name} is a file. Name the folder that holds the tokenizer's files.")
    folder, _ = _folder_of(name, None, "model.tokenizer")
    for marker in ("tokenizer_config.json", "tokenizer.json"):
        if (folder / marker).is_file():
            return folder, marker
    raise UserError(f"model.tokenizer: {name} has no tokenizer.\nName a folder that save_pretrained wrote one to.")


def _find(config: ModelConfig) -> Source:
    folder, commit = _folder_of(config.name, config.revision)
    if (folder / "config.json").is_file():
        return Source(config.name if commit else str(folder), commit, folder, config.trust_remote_code)
    if (folder / "adapter_config.json").is_file():
        adapter = json.loads((folder / "adapter_config.json").read_text())
        if not adapter.get("base_model_name_or_path"):
            raise UserError(f"{folder}/adapter_config.json: set base_model_name_or_path to the base model.")
        base = replace(config, name=adapter["base_model_name_or_path"], revision=adapter.get("revision"))
        return replace(_find(base), adapter=folder)
    remedy = "Name a folder that save_pretrained wrote."
    if (folder / "manifest.json").is_file():
        remedy = f"It is a checkpoint. Make a model of it with: hf-fsdp2 export {config.name} OUT"
    raise UserError(f"model.name: {config.name} has no config.json.\n{remedy}")


def _folder_of(name: str, revision: str | None, key: str = "model.name") -> tuple[Path, str | None]:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise UserError(f"model.revision is for models on the Hub, and {name} is a folder. Remove it.")
        return path.absolute(), None
    try:
        with suppress_progress_bars():
            folder = Path(
                snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns=_OTHER_RUNTIMES)
            )
    except GatedRepoError:
        raise UserError(
            f"{key}: {name} is gated.\n"
            f"Accept its licence at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise UserError(f"model.revision: {name} has no branch, tag or commit {revision!r}.") from None
    except HFValidationError:
        raise UserError(f"{key}: there is no folder {name}, and it is not a Hub id (owner/name).") from None
    except (HfHubHTTPError, LocalEntryNotFoundError):
        raise UserError(
            f"{key}: {name} is not a folder, is not in the local cache, and could not be fetched from the "
            "Hub.\nCheck the spelling and the network. For a private or gated model, run `hf auth login`."
        ) from None
    return folder, folder.name


def _visible(folder: Path, marker: str) -> Path:
    seen = (folder / marker).is_file()
    if all(ranks.gather(seen)):
        return folder
    paths = (path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.suffix != ".safetensors")
    files = ranks.on_main(lambda: {path.name: path.read_bytes() for path in paths})
    if seen:
        return folder
    copy = Path(tempfile.mkdtemp(prefix="hf-fsdp2-model-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    for name, content in files.items():
        (copy / name).write_bytes(content)
    return copy


def source_of_loaded(config: Any) -> Source | None:
    return source_at_hand(getattr(config, "name_or_path", ""), getattr(config, "_commit_hash", None))


def source_at_hand(name: str | None, revision: str | None) -> Source | None:
    """A model's files, if they are in a folder or in the local cache. Asks no server."""
    if not name:
        return None
    if (Path(name) / "config.json").is_file():
        return Source(str(Path(name).absolute()), None, Path(name).absolute())
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
    except HFValidationError:
        return None
    return Source(name, Path(cached).parent.name, Path(cached).parent) if isinstance(cached, str) else None
