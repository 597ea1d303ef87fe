"""Write a Hugging Face folder: a whole model, or a PEFT adapter. Rank 0 holds a block of rows at a time."""

import contextlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn

from ..models.build import BASE_CONFIG
from ..models.names import active_adapters, adapters_of, peft_name, plain_name
from ..models.router_biases import is_router_bias
from ..models.source import Source
from ..runtime.console import warn
from ..runtime.errors import Failure, UserError
from . import model_files as small
from .adapter_conversion import as_plain_lora
from .keys import Conversion, adapter_keys
from .load import Targets
from .model_files import ADAPTER_CONFIG, CONFIG, Files
from .new_rows import BaseWeights
from .pretrained import weight_files, weights_at_hand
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
    file_bytes: int | str | None = None
    """A number, or a size such as "2GB"."""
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
    """Whether an export to `folder` ran to its end, and none of its files has been cut short since."""
    if not holds_model(folder) or not any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG)):
        return False
    try:
        weights = [*folder.glob("adapter_model.safetensors")] or weight_files(folder)
        for path in weights or [folder / "model.safetensors.index.json"]:
            open_safetensors(path)
        for name, text in small.read_files(folder, (*small.PATTERNS, ADAPTER_CONFIG)).items():
            if name.endswith(".json") and not _is_json(text):
                raise UserError(f"{folder / name} is not JSON")
    except UserError as error:
        warn(f"the finished model is damaged, and is made again. {error}")
        return False
    return True


def _is_json(text: bytes) -> bool:
    with contextlib.suppress(ValueError):
        json.loads(text)
        return True
    return False


@dataclass(frozen=True)
class AdapterOptions:
    """Those of PEFT's `save_pretrained`."""

    selected_adapters: list[str] | None = None
    save_embedding_layers: bool | str = "auto"
    path_initial_model_for_weight_conversion: str | Path | None = None


def save_result(
    model: nn.Module,
    out: str | Path,
    *,
    source: Source | None,
    processor: Any = None,
    own: Collection[str] = (),
    options: AdapterOptions = AdapterOptions(),
    **form: Any,
) -> None:
    """Export a sharded model. Collective, but only rank 0 has to see `out`. `form` is that of a `Destination`.

    `own` names the base model's tensors that no longer have its values.
    """
    to = Destination(Path(out), **form)

    def write(tensors: dict[str, Stored]) -> None:
        files = small.model_files(model, source, processor)
        if processor is None and small.read_files(to.folder, small.PROCESSING):
            # A script that keeps its tokenizer from the trainer has saved it here itself.
            files = small.without(files, small.PROCESSING)
        if not adapters_of(model):
            write_model(to, model, tensors, files, source)
            return
        for folder, adapter in _adapter_folders(model, options.selected_adapters):
            keys = saved_adapter_keys(model, source, own, adapter, embeddings=options.save_embedding_layers is True)
            weights, config = {key: tensors[name] for key, name in keys.items()}, small.adapter_config(model, adapter)
            if start := options.path_initial_model_for_weight_conversion:
                weights, config = as_plain_lora(weights, config, Path(start))
            write_adapter(replace(to, folder=to.folder / folder), weights, files | {ADAPTER_CONFIG: config}, source)

    lend_to_main(model_tensors(model), write)


def _adapter_folders(model: nn.Module, selected: list[str] | None) -> list[tuple[str, str]]:
    """PEFT looks for an adapter in the folder of its name. The active one is also at the top, and is written last."""
    names, active = selected or list(adapters_of(model)), active_adapters(model)[0]
    if unknown := [name for name in names if name not in adapters_of(model)]:
        raise UserError(f"selected_adapters: the model has no adapter {unknown[0]!r}.")
    top = active if active in names else names[0]
    return [(name, name) for name in names if not name == top == "default"] + [("", top)]


def not_in_source(model: nn.Module, weights: Mapping[str, Stored], source: Source | None) -> list[str]:
    """Frozen tensors that the source's `weights` can't supply, such as embeddings that a script has resized."""
    base, targets = BaseWeights(model, weights, source.vocabulary if source else None), Targets(model)
    frozen = [name for name, tensor in targets.tensors.items() if not tensor.requires_grad]
    found = {name: base.find(name) for name in frozen}
    return [name for name, tensor in found.items() if tensor is None or tensor.shape != targets.shape(name)]


def saved_adapter_keys(
    model: Any,
    source: Source | None,
    own: Collection[str] = (),
    adapter: str | None = None,
    *,
    embeddings: bool = False,
) -> dict[str, str]:
    """What an adapter file has to hold. Resized embeddings belong to it, and so do the base model's `own` tensors."""
    keys = adapter_keys(model, adapter, embeddings=embeddings)
    if (weights := weights_at_hand(source)) and (new := set(not_in_source(model, weights, source))):
        with_embeddings = adapter_keys(model, adapter, embeddings=True)
        if new & (set(with_embeddings.values()) - set(keys.values())):
            keys = with_embeddings
    return with_own_tensors(keys, own)


def with_own_tensors(keys: dict[str, str], own: Collection[str]) -> dict[str, str]:
    """PEFT loads whichever of a model's tensors it finds in the file. What a trained copy replaces is never read."""
    rest = {name for name in own if ".original_module." not in name} - set(keys.values())
    return keys | {peft_name(name): name for name in sorted(rest)}


def write_adapter(to: Destination, tensors: Mapping[str, Stored], files: Files, source: Source | None) -> None:
    # With a config.json beside it, transformers would look for the base model's weights here too.
    files = small.without(files, (CONFIG,))
    if source:
        origin = {"base_model_name_or_path": source.name, "revision": source.revision}
        files[ADAPTER_CONFIG] = small.with_values(files[ADAPTER_CONFIG], **origin)
    # An older result goes, but not the adapter's own base model, nor a model of someone else's.
    spare = (source and source.folder.resolve() == to.folder.resolve()) or not was_exported(to.folder)
    stale = (ADAPTER_CONFIG, BASE_CONFIG, "adapter_model.*") if spare else _stale(to.folder, files)
    weights = {key: _finite(key, each, to.dtype, may_be_infinite="lora_" not in key) for key, each in tensors.items()}
    _publish(to, {"adapter_model.safetensors": weights}, files, stale)


def _finite(key: str, tensor: Stored, dtype: torch.dtype | None, *, may_be_infinite: bool) -> Stored:
    """The tensor in `dtype`. Reading it fails where a value is not a number, or would become infinite."""
    dtype = tensor.to(dtype).dtype

    def read(start: int, stop: int) -> torch.Tensor:
        cast = (rows := tensor.read(start, stop)).to(dtype)
        if cast.numel() and not torch.stack(cast.aminmax()).isfinite().all():
            if rows.isnan().any() or (rows.isinf().any() and not may_be_infinite):
                raise Failure(
                    f"{key} has values that are not finite, so no model is written.\n"
                    "Export an earlier checkpoint, or train again with a lower learning rate."
                )
            if (cast.isinf() & rows.isfinite()).any():
                raise Failure(f"{key} has values too large for {dtype}, so no model is written.\nUse bfloat16.")
        return cast

    return Stored(tensor.shape, dtype, read) if dtype.is_floating_point and dtype.itemsize > 1 else tensor.to(dtype)


def _stale(out: Path, files: Files) -> tuple[str, ...]:
    """What an older result may have left that would be read along with the new one."""
    if not holds_model(out):
        return ()
    brings_tokenizer = small.without(files, small.PROCESSING) != files
    return CONFIG, ADAPTER_CONFIG, BASE_CONFIG, *_WEIGHTS, *(_OVERRIDING if brings_tokenizer else ())


def write_model(
    to: Destination, model: nn.Module | None, tensors: Mapping[str, Stored], files: Files, source: Source | None
) -> None:
    """`tensors` has the model's plain names. With no `model`, they are written as they are."""
    out, dtype, original = to.folder, to.dtype, weights_at_hand(source, fp8_as=torch.bfloat16)
    files = small.without(files, (BASE_CONFIG,))  # of the adapter that was merged
    files |= {CONFIG: small.unquantised(files[CONFIG])} if CONFIG in files else {}
    original_config = small.read_files(source.folder, (CONFIG,)).get(CONFIG) if source else None
    usual = dtype or _commonest(original) or small.declared_dtype(original_config)
    # Under another head or with other layers, the source's keys are no guide.
    guide = original if small.same_architecture(original_config, files.get(CONFIG)) else {}
    unchecked: set[Stored | None] = set(original.values())
    if model is None:
        on_disk = distinct(tensors)
    else:
        conversion = Conversion(model, guide)
        on_disk = conversion.to_disk(tensors)
        # A buffer, such as a mask, may be infinite on purpose.
        unchecked |= {tensors.get(plain_name(name)) for name, _ in model.named_buffers(remove_duplicate=False)}
        # What transformers does not load, such as a head for speculative decoding, a server may need.
        on_disk |= {key: original[key] for key in conversion.unused}
    biases = {tensor for name, tensor in tensors.items() if is_router_bias(name)}
    for key, tensor in on_disk.items():
        wanted = dtype or (original[key].dtype if key in guide else usual)
        if (tensor in biases or is_router_bias(key)) and guide.get(key, tensor).dtype == torch.float32:
            wanted = torch.float32
        checked = _finite(key, tensor, wanted, may_be_infinite=model is None)
        on_disk[key] = tensor.to(wanted) if tensor in unchecked else checked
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
