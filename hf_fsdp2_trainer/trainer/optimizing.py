"""The part of the trainer that turns sharded gradients into an update."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from .. import optim
from ..models.lora import parts_meant
from ..parallel import gradients
from ..parallel.fsdp import reshard
from ..parallel.sharded_model import ShardedModel
from ..recipe.model_config import Part
from ..recipe.sharding_config import ShardingConfig
from ..runtime import console
from ..runtime.errors import Failure, UserError
from .meter import Meter

MOST_SKIPPED_IN_A_ROW = 5


def follow_shards(optimizer: torch.optim.Optimizer | None, cls_and_kwargs: Any, sharded: ShardedModel) -> None:
    """Point parameter groups that were made for the whole model at the shards."""

    def moved(item: Any) -> Any:
        if isinstance(item, dict):
            return item | {"params": [moved(each) for each in _listed(item["params"])]}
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


def _listed(weights: Any) -> list[Any]:
    return [weights] if isinstance(weights, Tensor) else list(weights)


class Optimizing(Trainer):
    sharded: ShardedModel
    meter: Meter
    _learning_rates: Mapping[Part, float]
    _skipped_in_a_row = 0

    def _rows_of_step(self) -> str:
        raise NotImplementedError

    def get_optimizer_cls_and_kwargs(self, args: Any = None, model: Any = None) -> tuple[Any, Any]:  # type: ignore[override]
        if not isinstance(self, Optimizing):  # called on the class, as the stock static method can be
            return Trainer.get_optimizer_cls_and_kwargs(self, args)
        stochastic = self.sharded.sharding.precision == "bf16"
        return optim.choose(args, self.model if model is None else model, stochastic=stochastic)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return self.optimizer
        reshard(self.model)
        optimizer = super().create_optimizer(model)
        parts = parts_meant(self._learning_rates, self.model, "model.learning_rates")
        part_of = {self.model.get_parameter(name): part for name, part in parts.items()}
        for group in list(optimizer.param_groups) if parts else ():
            weights = group["params"]
            group["params"] = [weight for weight in weights if weight not in part_of]
            for part, rate in sorted(self._learning_rates.items()):
                if own := [weight for weight in weights if part_of.get(weight) == part]:
                    optimizer.add_param_group({**group, "params": own, "lr": rate})
        return optimizer

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        reshard(self.model)
        prepared = super()._prepare_for_training(*args, **kwargs)
        shards = set(self.model.parameters())
        if any(weight not in shards for group in self.optimizer.param_groups for weight in group["params"]):
            raise UserError(
                "The optimizer holds parameters that are not the sharded model's, so they would not be trained.\n"
                "Take them from trainer.model after the trainer is built, or pass the optimizer as `optimizers`."
            )
        self._skipped_in_a_row = 0
        return prepared

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm = self._checked_norm()
        gradients.clip(model, norm, self.args.max_grad_norm)
        return norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self._checked_norm() if grad_norm is None else grad_norm

    def _checked_norm(self) -> Tensor:
        """If it or the loss is not finite, every rank drops its gradients, so the update does nothing."""
        reshard(self.model)
        norm, loss = gradients.norm_and_loss(self.model, self.sharded.layout, self.meter.take_step_loss())
        values = torch.stack([loss, norm]).tolist()  # the step's one wait for the device
        if all(map(math.isfinite, values)):
            self._skipped_in_a_row = 0
            self.meter.end_step(values[0])
            return norm
        self.model.zero_grad()
        self.meter.end_step(None)
        self._skipped_in_a_row += 1
        step = self.state.global_step + 1
        console.warn(
            f"step {step} is skipped: its loss is {values[0]:.4g} and its gradient norm {values[1]:.4g}. "
            f"Its rows: {self._rows_of_step()}."
        )
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise Failure(
                f"steps {step - self._skipped_in_a_row + 1} to {step} all had a loss or gradient that is not "
                "finite, so the run ends.\nLook at the rows above, or lower training.learning_rate and name an "
                "earlier checkpoint in training.resume_from_checkpoint."
            )
        return norm

    def _check_optimizer(self, sharding: ShardingConfig, *, own: bool) -> None:
        if not own:
            optim.check(self.args, stochastic=sharding.precision == "bf16")
        elif sharding.precision == "bf16":
            raise UserError(
                "sharding.precision=bf16 needs our optimizer, which rounds stochastically. "
                "Use precision=mixed with your own."
            )

    def _check_learning_rates(self, *, own_optimizer: bool) -> None:
        model = self.sharded.model
        parts = parts_meant(self._learning_rates, model, "model.learning_rates")
        trained = {part for name, part in parts.items() if model.get_parameter(name).requires_grad}
        if frozen := sorted(set(self._learning_rates) - trained):
            raise UserError(f"model.learning_rates.{frozen[0]}: no weight of that part is trained. Remove the rate.")
        if parts and own_optimizer:
            raise UserError("model.learning_rates can't change your own optimizer. Set the rates in its groups.")
