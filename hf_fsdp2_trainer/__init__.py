"""A `transformers.Trainer` on PyTorch FSDP2. The names in `__all__` are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .parallel.assembly import shard_model
    from .parallel.parking import offload
    from .recipe.data_config import DataConfig
    from .recipe.model_config import ModelConfig
    from .recipe.sharding_config import ShardingConfig
    from .runtime.cache_pytree import register_cache_pytree
    from .trainer.core import FSDP2Trainer, Trainer

__all__ = [
    "DataConfig",
    "FSDP2Trainer",
    "ModelConfig",
    "ShardingConfig",
    "Trainer",
    "offload",
    "register_cache_pytree",
    "shard_model",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "DataConfig": ".recipe.data_config",
    "FSDP2Trainer": ".trainer.core",
    "ModelConfig": ".recipe.model_config",
    "ShardingConfig": ".recipe.sharding_config",
    "Trainer": ".trainer.core",
    "offload": ".parallel.parking",
    "register_cache_pytree": ".runtime.cache_pytree",
    "shard_model": ".parallel.assembly",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
