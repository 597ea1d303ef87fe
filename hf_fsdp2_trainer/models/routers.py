"""A model's routers, and the balancing loss that its config asks for."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..runtime.errors import UserError
from .names import plain_name, unwrap

_USUAL_LOSS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
"""The arguments of transformers' `load_balancing_loss_func`, in the models that share one formula."""


@dataclass(frozen=True)
class Balancing:
    routers: dict[nn.Module, int]
    """With the place of the logits among each one's outputs."""
    top_k: int
    coefficient: float


def wants_router_logits(model: nn.Module) -> bool:
    config: Any = getattr(unwrap(model), "config", None)
    text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None
    return bool(getattr(text, "output_router_logits", False))


def balancing_of(model: nn.Module) -> Balancing | None:
    """None unless the config has `output_router_logits`."""
    if not wants_router_logits(model):
        return None
    plain: Any = unwrap(model)
    routers = _routers(plain)

    def setting(*keys: str) -> Any:
        values = (getattr(owner, key, None) for owner in (plain, plain.config.get_text_config()) for key in keys)
        return next((value for value in values if value is not None), None)

    top_k, coefficient = setting("num_experts_per_tok"), setting("router_aux_loss_coef", "aux_loss_coef")
    if not routers or not all(map(_has_usual_loss, routers)) or top_k is None or coefficient is None:
        raise UserError(
            f"output_router_logits asks for a balancing loss, and this {plain.config.model_type} model has no router "
            "with transformers' usual one.\nSet model.config.output_router_logits=false."
        )
    return Balancing(routers, top_k, coefficient)


def _routers(model: nn.Module) -> dict[nn.Module, int]:
    """Those whose logits transformers would collect."""
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    found = {}
    for wanted in filter(None, (part.can_record_outputs.get("router_logits") for part in parts)):
        for recorder in wanted if isinstance(wanted, list) else [wanted]:
            inside = f".{recorder.layer_name.strip('.')}." if recorder.layer_name else ""
            for name, module in model.named_modules():
                if isinstance(module, recorder.target_class) and inside in f".{plain_name(name)}.":
                    found[module] = recorder.index
    return found


def _has_usual_loss(router: nn.Module) -> bool:
    function = getattr(sys.modules[type(router).__module__], "load_balancing_loss_func", None)
    return function is not None and list(inspect.signature(function).parameters) == _USUAL_LOSS


def leave_balancing_to_the_step(model: nn.Module) -> None:
    """The model's own loss would be over a packed row, and the hooks that collect its logits can't be compiled."""
    if wants_router_logits(model):
        for module in unwrap(model).modules():
            if isinstance(module, PreTrainedModel) and "router_logits" in module.can_record_outputs:
                module.register_forward_pre_hook(_unless_asked, with_kwargs=True)


def _unless_asked(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"output_router_logits": bool(kwargs.get("output_router_logits"))}
