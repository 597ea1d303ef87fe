"""Pointing an optimizer at the shards, and giving parts of the model rates of their own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from .. import optim
from ..models.lora import parts_meant
from ..parallel.sharded_model import ShardedModel
from ..recipe.model_config import Part
from ..runtime import ranks
from ..runtime.errors import UserError


def check_optimizer(args: TrainingArguments, *, stochastic: bool, own: bool) -> None:
    if not own:
        optim.check(args, stochastic=stochastic)
    elif stochastic:
        raise UserError(
            "sharding.precision=bf16 needs our optimizer, which rounds stochastically. "
            "Use precision=mixed with your own."
        )


def follow_shards(optimizer: torch.optim.Optimizer | None, cls_and_kwargs: Any, sharded: ShardedModel) -> None:
    """Point parameter groups that were made for the whole model at the shards."""

    def moved(item: Any) -> Any:
        if isinstance(item, dict):
            weights = [item["params"]] if isinstance(item["params"], Tensor) else item["params"]
            return item | {"params": [moved(each) for each in weights]}
        if isinstance(item, tuple):  # from named_parameters()
            return item[0], moved(item[1])
        return sharded.model.get_parameter(sharded.renamed[item]) if item in sharded.renamed else item

    if optimizer is not None:
        if any(optimizer.state.values()):
            raise UserError("The optimizer already has state for the whole model. Pass optimizer_cls_and_kwargs.")
        for group in optimizer.param_groups:
            group.update(moved(group))
    if cls_and_kwargs is not None and "params" in cls_and_kwargs[1]:
        cls_and_kwargs[1]["params"] = [moved(item) for item in cls_and_kwargs[1]["params"]]
    sharded.renamed.clear()  # its keys hold the whole weights


def check_holds_shards(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    if not any(group["params"] for group in optimizer.param_groups):
        raise UserError(
            "No weight of the model is trainable.\n"
            "Leave out lora.inference_mode, or load the adapter with is_trainable=True."
        )
    shards = set(model.parameters())
    if any(weight not in shards for group in optimizer.param_groups for weight in group["params"]):
        raise UserError(
            "The optimizer holds parameters that are not the sharded model's, so they would not be trained.\n"
            "Take them from trainer.model after the trainer is built, or pass the optimizer as `optimizers`."
        )
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight.ndim and not isinstance(weight, DTensor) and ranks.world_size() > 1:
            raise UserError(
                f"{name} was added after the model was sharded, so each rank would train a copy of its own.\n"
                "Add adapters and layers before the first trainer is built, or save the model and load it again."
            )


def check_rates(rates: Mapping[Part, float], model: nn.Module, *, own_optimizer: bool) -> None:
    parts = parts_meant(rates, model, "model.learning_rates")
    trained = {part for name, part in parts.items() if model.get_parameter(name).requires_grad}
    if frozen := sorted(set(rates) - trained):
        raise UserError(f"model.learning_rates.{frozen[0]}: no weight of that part is trained. Remove the rate.")
    if parts and own_optimizer:
        raise UserError("model.learning_rates can't change your own optimizer. Set the rates in its groups.")


def set_rates(optimizer: torch.optim.Optimizer, model: nn.Module, rates: Mapping[Part, float]) -> None:
    """Move each part that has a rate into groups of its own."""
    parts = parts_meant(rates, model, "model.learning_rates")
    part_of = {model.get_parameter(name): part for name, part in parts.items()}
    for group in list(optimizer.param_groups) if parts else ():
        weights = group["params"]
        group["params"] = [weight for weight in weights if weight not in part_of]
        for part, rate in sorted(rates.items()):
            if own := [weight for weight in weights if part_of.get(weight) == part]:
                optimizer.add_param_group({**group, "params": own, "lr": rate})
