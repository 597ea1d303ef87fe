"""From a checkpoint or a finished adapter on disk to a Hugging Face folder, with no sharded model."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, get_peft_model

from ..models.build import BASE_CONFIG
from ..models.names import peft_name, plain_name
from ..models.overrides import config_values
from ..models.quantisation import drop_quantisation
from ..models.source import Source, locate, source_at_hand
from ..models.vocabulary import Vocabulary, rows_of
from ..recipe.model_config import ModelConfig
from ..runtime.errors import UserError
from ..weights import model_files as small
from ..weights.exporter import Destination, holds_model, was_exported, write_adapter, write_model
from ..weights.load import Targets, adapter_tensors, open_adapter
from ..weights.merge import merged_tensors
from ..weights.model_files import ADAPTER_CONFIG, CONFIG, Files
from ..weights.needed_rows import size_for_adapter
from ..weights.new_rows import BaseWeights
from ..weights.pretrained import as_published, fetch_weights, fingerprint, weights_at_hand
from ..weights.shards import model_tensors
from ..weights.stored import Stored
from .folder import RunFolder
from .format import MANIFEST, WEIGHTS, Checkpoint

_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
# Variants of LoRA that change how it is trained, and not what it computes afterwards.
_TRAINING_ONLY = ("velora", "monteclora")
_NO_CLASS = (
    "{} needs its base model's class, which is not part of transformers, and export runs no code from a model.\n"
    "Load it in Python, and use trainer.save_model or PEFT's merge_and_unload."
)


def export_folder(source: Path, out: Path, *, merge: bool, dtype: torch.dtype | None) -> str:
    """Returns what was written, in words."""
    if out.resolve() == source.resolve() or (out / MANIFEST).exists() or (holds_model(out) and not was_exported(out)):
        raise UserError(f"{out} holds a model or a checkpoint that the export would replace. Name a new folder.")
    if RunFolder(out).is_ours():
        raise UserError(f"{out} is a run's output folder, and the export would replace its result. Name a new one.")
    if (source / ADAPTER_CONFIG).is_file():
        return _from_adapter(source, Destination(out, dtype), merge)
    if not source.is_dir():
        raise UserError(f"there is no folder {source}.")
    if not (source / MANIFEST).exists() and not source.name.startswith("checkpoint-"):
        steps = RunFolder(source).steps()
        hint = f" Its newest checkpoint is {RunFolder(source).checkpoint(steps[-1])}." if steps else ""
        raise UserError(f"{source} is neither a checkpoint nor an adapter.{hint}")
    checkpoint = Checkpoint(source)
    checkpoint.verify()
    return _from_checkpoint(checkpoint, Destination(out, dtype), merge)


def _from_checkpoint(checkpoint: Checkpoint, to: Destination, merge: bool) -> str:
    saved, files = checkpoint.tensors(WEIGHTS), checkpoint.model_files()
    origin, keys = checkpoint.run["model"], checkpoint.run["adapter_keys"]
    name, revision = origin["name"], origin["revision"]
    if merge and keys is None:
        raise UserError(f"--merge: {checkpoint.folder} is not from a LoRA run, so there is nothing to merge.")
    if keys is not None and not merge:
        base = name and Source(name, revision, Path())
        write_adapter(to, {key: saved[own] for key, own in keys.items()}, files, base)
        return "adapter"

    model = _empty_model(files.get(CONFIG))
    complete = checkpoint.run["has_all_weights"]
    if model is None and (merge or not complete):
        raise UserError(_NO_CLASS.format(checkpoint.folder))
    # To a complete checkpoint the base only lends its key names and types, which is not worth a download.
    base = source_at_hand(name, revision) if complete else _base(name, revision, to.folder)
    if base and origin["fingerprint"] not in (None, fingerprint(as_published(base))):
        if not complete:
            raise UserError(f"the weights of {base.name} have changed since {checkpoint.folder} was written.")
        base = None
    if name and not weights_at_hand(base):
        to = replace(to, dtype=to.dtype or small.declared_dtype(files.get(CONFIG)))  # the config is the base model's
    if merge:
        settings = json.loads(files.pop(ADAPTER_CONFIG))
        rest = {peft_name(own): each for own, each in saved.items()}
        _write_merged(to, model, settings, {key: saved[own] for key, own in keys.items()}, files, base, rest)
        return "merged model"
    write_model(to, model, saved if model is None else _filled(model, saved, base), files, base)
    return "model"


def _from_adapter(folder: Path, to: Destination, merge: bool) -> str:
    adapter, files = open_adapter(folder), small.read_files(folder, (*small.PATTERNS, ADAPTER_CONFIG, BASE_CONFIG))
    if not merge:
        write_adapter(to, adapter, files, None)
        return "adapter"
    try:
        settings = json.loads(files.pop(ADAPTER_CONFIG))
    except ValueError as error:
        raise UserError(f"{folder / ADAPTER_CONFIG} is not JSON: {error}") from None
    base = _base(settings.get("base_model_name_or_path"), settings.get("revision"), to.folder)
    files = small.overlaid(small.read_files(base.folder), files)
    files[CONFIG] = files.get(BASE_CONFIG, files[CONFIG])
    head = _HEADS.get(settings.get("task_type"))
    sizes = _resized(adapter, settings, _token_rows(base))
    model = _empty_model(files[CONFIG], head and f"AutoModelFor{head}", **sizes)
    if model is None:
        raise UserError(_NO_CLASS.format(folder))
    files[CONFIG] = small.config_file(model, files[CONFIG])
    _write_merged(to, model, settings, adapter, files, base, {})
    return "merged model"


def _base(name: str | None, revision: str | None, out: Path) -> Source:
    if not name:
        raise UserError(f"the base model is not known. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    base = locate(ModelConfig(name=name, revision=revision))
    if base.folder.resolve() == out.resolve():
        raise UserError(f"{out} is the base model. Name a new folder.")
    fetch_weights(base)
    return base


def _resized(adapter: Mapping[str, Stored], settings: dict[str, Any], rows: int | None) -> dict[str, int]:
    """An adapter has no config of the model. The tensors that it saved show what was resized."""
    sizes = {"vocab_size": size_for_adapter(adapter, settings.get("trainable_token_indices"), rows)} if rows else {}
    for key, tensor in adapter.items() if settings.get("task_type") in _HEADS else ():
        if plain_name(key) in ("score.weight", "classifier.weight", "classifier.out_proj.weight"):
            sizes["num_labels"] = tensor.rows
    return sizes


def _config(text: bytes | None) -> Any:
    """None unless it is of one of transformers' own classes."""
    raw = config_values(text) if text else {}
    known = raw.get("model_type") in transformers.CONFIG_MAPPING
    return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(raw) if known else None


def _token_rows(base: Source) -> int | None:
    config = _config(small.read_files(base.folder, (CONFIG,)).get(CONFIG))
    return None if config is None else rows_of(config)


def _empty_model(text: bytes | None, auto: str | None = None, **sizes: int) -> Any:
    """On the meta device. None unless it is one of transformers' own classes."""
    if (config := _config(text)) is None:
        return None
    drop_quantisation(config, "the base model")
    for key, value in sizes.items():
        setattr(config.get_text_config() if key == "vocab_size" else config, key, value)
    with torch.device("meta"):
        if auto:
            return getattr(transformers, auto).from_config(config, trust_remote_code=False)
        cls = getattr(transformers, (config.architectures or [""])[0], None)
        known = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        return cls._from_config(config) if known else None  # type: ignore[union-attr]


def _with_adapter(model: Any, settings: dict[str, Any]) -> Any:
    if settings.get("layer_replication"):
        raise UserError(
            "--merge: layer_replication makes layers that the base model lacks. Load the adapter with PEFT."
        )
    # These would have PEFT import a module that the file names, or initialise weights that are not there.
    harmless = {"auto_mapping": None, "megatron_config": None, "init_lora_weights": True}
    harmless |= {f"{variant}_config": None for variant in _TRAINING_ONLY}
    plain = {key: harmless[key] for key in harmless.keys() & settings.keys()} | {"base_model_name_or_path": None}
    config = PeftConfig.from_peft_type(**settings | plain)
    if config.is_prompt_learning:
        raise UserError(f"--merge: a {settings['peft_type']} adapter can't be folded into the weights.")
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice for training
        return get_peft_model(model, config)


def _filled(model: Any, saved: Mapping[str, Stored], base: Source | None) -> dict[str, Stored]:
    """Every tensor of the model: the saved one, or else the base model's. Tied names give the same object."""
    state = model_tensors(model)
    found = {id(state[name]): tensor for name, tensor in saved.items() if name in state}
    weights = BaseWeights(model, weights_at_hand(base), base.vocabulary if base else None)
    rest = Targets(model, skip=saved).checked(weights.find, base.name if base else "the checkpoint")
    found |= {id(state[name]): tensor for name, tensor in rest.items()}
    extra = {name: tensor for name, tensor in saved.items() if name not in state}
    return {name: found[id(tensor)] for name, tensor in state.items()} | extra


def _write_merged(
    to: Destination,
    model: Any,
    settings: dict[str, Any],
    adapter: Mapping[str, Stored],
    files: Files,
    base: Source | None,
    rest: Mapping[str, Stored],
) -> None:
    """`rest` is what else a checkpoint holds, which may include other adapters."""
    if base and (rows := _token_rows(base)) and (size := rows_of(model.config)):
        base = replace(base, vocabulary=Vocabulary(rows, size, rows))
    model = _with_adapter(model, settings)
    state = model_tensors(model)
    saved = {name: each for name, each in rest.items() if name in state}
    adapter = {key: each for key, each in adapter.items() if not any(f".lora_{one}_" in key for one in _TRAINING_ONLY)}
    saved |= adapter_tensors(model, adapter, "the adapter")
    # What a trained copy replaces, such as a new head, the base model need not have.
    needed = {id(tensor) for name, tensor in state.items() if ".original_module." not in name}
    copies = {name: name.replace(".original_module.", ".modules_to_save.default.") for name in state}
    unused = {name: saved[copy] for name, copy in copies.items() if copy in saved and id(state[name]) not in needed}
    start = settings.get("init_lora_weights", True)
    tensors = merged_tensors(model, _filled(model, saved | unused, base), saved, start)
    plain = model.get_base_model()
    ties = getattr(plain, "all_tied_weights_keys", {})
    if any(tensors.get(target) is not tensors.get(origin) for target, origin in ties.items()):
        # The adapter has trained one of the pair apart from the other.
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
        files = files | {CONFIG: small.config_file(plain, files[CONFIG])}
    write_model(to, model, tensors, files, base)
