"""Training some rows of the embeddings and the head under LoRA, as PEFT's `trainable_token_indices`."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import TrainableTokensWrapper
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from ..runtime.agreement import shown
from ..runtime.errors import UserError
from .names import unwrap
from .vocabulary import ends_of

ROWS = ".trainable_tokens_delta."
"""In the name of a parameter that holds such rows. Despite its name, it takes their place and is not added."""


def table_of(name: str) -> str:
    """The name of the weight from which such rows start. Any other name stays as it is."""
    path, is_rows, _ = name.partition(ROWS)
    return f"{path}.base_layer.weight" if is_rows else name


def listed_rows(setting: Any) -> set[int]:
    """All that a value of `trainable_token_indices` names."""
    return {row for rows in (setting.values() if isinstance(setting, Mapping) else [setting or ()]) for row in rows}


def with_rows(config: Any, model: Any, rows: Collection[int]) -> Any:
    """A new adapter's config that also trains `rows`, at each end of the model that it does not train whole."""
    if not rows or not isinstance(config, LoraConfig):
        return config
    ends = ends_of(model)
    first, last = (list(ends)[at] for at in (0, -1))
    partly = [name for name in ends if not any(_matches(name, key) for key in config.modules_to_save or ())]
    tied = first != last and ends[first].weight is ends[last].weight
    if not partly or (tied and len(partly) == 1 and config.ensure_weight_tying):
        return config
    if tied and len(partly) == 1:
        raise UserError(
            f"lora.modules_to_save trains only one of {first} and {last}, which are tied, and new tokens need both.\n"
            "Set lora.ensure_weight_tying=true, or take it off the list: the new rows learn without it."
        )
    for name in partly:
        if config.target_modules and check_target_module_exists(config, name):
            raise UserError(
                f"lora.target_modules takes in {name}, where PEFT can't train both an adapter and the rows of new "
                "tokens.\nTake it off the list or, to train all of it, move it to lora.modules_to_save."
            )
    config = copy.deepcopy(config)
    asked = config.trainable_token_indices
    if tied and getattr(model.config, "tie_word_embeddings", False):
        config.trainable_token_indices = sorted({*rows, *listed_rows(asked)})
        return config
    by_layer = dict(asked) if isinstance(asked, Mapping) else {first: asked} if asked else {}
    for name in partly:
        own = [by_layer.pop(key) for key in list(by_layer) if _matches(name, key)]
        by_layer[name] = sorted(set(rows).union(*own))
    config.trainable_token_indices = by_layer
    return config


def _matches(name: str, key: str) -> bool:
    return f".{name}".endswith(f".{key}")


def check_listed(config: Any, model: Any) -> None:
    if not (setting := getattr(config, "trainable_token_indices", None)):
        return
    if isinstance(setting, Mapping):
        layers = [
            (each, setting[key]) for name, each in model.named_modules() for key in setting if _matches(name, key)
        ]
    else:
        layers = [(model.get_input_embeddings(), setting)]
    for layer, rows in layers:
        size = len(layer.weight)
        if len(set(rows) & set(range(size))) != len(rows):
            raise UserError(
                f"lora.trainable_token_indices takes different numbers from 0 to {size - 1}, not {shown(rows)}.\n"
                "For a new token, set model.add_tokens."
            )


def check_learning(model: nn.Module) -> None:
    for name, end in ends_of(unwrap(model)).items():
        if not any(weight.requires_grad for weight in end.parameters()):
            raise UserError(
                f"model.freeze takes in {name}, so the new tokens could not learn.\n"
                "Take `embeddings` and `language` off the list. With `lora`, only the new rows of it are trained."
            )


class _RowsAlone(TrainableTokensLayer):
    """PEFT's numbers. Its own layer copies the whole matrix at each call, and takes the gradient of all of it."""

    rows_adapter: str
    row_numbers: Tensor
    row_places: Tensor
    """For each token, its place among the trained rows, or -1."""

    @property
    def is_in_use(self) -> bool:
        return not (self.disable_adapters or self.merged) and self.active_adapters == [self.rows_adapter]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_in_use:
            return super().forward(x, *args, **kwargs)
        base: Any = self.base_layer
        output, rows = base(x), self.trainable_tokens_delta[self.rows_adapter].to(base.weight.dtype)
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else base.bias[self.row_numbers]
            return output.index_copy_(-1, self.row_numbers, linear(x, rows, bias))
        listed, places = self.token_indices[self.rows_adapter], self.row_places[x]
        padding = listed.index(base.padding_idx) if base.padding_idx in listed else None
        own = embedding(places.clamp(min=0), rows, padding)
        if (scale := self._get_embed_scale()) is not None:
            own = own * scale.to(own.dtype)
        return torch.where(places[..., None] >= 0, own, output)


def split_rows(end: nn.Module) -> tuple[Any, Tensor | None, Tensor | None]:
    """The layer under an end's trained rows, those rows, and their numbers. Any other end stays as it is."""
    layer: Any = end.token_adapter if isinstance(end, TrainableTokensWrapper) else None
    if not (isinstance(layer, _RowsAlone) and layer.is_in_use):
        return end, None, None
    return layer.base_layer, layer.trainable_tokens_delta[layer.rows_adapter], layer.row_numbers


def compute_rows_alone(model: nn.Module, device: torch.device) -> None:
    """Before sharding."""
    layer: Any
    for layer in model.modules():
        if type(layer) is TrainableTokensLayer and len(layer.token_indices) == 1:
            ((adapter, rows),) = layer.token_indices.items()
            places = torch.full((len(layer.get_base_layer().weight),), -1)
            places[rows] = torch.arange(len(rows))
            layer.__class__ = _RowsAlone
            # Not buffers, which would be looked for in files.
            numbers = torch.tensor(rows, dtype=torch.long, device=device)
            vars(layer).update(rows_adapter=adapter, row_numbers=numbers, row_places=places.to(device))
