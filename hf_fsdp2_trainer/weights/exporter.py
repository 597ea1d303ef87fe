"""Write a Hugging Face folder: a whole model, or a PEFT adapter. Rank 0 holds a block of rows at a time."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn

from ..models.names import unwrap
from ..models.source import Source
from ..runtime.errors import Failure, UserError
from . import model_files as small
from .keys import Conversion, adapter_keys
from .load import Targets
from .model_files import ADAPTER_CONFIG, CONFIG, Files
from .pretrained import weights_at_hand
from .shards import distinct, lend_to_main, model_tensors
from .stored import Stored, flush_folder, open_safetensors, write_file, write_safetensors

FILE_BYTES = 5 * 10**9
_STAGING = "_exporting"
_MARK = {"written_by": "hf-fsdp2-trainer"}
_WEIGHTS = (
    *("model.safetensors*", "model-*-of-*.safetensors", "adapter_model.*"),
    *("pytorch_model.bin*", "pytorch_model-*-of-*.bin"),
)
_OVERRIDING = (
    *("generation_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "*processor_config.json"),
)


@dataclass(frozen=True)
class Destination:
    """Where an export goes, and in what form."""

    folder: Path
    dtype: torch.dtype | None = None
    """None is what the source's files have."""
    file_bytes: int | None = None
    guard: Callable[[], None] = lambda: None
    """Raises a `Failure` once the folder is no longer this job's to touch."""


def holds_model(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _WEIGHTS)


def was_exported(folder: Path) -> bool:
    """Whether all the weights in `folder` are from an export of ours."""
    files = {path for pattern in _WEIGHTS for path in folder.glob(pattern) if path.suffix != ".json"}
    try:
        return all(_MARK.items() <= open_safetensors(path)[1].items() for path in files)
    except UserError:
        return False


def has_result(folder: Path) -> bool:
    """Whether an export to `folder` ran to its end."""
    return holds_model(folder) and any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))


def save_result(
    model: nn.Module,
    out: str | Path,
    *,
    source: Source | None,
    processor: Any = None,
    **form: Any,
) -> None:
    """Export a sharded model. Collective, but only rank 0 has to see `out`. `form` is that of a `Destination`."""
    to = Destination(Path(out), **form)

    def write(tensors: dict[str, Stored]) -> None:
        files = small.model_files(model, source, processor)
        if processor is None and small.read_files(to.folder, small.PROCESSING):
            # A script that keeps its tokenizer from the trainer has saved it here itself.
            files = small.without(files, small.PROCESSING)
        if unwrap(model) is model:
            write_model(to, model, tensors, files, source)
        else:
            adapter = {key: tensors[name] for key, name in saved_adapter_keys(model, source).items()}
            write_adapter(to, adapter, files, source)

    lend_to_main(model_tensors(model), write)


def not_in_source(model: nn.Module, weights: Mapping[str, Stored]) -> list[str]:
    """Frozen tensors that the source's `weights` can't supply, such as resized embeddings."""
    conversion, targets = Conversion(model, weights), Targets(model)
    frozen = [name for name, tensor in targets.tensors.items() if not tensor.requires_grad]
    found = {name: conversion.find(name) for name in frozen}
    return [name for name, tensor in found.items() if tensor is None or tensor.shape != targets.shape(name)]


def saved_adapter_keys(model: Any, source: Source | None) -> dict[str, str]:
    """What an adapter file has to hold. Resized embeddings belong to it, frozen or not."""
    weights = weights_at_hand(source)
    keys = adapter_keys(model)
    if weights and (new := set(not_in_source(model, weights))):
        with_embeddings = adapter_keys(model, embeddings=True)
        if new & (set(with_embeddings.values()) - set(keys.values())):
            return with_embeddings
    return keys


def write_adapter(to: Destination, tensors: Mapping[str, Stored], files: Files, source: Source | None) -> None:
    # With a config.json beside it, transformers would look for the base model's weights here too.
    files = small.without(files, (CONFIG,))
    if source:
        origin = {"base_model_name_or_path": source.name, "revision": source.revision}
        files[ADAPTER_CONFIG] = small.with_values(files[ADAPTER_CONFIG], **origin)
    # An older result goes, but not the adapter's own base model, nor a model of someone else's.
    spare = (source and source.folder.resolve() == to.folder.resolve()) or not was_exported(to.folder)
    stale = (ADAPTER_CONFIG, "adapter_model.*") if spare else _stale(to.folder, files)
    _publish(to, {"adapter_model.safetensors": {key: each.to(to.dtype) for key, each in tensors.items()}}, files, stale)


def _stale(out: Path, files: Files) -> tuple[str, ...]:
    """What an older result may have left that would be read along with the new one."""
    if not holds_model(out):
        return ()
    brings_tokenizer = small.without(files, small.PROCESSING) != files
    return CONFIG, ADAPTER_CONFIG, *_WEIGHTS, *(_OVERRIDING if brings_tokenizer else ())


def write_model(
    to: Destination, model: nn.Module | None, tensors: Mapping[str, Stored], files: Files, source: Source | None
) -> None:
    """`tensors` has the model's plain names. With no `model`, they are written as they are."""
    out, dtype, original = to.folder, to.dtype, weights_at_hand(source)
    original_config = small.read_files(source.folder, (CONFIG,)).get(CONFIG) if source else None
    usual = dtype or _commonest(original) or small.declared_dtype(original_config)
    # Under another head or with other layers, the source's keys are no guide.
    guide = original if small.same_architecture(original_config, files.get(CONFIG)) else {}
    if model is None:
        on_disk = distinct(tensors)
    else:
        conversion = Conversion(model, guide)
        on_disk = conversion.to_disk(tensors)
        # What transformers does not load, such as a head for speculative decoding, a server may need.
        on_disk |= {key: original[key] for key in conversion.unused}
    for key, tensor in on_disk.items():
        on_disk[key] = tensor.to(dtype or (original[key].dtype if key in guide else usual))
    written = _commonest(on_disk)
    if CONFIG in files and written and (written != _commonest(original) or files[CONFIG] != original_config):
        files = files | {CONFIG: small.with_dtype(files[CONFIG], written)}

    split = split_state_dict_into_shards_factory(
        on_disk,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=to.file_bytes or FILE_BYTES,
    )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files = files | {"model.safetensors.index.json": small.to_json(index)}
    named = {name: {key: on_disk[key] for key in keys} for name, keys in split.filename_to_tensors.items()}
    _publish(to, named, files, _stale(out, files))


def _commonest(tensors: Mapping[str, Stored]) -> torch.dtype | None:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += tensor.nbytes
    return sizes.most_common(1)[0][0] if sizes else None


def _publish(
    to: Destination, weights: Mapping[str, Mapping[str, Stored]], files: Files, stale: tuple[str, ...]
) -> None:
    """Write everything aside, then move it in.

    The config goes away first and comes back last, so a kill leaves the old model, the new one, or a folder
    that does not load. It never leaves a mixture that loads.
    """
    out = to.folder
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, so the model can't be written there. Name a folder.")
    staging = out / _STAGING
    to.guard()
    shutil.rmtree(staging, ignore_errors=True)
    try:
        for name, tensors in weights.items():
            write_safetensors(staging / name, tensors, _MARK)
            to.guard()
        for name, text in files.items():
            write_file(staging / name, [text])
            to.guard()
        for pattern in stale:
            for path in out.glob(pattern):
                path.unlink()
        for name in sorted([*weights, *files], key=lambda name: name in (CONFIG, ADAPTER_CONFIG)):
            (out / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(out / name)
        flush_folder(out)
    except OSError as error:
        raise Failure(f"the model can't be written to {out}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(Failure):
            to.guard()
            shutil.rmtree(staging, ignore_errors=True)
