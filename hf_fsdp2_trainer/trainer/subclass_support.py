"""What someone else's subclass needs beyond our overrides: its other models, its gathers and its settings."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, TrainingArguments

from ..checkpoint import identity
from ..data.batch.collated import gather_uneven
from ..runtime import ranks
from ..runtime.errors import UserError
from . import arguments, rank_check
from .collated_feed import CollatedFeed
from .feed import Feed
from .model_factory import ModelFactory

# TRL's.
_REFUSED = {
    "sync_ref_model": "A checkpoint does not hold the reference model, so a resume would lose its updates.",
    "precompute_ref_log_probs": "It reads the weights whole. Leave it off: the reference model is sharded. "
    "ObjectiveConfig('dpo') needs no second model at all.",
}


class SubclassSupport:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self.keywords = keywords
        """For `FSDP2Trainer`'s constructor."""
        self._restore = ExitStack()
        self._others: dict[str, Any] = {}
        self._prepared: list[torch.nn.Module] = []

    @contextmanager
    def constructing(self) -> Iterator[None]:
        """Around the subclass's constructor, in which `attach` is called."""
        with self._restore:
            yield

    def attach(self, factory: ModelFactory, feed: Feed, accelerator: Accelerator, args: TrainingArguments) -> None:
        """Our constructor is done, and the rest of the subclass's comes next."""
        for name, reason in _REFUSED.items():
            if getattr(args, name, False):
                raise UserError(f"{type(args).__name__}.{name} can't be used under with_fsdp2. {reason}")
        frozen: dict[str, Any] = {"quantize": None, "activation_checkpointing": "none", "activation_offload": False}
        sharding = dataclasses.replace(
            factory.sharding, **frozen, compile=False, blocks=None, checkpointed_blocks=None, fp8=False
        )
        self._factory = dataclasses.replace(factory, sharding=sharding, peft_config=None, packed=False)
        self._accelerator, self._args = accelerator, args
        if isinstance(feed, CollatedFeed) and factory.layout.data_size > 1:
            accelerator.gather = partial(_gather, accelerator.gather, feed)
        prepare = partial(self._prepare, accelerator.prepare_model)
        self._restore.enter_context(arguments.overridden(accelerator, prepare_model=prepare))

    def _prepare(self, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """accelerate would put all of another model on the device, and wrap it, before it can be sharded."""
        if not _is_to_be_sharded(model):
            return stock(model, *args, **kwargs)
        self._prepared.append(model)
        return model

    def shard_other_models(self, attributes: Mapping[str, Any]) -> None:
        """Those that the trainer has as attributes, alone or in a collection, or has had prepared. Collective."""
        held, self._prepared = list(_held({**attributes, "prepared": self._prepared})), []
        optimizers = [each for _, each in held if isinstance(each, torch.optim.Optimizer)]
        trained = {weight for each in optimizers for group in each.param_groups for weight in group["params"]}
        for name, model in held:
            if not _is_to_be_sharded(model):
                continue
            if not trained.isdisjoint(model.parameters()):
                raise UserError(
                    f"with_fsdp2 trains and saves one model, and would freeze {name}, which an optimizer holds.\n"
                    "Make both parts of one module, or use shard_model() with a loop of your own."
                )
            self._shard(name, model)

    def _shard(self, name: str, model: Any) -> None:
        sharded = self._factory.build(model.requires_grad_(False), self._args)
        rank_check.compare_built(sharded, files=True)
        sharded.renamed.clear()  # its keys hold the whole weights
        sharded.load()
        self._factory.introduce(model, self._accelerator)
        origin = ranks.on_main(lambda: identity.describe_model(model, sharded.source))
        self._others[f"the weights of {name}"] = origin["revision"] or origin["fingerprint"] or origin["class"]

    def settings(self, args: TrainingArguments) -> dict[str, Any]:
        """For a resume to compare: the other models, and the plain values that the subclass adds to the arguments."""
        names = [
            each.name for each in dataclasses.fields(args) if each.name not in TrainingArguments.__dataclass_fields__
        ]
        values = {name: getattr(args, name) for name in names if not name.endswith(("num_proc", "_dir"))}
        plain = bool | int | float | str | list | None
        return self._others | {f"training.{name}": each for name, each in values.items() if isinstance(each, plain)}


def _held(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        if isinstance(value, list | tuple | dict | torch.nn.ModuleList | torch.nn.ModuleDict):
            items = value.items() if isinstance(value, dict | torch.nn.ModuleDict) else enumerate(value)
            kinds = torch.nn.Module, torch.optim.Optimizer
            yield from ((f"{name}[{key}]", each) for key, each in items if isinstance(each, kinds))
        else:
            yield name, value


def _is_to_be_sharded(model: Any) -> bool:
    is_model = isinstance(model, PreTrainedModel | PeftModel)
    return is_model and not any(isinstance(module, FSDPModule) for module in model.modules())


def _gather(stock: Callable[[Any], Any], feed: CollatedFeed, data: Any) -> Any:
    """A loss may gather a value for each row. In a short last batch, ranks have fewer rows than others, or none."""
    if feed.share is None or not feed.share.is_short:
        return stock(data)
    has_rows = bool(feed.share.mine)
    return recursively_apply(lambda tensor: gather_uneven(torch.atleast_1d(tensor)[: None if has_rows else 0]), data)
