"""A cluster that is not there: a fake process group, and tensors that have shapes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # teaches fake tensors the collectives
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from ..parallel.layout import Layout
from ..recipe.sharding_config import ShardingConfig

_COUNTING = (torch.int64, torch.int32, torch.bool)
_MOST_REAL = 2**22  # elements in a new tensor


@contextmanager
def fake_cluster(ranks: int, sharding: ShardingConfig, node_size: int) -> Iterator[Layout]:
    """Be rank 0, which has the largest shards, and make fake tensors."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        # Its mesh is kept, and must hold real numbers.
        layout = Layout.of(torch.device("cpu"), sharding, node_size)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, _RealIntegers(mode):
            yield layout
    finally:
        dist.destroy_process_group()
        # DTensor would hand this cluster's meshes to the next, since they compare equal. Their groups are gone.
        _clear_sharding_prop_cache()


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [found for each in value for found in tensors_in(each)] if isinstance(value, list | tuple) else []


class _RealIntegers(TorchDispatchMode):
    """Token ids, positions, masks and image grids keep their values, because models branch on them."""

    def __init__(self, fake: FakeTensorMode) -> None:
        super().__init__()
        self.fake = fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question about a tensor, such as its device
            return func(*args, **kwargs)
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented  # a DTensor, which comes back as operations on its shard
        result = self._run(func, args, kwargs)
        # `Module.to` swaps fake parameters, and refuses to while this memo has weak references to them.
        self.fake.fake_tensor_converter.meta_converter.tensor_memo.clear()
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in([args, kwargs])
        if not inputs:
            made = func(*args, **kwargs)
            if not (isinstance(made, FakeTensor) and made.dtype in _COUNTING and made.numel() <= _MOST_REAL):
                return made
        if not inputs or (func.namespace == "aten" and all(_is_real_count(each) for each in inputs)):
            with unset_fake_temporarily():
                made = func(*args, **kwargs)
            counts = not isinstance(made, torch.Tensor) or made.dtype in _COUNTING
            return made if counts else self.fake.from_tensor(made, static_shapes=True)
        if func is torch.ops.aten.index.Tensor:
            args = (args[0], self._without_masks(args[1]))
        return func(*args, **kwargs)

    @staticmethod
    def _without_masks(indices: Any) -> list[Any]:
        """How much a mask selects depends on its values, which a fake operation would not look at."""
        plain: list[Any] = []
        with unset_fake_temporarily():
            for index in indices:
                mask = index is not None and _is_real_count(index) and index.dtype == torch.bool
                plain += index.nonzero(as_tuple=True) if mask else [index]
        return plain


def _is_real_count(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not tensor.is_meta and tensor.dtype in _COUNTING
