"""Which layers tensor parallelism splits, from the plan that transformers publishes with the model."""

import math
import re
from dataclasses import dataclass
from typing import Any

from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper
from torch import nn

from ..models.names import unwrap
from ..runtime.errors import UserError
from .context import choices, divisors
from .fp8 import ALIGNMENT

_COLUMNS, _ROWS = "colwise", "rowwise"
_LEFT_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
"""Each rank gets a share of such a weight's gradient. FSDP adds the shares up, as it shards it over all ranks."""

_ATTENTION = {f"layers.*.self_attn.{name}_proj": _ROWS if name == "o" else _COLUMNS for name in "qkvo"}
_UNPUBLISHED = {"gpt_oss": _ATTENTION}
"""transformers divides only this family's experts."""


@dataclass(frozen=True)
class TensorPlan:
    """Attention or an MLP starts with layers whose outputs are split, and ends with one whose inputs are."""

    modules: list[nn.Module]
    columns: list[Any]
    rows: list[Any]
    counts: dict[str, int]
    """What a group must divide, by name."""

    @property
    def sizes(self) -> list[int]:
        """Of the groups that it can be split over."""
        return divisors(math.gcd(*self.counts.values()))

    def check(self, size: int, ranks: int = 0) -> None:
        """The sizes that are offered in place of `size` also divide `ranks`."""
        for name, count in self.counts.items():
            if count % size:
                raise UserError(
                    f"sharding.tensor_parallel={size} does not divide the model's {count} {name}.\n"
                    f"Set it to {choices([each for each in self.sizes if ranks % each == 0])}."
                )


def tensor_plan(model: nn.Module, *, fp8: bool = False) -> TensorPlan:
    """For the language model. Raises if it can't be split."""
    plain: Any = unwrap(model)
    config = plain.config.get_text_config()

    def refuse(problem: str) -> UserError:
        return UserError(
            f"sharding.tensor_parallel can't split this {plain.config.model_type} model: {problem}.\n"
            "Set it to 1. sharding.context_parallel also lets several ranks share an example."
        )

    published = _UNPUBLISHED.get(config.model_type) or getattr(config, "base_model_tp_plan", None) or {}
    named = dict(plain.get_decoder().named_modules())
    # Embeddings are left whole: each rank looks up its own tokens.
    patterns = {name: pattern for name in named if "*" in (pattern := re.sub(r"\.\d+\.", ".*.", name, count=1))}
    styles = {name: published[pattern] for name, pattern in patterns.items() if pattern in published}
    if not (styles := {name: style for name, style in styles.items() if style not in _LEFT_WHOLE}):
        raise refuse("transformers has no tensor plan for it")
    by_parent: dict[str, set[str]] = {}
    for name, style in styles.items():
        if style not in (_COLUMNS, _ROWS):
            raise refuse(f"its plan has {name} as {style}, and only {_COLUMNS} and {_ROWS} are supported")
        if problem := _why_not_splittable(named[name]):
            raise refuse(f"{name} {problem}")
        by_parent.setdefault(name.rpartition(".")[0], set()).add(style)
    for name, module in named.items():
        wanted = name in by_parent or (name in patterns and hasattr(module, "is_causal"))
        if wanted and (name not in patterns or by_parent.get(name) != {_COLUMNS, _ROWS}):
            raise refuse(f"its plan does not split {name} from end to end")
        # The next two would run, and split less than the plan says or give other numbers.
        inside = f"{patterns.get(name)}."
        if isinstance(module, ModulesToSaveWrapper) and any(pattern.startswith(inside) for pattern in published):
            raise refuse(f"{name} is among lora.modules_to_save, and the plan splits its layers")
        if wanted and getattr(module, "activation_sparsity", None):
            raise refuse(f"{name} keeps the largest activations of its whole width")

    columns, rows = ([name for name in styles if styles[name] == style] for style in (_COLUMNS, _ROWS))
    counts = {"attention heads": shared_heads(config)}
    counts["key and value heads"] = shared_heads(config, "num_key_value_heads") or shared_heads(config)
    counts |= {f"outputs of {name}": named[name].out_features for name in columns}
    for name in columns if fp8 else ():
        if not named[name].out_features % ALIGNMENT:
            counts[f"float8 tiles of {ALIGNMENT} outputs in {name}"] = named[name].out_features // ALIGNMENT
    modules, first, last = ([named[name] for name in names] for names in (by_parent, columns, rows))
    return TensorPlan(modules, first, last, counts)


def shared_heads(config: Any, key: str = "num_attention_heads") -> int:
    """The largest count that divides every layer's, or 0 for none. Where they differ, the config won't give one."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return math.gcd(*(getattr(layer, key, None) or 0 for layer in layers))


def _why_not_splittable(layer: Any) -> str | None:
    if isinstance(layer, lora.Linear):
        if variants := list(layer.lora_variant.values()):
            return f"has an adapter that is not plain LoRA ({type(variants[0]).__name__})"
        layer = layer.base_layer
    return None if isinstance(layer, nn.Linear) else f"is a {type(layer).__name__}, not a linear layer or plain LoRA"
