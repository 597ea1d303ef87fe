"""A model's config, its processor, and the model itself with no weights."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AutoConfig, AutoProcessor, GenerationConfig

from ..data.types import tokenizer_of
from ..recipe.model_config import ModelConfig
from ..runtime.errors import UserError
from .families import family_of, has_tower, is_text_only
from .overrides import config_values, overridden
from .parameters import set_tensors
from .quantisation import drop_quantisation, without_settings
from .router_biases import hold_biases_as_buffers
from .source import Source
from .tokenizer import extend, own_folder, read_processor

BASE_CONFIG = "base_config.json"
"""In an adapter's folder: the config.json that it was trained under, where that is not its base model's own."""


def load_config(source: Source, *, causal: bool = True) -> Any:
    """For a model that is to be built from its files, with `model.config` applied."""
    config = _read_config(source)
    if causal and all(getattr(config, part, None) is not None for part in ("text_encoder", "decoder")):
        raise _not_causal(config)  # transformers can't say which of the two is its text model
    drop_quantisation(config, source.name)
    if not source.overrides:
        return config
    values = without_settings(config_values(changed_config(source) or b""))
    try:
        return type(config).from_dict(values, name_or_path=config.name_or_path)
    except (KeyError, TypeError, ValueError, StrictDataclassError) as error:
        raise UserError(f"model.config: transformers refuses these values. {error}") from None


def changed_config(source: Source) -> bytes | None:
    """The text of the model's config, unless that is the config.json in its folder."""
    path = _config_path(source)
    if not source.overrides:
        return path.read_bytes() if path.name == BASE_CONFIG else None
    values = overridden(json.loads(path.read_bytes()), _read_config(source), source.overrides)
    return (json.dumps(values, indent=2, default=str) + "\n").encode()


def _config_path(source: Source) -> Path:
    own = source.adapter and source.adapter / BASE_CONFIG
    return own if own and own.is_file() else source.folder / "config.json"


def _read_config(source: Source) -> Any:
    path = _config_path(source)
    try:
        config = AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
        if path.name != BASE_CONFIG:
            return config
        return type(config).from_dict(config_values(path.read_bytes()), name_or_path=config.name_or_path)
    except (OSError, ValueError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{source.name} brings Python code of its own. Read it, then set model.trust_remote_code=true."
            ) from None
        raise UserError(f"{source.name}: {path.name} can't be read. {error}") from None


def load_processor(source: Source, config: ModelConfig) -> Any:
    """The tokenizer or, for a vision model, the processor."""
    if not _reads_images(source):
        processor = read_processor(source, folder := source.tokenizer or own_folder(source))
        if not processor.chat_template and (template := folder / "chat_template.json").is_file():  # a processor's
            processor.chat_template = json.loads(template.read_bytes())["chat_template"]
    elif source.tokenizer and _has_processor(source.tokenizer):
        processor = read_processor(source, source.tokenizer, AutoProcessor)
    else:
        processor = read_processor(source, own_folder(source), AutoProcessor)
        if source.tokenizer is not None:
            processor.tokenizer = read_processor(source, source.tokenizer)
    extend(tokenizer_of(processor), source)
    apply_chat_template(processor, config)
    return processor


def _reads_images(source: Source) -> bool:
    config = _read_config(source)
    if (family := family_of(config)) is None:
        return has_tower(config) and not is_text_only(config)
    return family.needs_processor or _has_processor(source.tokenizer) or _has_processor(own_folder(source))


def _has_processor(folder: Path | None) -> bool:
    return folder is not None and any(folder.glob("*processor_config.json"))


def apply_chat_template(processor: Any, config: ModelConfig) -> None:
    if config.chat_template is None:
        return
    try:
        template = Path(config.chat_template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"model.chat_template must name a Jinja file in UTF-8: {error}") from None
    processor.chat_template = tokenizer_of(processor).chat_template = template


def build_empty(config: Any, dtype: torch.dtype, source: Source | None, *, causal: bool) -> nn.Module:
    """The model with its parameters on the meta device and its buffers real.

    With `causal` it has a language head, whatever head it was saved with.
    """
    config = copy.deepcopy(config)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    # Outside the planner's fake tensors too, of which `init_empty_weights` can't make parameters in torch 2.11.
    with _disable_current_modes(), torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        if saved_as is not None and not causal:
            model = saved_as._from_config(config, dtype=dtype)
        else:
            trusted = source is not None and source.trust_remote_code
            model = _causal_class(config).from_config(config, dtype=dtype, trust_remote_code=trusted)
        hold_biases_as_buffers(model)
    model.tie_weights()  # an empty parameter is made anew each time that it is assigned
    if source is not None:
        model.name_or_path = model.config.name_or_path = source.name
        if (source.folder / "generation_config.json").is_file() and model.can_generate():
            model.generation_config = GenerationConfig.from_pretrained(source.folder)
    return model.eval()


def _causal_class(config: Any) -> Any:
    if config.model_type.endswith("_assistant"):
        raise UserError(
            f"model.name: a {config.model_type} model drafts tokens from another model's states, and takes no text.\n"
            "Name the model that it drafts for."
        )
    if has_tower(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    if not known or getattr(config, "is_encoder_decoder", False):
        raise _not_causal(config)
    return transformers.AutoModelForCausalLM


def _not_causal(config: Any) -> UserError:
    return UserError(
        f"model.name: a {config.model_type} model is not a causal language model.\n"
        "Train it from Python, with your own dataset and collator."
    )


def rebuild_buffers(model: Any) -> None:
    """Give values to the buffers of a model that was made on the meta device. Files don't hold them all."""
    if not any(buffer.is_meta for buffer in model.buffers()):
        return
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), init_empty_weights(include_buffers=False):
        counterpart = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    set_tensors(model, dict(counterpart.named_buffers(remove_duplicate=False)))
