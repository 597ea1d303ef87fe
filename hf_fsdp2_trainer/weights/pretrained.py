"""A pretrained model's weight files."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from ..models.quantisation import settings_in
from ..models.source import Source
from ..runtime.errors import UserError
from .dequantise import dequantised
from .stored import Stored, as_bytes, held, open_safetensors

# In order of preference. Many repositories hold the same weights in several of these, and in others.
_ENTRIES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def _listed(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    try:
        return sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{entry} is not a weight index. Copy or download the model again.") from None


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights; some may be missing."""
    entry = next((folder / name for name in _ENTRIES if (folder / name).is_file()), None)
    return [folder / name for name in _listed(entry)] if entry else []


def complete_files(folder: Path) -> list[Path]:
    """The same if all are there, else nothing."""
    files = weight_files(folder)
    return files if all(file.is_file() for file in files) else []


def fetch_weights(source: Source) -> None:
    """Have one copy of the weights in `source.folder`. No collective."""
    if not complete_files(source.folder) and not Path(source.name).is_dir():
        try:
            _download(source)
        except OSError as error:
            raise UserError(f"the weights of {source.name} can't be downloaded: {error}") from None
    files = weight_files(source.folder)
    if not files:
        raise UserError(f"{source.name} has no weights: found none of {', '.join(_ENTRIES)}.")
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing, but the weight index lists it. Copy or download it again.")


def _download(source: Source) -> None:
    for name in _ENTRIES:
        try:
            entry = Path(hf_hub_download(source.name, name, revision=source.revision))
        except EntryNotFoundError:
            continue
        if entry.suffix == ".json":
            snapshot_download(source.name, revision=source.revision, allow_patterns=_listed(entry))
        return


def open_file(path: Path) -> dict[str, Stored]:
    if path.suffix == ".safetensors":
        return open_safetensors(path)[0]
    try:
        # Only the format from before PyTorch 1.6 can't be mapped.
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise UserError(f"{path} is damaged, or holds more than tensors and is not safe to load.") from None
    return {name: held(value) for name, value in state.items() if isinstance(value, torch.Tensor)}


def quantisation_of(source: Source) -> dict[str, Any]:
    """The `quantization_config` that the source's files were written under, if any."""
    config = source.folder / CONFIG_NAME
    return settings_in(json.loads(config.read_bytes())) if config.is_file() else {}


def as_published(source: Source | None) -> dict[str, Stored]:
    """The tensors in the source's files if they need no download, else nothing."""
    files = complete_files(source.folder) if source else []
    return {name: tensor for file in files for name, tensor in open_file(file).items()}


def weights_at_hand(source: Source | None, fp8_as: torch.dtype = torch.float32) -> dict[str, Stored]:
    """The same, dequantised."""
    if source is None or not (tensors := as_published(source)):
        return {}
    return dequantised(tensors, quantisation_of(source), fp8_as, source.name)


def fingerprint(weights: dict[str, Stored]) -> str:
    """Tells models apart wherever they lie: each tensor's name, shape and one row. Part of the format."""
    digest = xxhash.xxh3_64()
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        if tensor.nbytes:
            digest.update(as_bytes(tensor.read(tensor.rows // 2, tensor.rows // 2 + 1)))
    return digest.hexdigest()
