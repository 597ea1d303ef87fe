"""Which optimizer steps the shards."""

from .adamw import LeanAdamW
from .choice import check, choose, unwrapped

__all__ = ["LeanAdamW", "check", "choose", "unwrapped"]
