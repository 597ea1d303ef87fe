"""`model.config`: the values of a config.json, with the user's on top. The file keeps its own spelling."""

import copy
import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from ..runtime import console
from ..runtime.errors import UserError

Values = dict[str, Any]

_FIXED = {
    "dtype": "Use sharding.precision, or `hf-fsdp2 export --dtype`.",
    "torch_dtype": "Use sharding.precision, or `hf-fsdp2 export --dtype`.",
    "quantization_config": "Use sharding.quantize.",
    **dict.fromkeys(("model_type", "architectures", "auto_map", "transformers_version", "_name_or_path"), "Remove it."),
}
_ROPE = ("rope_parameters", "rope_scaling", "rope_theta")
"""The last two are the older spelling of the first."""
_UNSCALED = {"rope_type", "rope_theta", "partial_rotary_factor", "mrope_section"}
_SCALING = set(RopeParameters.__annotations__) - _UNSCALED
_STRETCHING = ("yarn", "longrope", "llama3")


def config_values(text: bytes | str) -> dict[str, Any]:
    """A config.json as its class takes it. JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda each: float(each["__float__"]) if list(each) == ["__float__"] else each)


def overridden(values: Values, config: PreTrainedConfig, overrides: Mapping[str, Any]) -> Values:
    """`config` is what transformers makes of `values`. A language model's keys are found in `text_config` too."""
    values, text = copy.deepcopy(values), config.get_text_config()
    if text is config:
        _override(values, config, overrides, "model.config")
        return values
    name = next(key for key in config.sub_configs if getattr(config, key) is text)
    own = set(config.to_dict()) - set(values.get(name) or ()) - set(text.to_dict())
    inner = {key: value for key, value in overrides.items() if key not in own and key in _known({}, text)}
    outer = {key: value for key, value in overrides.items() if key not in inner or key in config.to_dict()}
    inner |= _mapping(outer.pop(name, {}), f"model.config.{name}")
    _override(values, config, outer, "model.config", also=_known({}, text))
    # Older files keep the language model's settings at the top.
    _override(values.get(name) or values, text, inner, "model.config")
    return values


def _known(values: Values, config: PreTrainedConfig) -> set[str]:
    return {*values, *config.to_dict(), *(_ROPE if getattr(config, "rope_parameters", None) else ())}


def _override(
    values: Values, config: PreTrainedConfig, overrides: Mapping[str, Any], where: str, also: Iterable[str] = ()
) -> None:
    rope = dict(getattr(config, "rope_parameters", None) or {})
    # Where YaRN lacks the length to stretch from, transformers takes max_position_embeddings, and so the new one.
    trained = getattr(config, "max_position_embeddings", None) if "max_position_embeddings" in overrides else None
    for key, value in overrides.items():
        if key in _FIXED:
            raise UserError(f"{where}.{key} can't be overridden. {_FIXED[key]}")
        _check_key(key, _known(values, config) | set(also), where)
        if key in _ROPE and rope:
            given = {key: value} if key == "rope_theta" else {"rope_type": "default"} if value is None else value
            rope = _with_rope(rope, _mapping(given, f"{where}.{key}"), f"{where}.{key}", trained)
            _write_rope(values, rope)
        elif isinstance(section := getattr(config, key, None), PreTrainedConfig):
            values[key] = values.get(key) or {}
            _override(values[key], section, _mapping(value, f"{where}.{key}"), f"{where}.{key}")
        else:
            values[key] = value


def _mapping(value: Any, where: str) -> Values:
    if not isinstance(value, Mapping):
        raise UserError(f"{where} is {value!r}. Write it as keys and values: {{key: value}}.")
    return dict(value)


def _check_key(key: str, known: set[str], where: str) -> None:
    if key not in known:
        close = difflib.get_close_matches(str(key), sorted(known), n=1)
        advice = f"Did you mean {close[0]}?" if close else "Its config.json shows those that it has."
        raise UserError(f"{where}.{key}: the model has no such setting. {advice}")


def _is_by_layer_type(rope: Values) -> bool:
    return "rope_type" not in rope


def _with_rope(rope: Values, given: Values, where: str, trained: int | None) -> Values:
    """Another `rope_type` drops the old one's scaling. The base frequency, and M-RoPE's sections, stay."""
    if _is_by_layer_type(rope):
        if given.keys() - rope.keys():
            raise UserError(f"{where}: this model has one for each type of layer. Put it under {' or '.join(rope)}.")
        places = {key: f"{where}.{key}" for key in given}
        return rope | {
            key: _with_rope(rope[key] or {"rope_type": "default"}, _mapping(given[key], at), at, trained)
            for key, at in places.items()
        }
    given = {"rope_type" if key == "type" else key: value for key, value in given.items()}
    for key in given:
        _check_key(key, {*rope, *_SCALING, *_UNSCALED}, where)
    kinds, kind = ["default", *ROPE_INIT_FUNCTIONS], given.get("rope_type", rope["rope_type"])
    if kind == "mrope" and "mrope_section" in rope:  # its name in older files
        kind = given["rope_type"] = "default"
    if kind not in kinds:
        raise UserError(f"{where}: there is no rope_type {kind!r}. Use one of {', '.join(kinds)}.")
    if kind == "default" and (idle := given.keys() & _SCALING):
        raise UserError(f"{where}: {min(idle)} has no effect without scaling. Add a rope_type, such as yarn.")
    for key in given.keys() & {"factor", "rope_theta", "original_max_position_embeddings"}:
        if type(given[key]) not in (int, float) or not 1 <= given[key] < float("inf"):
            raise UserError(f"{where}: {key} is {given[key]!r}. Give it a number of at least 1.")
    if kind != rope["rope_type"]:
        rope = {key: value for key, value in rope.items() if key not in _SCALING and key != "type"}
    if trained and kind in _STRETCHING:
        rope = {"original_max_position_embeddings": trained} | rope
    return rope | given


def _write_rope(values: Values, rope: Values) -> None:
    """Whatever read the file before still reads it. Where a file has both spellings, transformers takes the older."""
    if "rope_parameters" in values or _is_by_layer_type(rope):
        values.pop("rope_scaling", None)
        values["rope_parameters"] = rope
        return
    values["rope_scaling"] = dict(rope)
    if "rope_theta" in values:
        values["rope_theta"] = values["rope_scaling"].pop("rope_theta")


def warn_of_untrained_positions(config: PreTrainedConfig, max_length: int) -> None:
    """For a model with rotary positions, which takes any length. One with a table refuses a longer example."""
    text = config.get_text_config()
    rope, trained = getattr(text, "rope_parameters", None), getattr(text, "max_position_embeddings", None)
    if not rope or not trained:
        return
    if rope.get("rope_type") == "yarn":  # files that ask for it often leave max_position_embeddings as it was
        trained = max(trained, int((rope["factor"] or 1) * rope["original_max_position_embeddings"]))
    if rope.get("rope_type") == "dynamic":  # it begins at max_position_embeddings, so raising that would turn it off
        trained = int(rope["factor"] * trained)
    if max_length > trained:
        console.warn(
            f"data.max_length is {max_length:,}, and the model was trained for {trained:,} positions.\n"
            "If examples are that long, set RoPE scaling (rope_parameters) and max_position_embeddings in model.config."
        )
