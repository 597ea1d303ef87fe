"""The small files of a result: config, generation config, tokenizer and processor.

The source's are kept byte for byte unless training changed them, so that whatever served the base model
serves the result. They are handled as a dict of name to content.
"""

import copy
import json
import tempfile
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from ..models.build import BASE_CONFIG, changed_config
from ..models.names import active_adapters, adapters_of
from ..models.overrides import config_values
from ..models.quantisation import without_settings
from ..models.source import Source
from .keys import plain_view

Files = dict[str, bytes]

CONFIG, GENERATION, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab*.json", "vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_IMAGES = "preprocessor_config.json"
_PROCESSOR = ("*processor_config.json",)
_KINDS = (_TOKENIZER, _TEMPLATES, _PROCESSOR)
PROCESSING = (*_TOKENIZER, *_TEMPLATES, *_PROCESSOR)
PATTERNS = (CONFIG, GENERATION, *PROCESSING)

# These say how a model was loaded or run, not what it is.
_INCIDENTAL = {"dtype", "transformers_version", "use_cache", "name_or_path", "is_local", "local_files_only"}
_INCIDENTAL |= {"quantization_config"}
_SPECIAL_IDS = {"bos_token_id", "eos_token_id", "pad_token_id"}


def read_files(folder: Path, patterns: tuple[str, ...] = PATTERNS) -> Files:
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _saved(save: Callable[[str], Any]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        return read_files(Path(folder), ("**/*",))


def model_files(model: Any, source: Source | None, processor: Any = None) -> Files:
    """Everything but the weights. For a `PeftModel`, the base model's files and the adapter's config."""
    plain = plain_view(model)
    files = read_files(source.folder, PATTERNS + ("*.py",) * source.trust_remote_code) if source else {}
    if changed := source and changed_config(source):
        files[CONFIG] = changed
    before = files
    if processor is not None:
        files = _with_processor(files, processor, source)
    elif source and source.adapter:
        files = overlaid(files, read_files(source.adapter, PROCESSING))
    retokenized = any(text != before.get(name) for name, text in _only(files, _TOKENIZER).items())
    if isinstance(plain, PreTrainedModel):
        # Trainer.train() copies the tokenizer's special ids into both configs. That alone is no change.
        aligned = set() if retokenized or processor is None else _SPECIAL_IDS
        files[CONFIG] = config_file(plain, files.get(CONFIG), aligned)
        if plain.can_generate():
            files |= _generation_config(plain, files, aligned - {"eos_token_id"})
    if adapters_of(model):
        files[ADAPTER_CONFIG] = adapter_config(model, active_adapters(model)[0])
        files |= {BASE_CONFIG: changed} if changed else {}
    return files


def _differences(old: Any, new: Any, ignore: set[str], path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(old, dict) and isinstance(new, dict) and path[-1:] not in (("id2label",), ("label2id",)):
        for key in old.keys() | new.keys():
            if key not in ignore and not str(key).startswith("_"):
                yield from _differences(old.get(key), new.get(key), ignore, (*path, key))
    elif old != new and not (path[-1:] == ("eos_token_id",) and _ids(old) == _ids(new)):
        yield path, new


def _ids(value: Any) -> set:
    return set(value) if isinstance(value, list) else {value}


def _patched(text: bytes, now: Any, ignore: Set[str]) -> bytes | None:
    """`text` with only the changed values replaced, which older readers still understand."""

    def changes(raw: dict) -> list[tuple[tuple, Any]]:
        read = type(now).from_dict(config_values(json.dumps(raw)))
        old, new = (json.loads(each.to_json_string(use_diff=False)) for each in (read, now))
        return sorted(_differences(old, new, _INCIDENTAL | ignore), key=lambda change: change[0])

    raw = json.loads(text)
    if not (found := changes(raw)):
        return text
    for (*parents, key), value in found:
        home = raw
        for parent in parents:  # older files keep the text model's settings at the top
            home = home[parent] if isinstance(home.get(parent), dict) else home
        home[key] = value
    return None if changes(raw) else to_json(raw)


def overlaid(base: Files, adapter: Files) -> Files:
    """The base model's files, with each kind that the adapter brings replaced as a whole."""
    for kind in _KINDS:
        if _only(adapter, kind):
            base = without(base, kind)
    return base | adapter


def config_file(plain: Any, text: bytes | None, ignore: Set[str] = frozenset()) -> bytes:
    """`text`, brought up to date with the config of a model that is neither sharded nor wrapped."""
    config = copy.deepcopy(plain.config)
    raw = json.loads(text) if text else {}
    if (raw.get("text_config") or {}).get("model_type") == config.model_type != raw.get("model_type"):
        text, raw = None, {}  # the language model of a multimodal checkpoint, which was loaded without its tower
    declared = raw.get("architectures")
    # A checkpoint may name its class by an old alias, such as LLaMAForCausalLM.
    same = declared and type(plain).__name__.lower() in [name.lower() for name in declared]
    config.architectures = declared if same else [type(plain).__name__]
    if text and (patched := _patched(text, config, ignore)):
        return patched
    return config.to_json_string().encode()


def _generation_config(plain: Any, files: Files, ignore: set[str]) -> Files:
    now = plain.generation_config
    if GENERATION in files:
        return {GENERATION: _patched(files[GENERATION], now, ignore) or now.to_json_string().encode()}
    implied = GenerationConfig.from_model_config(type(plain.config).from_dict(config_values(files[CONFIG])))
    changed = any(_differences(implied.to_dict(), now.to_dict(), _INCIDENTAL | ignore))
    return {GENERATION: now.to_json_string().encode()} if changed else {}


def adapter_config(model: Any, adapter: str) -> bytes:
    plain, config = plain_view(model), copy.deepcopy(adapters_of(model)[adapter])
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or None
    origin = {"base_model_class": type(plain).__name__, "parent_library": type(plain).__module__}
    mapping = None if config.task_type else origin
    saved = _saved(lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping))
    # PEFT writes a set in the order that it happens to have in this process.
    sets = {key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)}
    return to_json(json.loads(saved[ADAPTER_CONFIG]) | sets)


def _only(files: Files, patterns: tuple[str, ...]) -> Files:
    return {name: text for name, text in files.items() if any(map(Path(name).match, patterns))}


def without(files: Files, patterns: tuple[str, ...]) -> Files:
    return {name: text for name, text in files.items() if not any(map(Path(name).match, patterns))}


def _same(old: Files, new: Files) -> bool:
    def parsed(files: Files) -> dict[str, Any]:
        values: Any = {name: json.loads(text) if name.endswith(".json") else text for name, text in files.items()}
        # What the last call to the tokenizer happened to ask for.
        values.get("tokenizer.json", {}).update(truncation=None, padding=None)
        return values

    return old == new or not any(_differences(parsed(old), parsed(new), _INCIDENTAL))


def _with_processor(files: Files, processor: Any, source: Source | None) -> Files:
    now = _saved(processor.save_pretrained)
    if source is None or not _only(files, _TOKENIZER + _PROCESSOR):
        return files | now
    try:
        original = type(processor).from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
        before = _saved(original.save_pretrained)
    except (OSError, ValueError, TypeError):  # it did not come from the source
        before = {}
    changed = [kind for kind in _KINDS if not _same(_only(before, kind), _only(now, kind))]
    if _TOKENIZER in changed:
        changed.append(_TEMPLATES)  # the source may have kept its template in tokenizer_config.json
    had_limits = b'"max_pixels"' in files.get(_IMAGES, b"")
    for kind in changed:
        files = without(files, kind) | _only(now, kind)
    if _PROCESSOR in changed:
        # Older readers look for each part's own file.
        for part in ("image_processor", "video_processor"):
            if getattr(processor, part, None) is not None:
                files |= _saved(getattr(processor, part).save_pretrained)
        size = json.loads(files.get(_IMAGES, b"{}")).get("size") or {}
        if had_limits and {"shortest_edge", "longest_edge"} <= size.keys():
            limits = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
            files[_IMAGES] = with_values(files[_IMAGES], **limits)
    if _TEMPLATES in changed and _TOKENIZER not in changed and "tokenizer_config.json" in files:
        settings = json.loads(files["tokenizer_config.json"])
        if "chat_template" in settings:
            settings["chat_template"] = now.get("chat_template.jinja", b"").decode() or None
            files["tokenizer_config.json"] = to_json(settings)
    return files


def with_values(text: bytes, **values: Any) -> bytes:
    raw = json.loads(text)
    return text if raw | values == raw else to_json(raw | values)


def unquantised(config: bytes) -> bytes:
    """A config for the weights as they are after loading."""
    raw = json.loads(config)
    return config if without_settings(raw) == raw else to_json(without_settings(raw))


def with_dtype(config: bytes, dtype: torch.dtype) -> bytes:
    """A config that says which type the weights have."""
    name = str(dtype).removeprefix("torch.")

    def stamped(raw: dict) -> dict:
        nested = {
            key: stamped(value) for key, value in raw.items() if key.endswith("_config") and isinstance(value, dict)
        }
        return raw | nested | {key: name for key in ("dtype", "torch_dtype") if raw.get(key)}

    raw = json.loads(config)
    new = stamped(raw) | ({} if raw.get("torch_dtype") else {"dtype": name})
    return config if new == raw else to_json(new)


def declared_dtype(config: bytes | None) -> torch.dtype | None:
    raw = json.loads(config) if config else {}
    dtype = getattr(torch, str(raw.get("dtype") or raw.get("torch_dtype")), None)
    return dtype if isinstance(dtype, torch.dtype) else None


def same_architecture(old: bytes | None, new: bytes | None) -> bool:
    """Whether two configs differ in nothing but their vocabulary and their positions."""
    if not old or not new:
        return False
    ignore = _INCIDENTAL | _SPECIAL_IDS | {"vocab_size", "tie_word_embeddings", "torch_dtype"}
    ignore |= {"rope_parameters", "rope_scaling", "rope_theta", "max_position_embeddings"}
    return not any(_differences(json.loads(old), json.loads(new), ignore))
