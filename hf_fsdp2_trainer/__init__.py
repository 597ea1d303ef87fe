"""A `transformers.Trainer` on PyTorch FSDP2. The names in `__all__` are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .assembly import shard_model
    from .cache_pytree import register_cache_pytree
    from .data.config import DataConfig
    from .models.config import ModelConfig
    from .sharding.config import ShardingConfig
    from .sharding.parking import offload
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
    "DataConfig": ".data.config",
    "FSDP2Trainer": ".trainer.core",
    "ModelConfig": ".models.config",
    "ShardingConfig": ".sharding.config",
    "Trainer": ".trainer.core",
    "offload": ".sharding.parking",
    "register_cache_pytree": ".cache_pytree",
    "shard_model": ".assembly",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
