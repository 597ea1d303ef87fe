"""`with_fsdp2`: our trainer, slipped between someone else's subclass and `transformers.Trainer`."""

import functools
import inspect
from typing import Any

import transformers

from ..runtime.errors import UserError
from .core import FSDP2Trainer
from .subclass_support import SubclassSupport

_SUPPORT = "_hf_fsdp2_support"
_KEYWORDS = [name for name in FSDP2Trainer.__init__.__kwdefaults__ or () if not name.startswith("_")]

_OWN_LOOP = "A loop of its own would miss the steps that keep the ranks together. Use shard_model() for such a loop."
_OWN_FILES = "Each rank holds only shards, so this would never be called. Write extra files in a callback's on_save."
_NEVER = {
    **dict.fromkeys(("_inner_training_loop", "_run_epoch"), _OWN_LOOP),
    **dict.fromkeys(("_save", "_save_optimizer_and_scheduler", "_save_rng_state"), _OWN_FILES),
}
_ONLY_AROUND_SUPER = """
    train save_model _prepare_for_training _init_training_state _maybe_log_save_evaluate _finalize_training
    _clip_grad_norm _get_grad_norm _save_checkpoint _load_from_checkpoint _load_optimizer_and_scheduler _load_best_model
    get_batch_samples __init__
""".split()  # noqa: SIM905


class _Below(FSDP2Trainer):
    """Where the subclass's `super().__init__` arrives, without the keywords that the subclass does not know."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        support = getattr(self, _SUPPORT)
        super().__init__(*args, **kwargs | support.keywords | {"_support": support})


@functools.cache
def with_fsdp2(cls: type[transformers.Trainer]) -> type[Any]:
    """A subclass of `cls` that is sharded, saved and resumed as `FSDP2Trainer` is.

        trainer = with_fsdp2(trl.DPOTrainer)(model=model, args=args, sharding=ShardingConfig(), ...)

    It takes the arguments of `cls`, and those keywords of `FSDP2Trainer` that `cls` does not have. Other
    transformers models that it keeps as attributes, such as `ref_model`, are frozen and sharded too.

    Args:
        cls: A subclass of `transformers.Trainer`. One that replaces the loop or the saving is refused.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise UserError(f"with_fsdp2 takes a subclass of transformers.Trainer, not {cls!r}. Pass the class itself.")
    if cls is transformers.Trainer or issubclass(cls, FSDP2Trainer):
        return FSDP2Trainer if cls is transformers.Trainer else cls
    _check_overrides(cls)
    constructors = [vars(each)["__init__"] for each in _between(cls) if "__init__" in vars(each)]
    taken = {name for each in constructors for name in inspect.signature(each).parameters}

    class Sharded(cls, _Below):  # type: ignore[valid-type, misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            support = SubclassSupport({key: kwargs.pop(key) for key in _KEYWORDS if key in kwargs.keys() - taken})
            setattr(self, _SUPPORT, support)
            with support.constructing():
                super().__init__(*args, **kwargs)
            support.shard_other_models(vars(self))

        def train(self, *args: Any, **kwargs: Any) -> Any:
            getattr(self, _SUPPORT).shard_other_models(vars(self))  # a script may have set one since
            return super().train(*args, **kwargs)

    Sharded.__name__ = Sharded.__qualname__ = cls.__name__
    Sharded.__doc__ = cls.__doc__
    return Sharded


def _between(cls: type) -> tuple[type, ...]:
    """The classes whose methods come before the stock Trainer's."""
    return cls.__mro__[: cls.__mro__.index(transformers.Trainer)]


def _check_overrides(cls: type) -> None:
    for owner in _between(cls):
        for name, method in vars(owner).items():
            where = f"with_fsdp2 can't shard {cls.__name__}: {owner.__name__}.{name}"
            if name in _NEVER:
                raise UserError(f"{where} replaces the stock method.\n{_NEVER[name]}")
            if name in _ONLY_AROUND_SUPER and not {"super", name} <= set(inspect.unwrap(method).__code__.co_names):
                raise UserError(
                    f"{where} does not call super().{name}(), where the work on shards is done.\n"
                    "Call that, or use shard_model() with a loop of your own."
                )
