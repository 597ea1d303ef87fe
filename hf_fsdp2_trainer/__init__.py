"""A `transformers.Trainer` on PyTorch FSDP2. The names in `__all__` are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import runtime  # noqa: F401  (its log filter has to come before torch)

if TYPE_CHECKING:
    from .parallel.assembly import shard_model as shard_model
    from .parallel.parking import offload as offload
    from .recipe.data_config import DataConfig as DataConfig
    from .recipe.model_config import ModelConfig as ModelConfig
    from .recipe.objective_config import ObjectiveConfig as ObjectiveConfig
    from .recipe.sharding_config import ShardingConfig as ShardingConfig
    from .runtime.cache_pytree import register_cache_pytree as register_cache_pytree
    from .trainer.core import FSDP2Trainer as FSDP2Trainer
    from .trainer.core import Trainer as Trainer
    from .trainer.seq2seq import Seq2SeqTrainer as Seq2SeqTrainer
    from .trainer.subclasses import with_fsdp2 as with_fsdp2

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "DataConfig": ".recipe.data_config",
    "FSDP2Trainer": ".trainer.core",
    "ModelConfig": ".recipe.model_config",
    "Seq2SeqTrainer": ".trainer.seq2seq",
    "ObjectiveConfig": ".recipe.objective_config",
    "ShardingConfig": ".recipe.sharding_config",
    "Trainer": ".trainer.core",
    "offload": ".parallel.parking",
    "register_cache_pytree": ".runtime.cache_pytree",
    "shard_model": ".parallel.assembly",
    "with_fsdp2": ".trainer.subclasses",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
