"""From `training.optim` to an optimizer that works on shards."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import Trainer, TrainingArguments

from ..runtime.errors import UserError
from .adamw import LeanAdamW

EIGHT_BIT = "adamw_torch_8bit"
ADAMW = ("adamw_torch_fused", "adamw_torch")
# Each updates an element from that element's own history, so a shard is as good as the whole.
ON_SHARDS = (*ADAMW, EIGHT_BIT, "sgd", "adagrad", "rmsprop")


def check(args: TrainingArguments, *, stochastic: bool) -> None:
    """Refuse what `choose` could not honour. `stochastic` is `sharding.precision: bf16`."""
    name = getattr(args.optim, "value", args.optim)
    if name not in ON_SHARDS:
        remedy = f"For 8-bit states, use {EIGHT_BIT}." if "bit" in name else f"Use {', '.join(ON_SHARDS)}."
        raise UserError(f"training.optim: {name} is not an optimizer that works on weights sharded by FSDP2.\n{remedy}")
    if stochastic and name not in (*ADAMW, EIGHT_BIT):
        raise UserError(
            f"training.optim: {name} can't round stochastically, so sharding.precision=bf16 would lose "
            f"its small updates.\nUse {ADAMW[0]} or {EIGHT_BIT}, or set sharding.precision=mixed."
        )
    if args.optim_args and (stochastic or name == EIGHT_BIT):
        raise UserError(
            f"training.optim_args: {name} takes none here. bf16 weights are always rounded stochastically, "
            "and the block size is fixed.\nRemove training.optim_args."
        )


def choose(args: TrainingArguments, model: nn.Module, *, stochastic: bool) -> tuple[Any, dict[str, Any]]:
    """The optimizer's class and keywords, as `Trainer.get_optimizer_cls_and_kwargs` gives them."""
    check(args, stochastic=stochastic)
    if stochastic or args.optim == EIGHT_BIT:
        return LeanAdamW, {
            "lr": args.learning_rate,
            "betas": (args.adam_beta1, args.adam_beta2),
            "eps": args.adam_epsilon,
            "eight_bit": args.optim == EIGHT_BIT,
            "full_size": _vocabulary_weights(model),
            "seed": args.seed,
        }
    cls, kwargs = Trainer.get_optimizer_cls_and_kwargs(args, model)
    if not kwargs.get("fused"):
        # On a GPU the default is `foreach`, whose scratch is as large as all the shards together.
        kwargs["foreach"] = False
    return cls, kwargs


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrapper, which takes no hooks and hides the class. None stays None."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _vocabulary_weights(model: Any) -> list[torch.Tensor]:
    """The embeddings and the head. Most of their rows get a gradient rarely, and then a large one."""
    modules = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return [param for module in [*modules, head] if module is not None for param in module.parameters()]
