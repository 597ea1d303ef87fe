"""A checkpoint's `quantization_config`. The model is built without one, and its weights are dequantised."""

from typing import Any

from ..runtime.errors import UserError

KEY = "quantization_config"
FORMATS = {"mxfp4": "MXFP4", "fp8": "FP8"}
"""By `quant_method`, those that are dequantised as they load."""


def settings_in(values: dict[str, Any]) -> dict[str, Any]:
    """From the values of a config.json. Empty for a model that is not quantised."""
    return values.get(KEY) or (values.get("text_config") or {}).get(KEY) or {}


def without_settings(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key != KEY}
    return kept | {
        key: without_settings(each) for key, each in kept.items() if key.endswith("_config") and type(each) is dict
    }


def drop_quantisation(config: Any, name: str) -> None:
    """Make `config` that of the dequantised model, or refuse its format."""
    for section in (config, config.get_text_config(decoder=True)):
        if settings := vars(section).pop(KEY, None):
            settings = settings if isinstance(settings, dict) else settings.to_dict()
            method = settings.get("quant_method") or "bitsandbytes"
            method = getattr(method, "value", method)
            if "fp4" in (settings.get("expert_dtype"), getattr(section, "expert_dtype", None)):
                method = f"{method} with FP4 experts"
            if method not in FORMATS:
                raise UserError(
                    f"{name} is quantised ({method}), as {KEY} in its config.json says. Only "
                    f"{' and '.join(FORMATS.values())} checkpoints are dequantised as they load.\n"
                    "Use the unquantised model. To train adapters on 4-bit weights, add sharding.quantize=nf4."
                )
