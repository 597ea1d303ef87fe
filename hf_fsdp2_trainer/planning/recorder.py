"""Watches every operation of a step, and writes down what it allocates, computes and sends."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..parallel.activation_offload import host_buffer
from . import kernels
from .casts import Casts
from .fakes import tensors_in
from .timeline import ACTIVATIONS, GATHERED, GRADIENTS, OPTIMIZER, WEIGHTS, Allocation, Span, Transfer, Work

_FSDP, _FLOAT8, _HOST_BUFFER, _SHAPES_ONLY = "fsdp", "float8", "host buffer", "shapes only"


def _caller() -> str | None:
    """Who asked for the operation in hand, if that says what its result is for."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code is host_buffer.__code__:
            return _HOST_BUFFER
        if code.co_filename.endswith(("_fsdp_collectives.py", "_fsdp_param.py", "_fsdp_param_group.py")):
            return _FSDP
        if code.co_filename.endswith(("float8_utils.py", "float8_training_tensor.py", "float8_ops.py")):
            return _FLOAT8
        if code.co_filename.endswith("_sharding_prop.py"):  # DTensor tries an operation at its global size
            return _SHAPES_ONLY
        frame = frame.f_back
    return None


def _only_looks(func: Any, args: Any) -> bool:
    """A view. Inside a tensor subclass, `contiguous` comes under its own name even where it copies."""
    if func is torch.ops.aten.contiguous.default:
        return args[0].is_contiguous()
    return func.is_view and func is not torch.ops.aten.lift_fresh.default


class Recorder(TorchDispatchMode):
    """Everything is traced on the CPU device. On a `gpu`, the recorder tells host from device by purpose."""

    def __init__(self, *, gpu: bool, cpu_offload: bool, head_shape: Any, compiled: bool = False) -> None:
        super().__init__()
        self._casts = Casts(self._allocation, compiled=compiled)
        self._compiled = compiled
        self._unread: dict[Allocation | None, tuple[Work, list[tuple[str, float]]]] = {}  # products' costs, by result
        self._head_shape = head_shape  # the loss sums the head's whole gradient in a tensor of its own
        self.gpu, self.offload = gpu, gpu and cpu_offload
        self.spans = [Span("load")]
        self._live: dict[int, tuple[Allocation, Any]] = {}
        self._resizable: set[int] = set()
        self.on_host = False  # whether new tensors are the host's
        self.eager: set[str] = set()  # the passes of a module that is never compiled, while they run

    @property
    def phase(self) -> str:
        return self.spans[-1].phase

    @property
    def _stays_eager(self) -> bool:
        """With gradients on in a backward pass, checkpointing is computing the rest of the block again."""
        return "forward" in self.eager or ("backward" in self.eager and not torch.is_grad_enabled())

    def begin(self, span: Span) -> None:
        self._look_for_resizes()
        self._casts.begin()
        self.eager.clear()
        self.spans.append(span)

    def finish(self) -> list[Span]:
        # A checkpointed block may compute its last product again for nothing. A compiler leaves out it and its casts.
        for work, costs in self._unread.values():
            for kind, cost in costs:
                work.add(kind, -cost)
        spans, self.spans = self.spans, [Span("over")]
        return spans

    def hold(self, tensor: torch.Tensor) -> None:
        """Count a tensor that was made before the recording."""
        self._watch(tensor, None, set())

    def label(self, tensors: Iterable[Any], kind: str, copies: int) -> None:
        """Say what these shards are, and have been since they were made."""
        for tensor in tensors:
            if allocation := self._allocation(tensor._local_tensor if isinstance(tensor, DTensor) else tensor):
                allocation.kind, allocation.copies, allocation.lasting = kind, copies, kind == OPTIMIZER
                allocation.on_host, allocation.pinned = self.offload, self.offload and kind == WEIGHTS

    def relabel_leftovers(self, kind: str) -> None:
        """Say what FSDP's buffers that are still there hold."""
        self._look_for_resizes()
        for allocation, _ in self._live.values():
            if allocation.kind == GATHERED and allocation.size:
                allocation.kind = kind

    def keep_gradient(self, grad: Any) -> None:
        """FSDP has reduced a block's gradients into one buffer, and has made or added to `grad`."""
        local = grad._local_tensor
        allocation = self._allocation(local)
        if allocation is None:
            return
        if not self.offload:
            allocation.kind = GRADIENTS
            return
        # A GPU copies each gradient to the host and drops the buffer. On the CPU device that is no copy.
        self.spans[-1].work.link_bytes += local.nbytes
        if self.phase == "first":
            self._resize(Allocation(GRADIENTS, on_host=True, pinned=True), local.nbytes)
            self._resize(allocation, 0)
            key = id(local.untyped_storage())
            self._resizable.discard(key)
            self._live[key] = Allocation(GRADIENTS, on_host=True), self._live[key][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace == "prim" or _only_looks(func, args):
            return result
        caller = _caller()
        if caller == _SHAPES_ONLY:
            return result
        name, inputs, outputs = func._opname, tensors_in([args, kwargs]), tensors_in(result)
        self._look_for_resizes()
        if name == "chunk_cat":  # a block's whole gradients, on their way to the reduce-scatter
            for allocation in filter(None, map(self._allocation, args[0])):
                allocation.kind = GATHERED
        known = {id(tensor.untyped_storage()) for tensor in inputs if tensor.layout == torch.strided}
        for tensor in outputs:
            self._watch(tensor, caller, known)
        if caller == _FSDP:
            # FSDP frees and refills gathered weights by resizing their storage, which is not an operation.
            self._resizable.update(key for key in known if key in self._live and self._live[key][0].kind == GATHERED)
            self._look_for_resizes()
        if self.gpu and (scratch := kernels.gpu_scratch(name, args)):
            self._borrow(ACTIVATIONS, scratch)
        self._count(func, args, kwargs, result, inputs, caller)
        return result

    # Memory

    def _allocation(self, tensor: torch.Tensor) -> Allocation | None:
        found = self._live.get(id(tensor.untyped_storage())) if tensor.layout == torch.strided else None
        return found[0] if found else None

    def _watch(self, tensor: torch.Tensor, caller: str | None, known: set[int]) -> None:
        if tensor.is_meta or tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live or key in known:
            return
        allocation = Allocation(GATHERED if caller == _FSDP or tensor.shape == self._head_shape else ACTIVATIONS)
        updating = self.offload and self.phase == "update"
        allocation.pinned = self.gpu and caller == _HOST_BUFFER
        allocation.on_host = allocation.pinned or updating or self.on_host
        self._live[key] = allocation, weakref.ref(storage, lambda _: self._forget(key))
        self._resize(allocation, storage.nbytes())

    def _forget(self, key: int) -> None:
        self._resizable.discard(key)
        self._resize(self._live.pop(key)[0], 0)

    def _resize(self, allocation: Allocation, size: int) -> None:
        if size != allocation.size:
            self.spans[-1].changes.append((allocation, allocation.size, size))
            allocation.size = size

    def _look_for_resizes(self) -> None:
        sizes = []
        for key in list(self._resizable):
            found = self._live.get(key)
            if found is not None and (storage := found[1]()) is not None:
                sizes.append((found[0], storage.nbytes()))
                if not sizes[-1][1]:
                    self._resizable.discard(key)
        # What has shrunk did so before the operation in hand.
        for allocation, size in sorted(sizes, key=lambda pair: pair[1] > pair[0].size):
            self._resize(allocation, size)

    def _borrow(self, kind: str, size: int) -> None:
        allocation = Allocation(kind)
        self._resize(allocation, size)
        self._resize(allocation, 0)

    # Work

    def _count(self, func: Any, args: Any, kwargs: Any, result: Any, inputs: Any, caller: str | None) -> None:
        name, work, updating = func._opname, self.spans[-1].work, self.phase == "update"
        for tensor in inputs if self._unread and name != "_unsafe_view" else ():
            self._unread.pop(self._allocation(tensor), None)
        if name in kernels.COLLECTIVES:
            self._count_collective(name, args, blocking=caller != _FSDP)
            work.launches += 1
        elif flops := kernels.attention_flops(name, args, kwargs):
            work.attention_flops += flops
            work.launches += 1
        elif flops := kernels.matmul_flops(func, args, kwargs, result):
            self._count_product(flops, inputs, tensors_in(result))
        elif "empty" in name or name == "_unsafe_view" or (updating and name.startswith("zeros")):
            return  # no kernel, or the optimizer's states, which only the first step makes
        elif caller == _FLOAT8:
            self._casts.count(work, name, *kernels.read_and_written(func, args, kwargs, result))
        elif caller == _FSDP and name == "add_":
            work.summed_bytes += args[0].nbytes
            work.summed_on_host = self.offload
        else:
            by_weights = caller == _FSDP or updating or name == "nf4_unpack"
            self._count_bytes(*kernels.read_and_written(func, args, kwargs, result), by_weights=by_weights)

    def _count_product(self, flops: float, inputs: Any, outputs: Any) -> None:
        work, moved = self.spans[-1].work, sum(tensor.nbytes for tensor in [*inputs, *outputs])
        factors = [tensor for tensor in inputs if tensor.is_floating_point() and tensor.ndim > 1]
        work.launches += 1
        in_float8 = factors[0].itemsize == 1
        kind, cost = "fp8_flops" if in_float8 else "matmul_flops", flops
        if factors[0].dtype == torch.float32:
            kind = "fp32_flops"
        elif flops < kernels.THIN * moved:
            kind, cost = "unfused_bytes", moved
        costs = [(kind, cost), *(self._casts.writes(factors[:2]) if in_float8 else ())]
        for each in costs:
            work.add(*each)
        if self._compiled and self.spans[-1].in_block and not self._stays_eager:
            self._unread[self._allocation(outputs[0])] = work, costs

    def _count_bytes(self, inputs: Any, outputs: Any, *, by_weights: bool) -> None:
        work = self.spans[-1].work
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in [*inputs, *outputs])
        read, written = (
            sum(each.nbytes for each in side if getattr(self._allocation(each), "on_host", False))
            for side in (inputs, outputs)
        )
        if (read and written) or ((read or written) and self.phase == "update"):
            work.host_bytes += moved
        elif read or written:
            work.link_bytes += read + written
            if by_weights:  # an offloaded shard is brought to the GPU before it is cast or gathered
                self._borrow(GATHERED, read)
        elif by_weights:
            work.weight_bytes += moved
            work.launches += 1
        elif self._stays_eager:
            work.unfused_bytes += moved
            work.launches += 1
        else:
            work.memory_bytes += moved
            work.elementwise_launches += 1

    def _count_collective(self, name: str, args: Any, *, blocking: bool) -> None:
        kind, buffer, group = kernels.COLLECTIVES[name]
        members = dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[group]))
        if (count := len(members)) > 1:
            transfer, work = Transfer(kind, count, members[1] - members[0], blocking), self.spans[-1].work
            whole = sum(tensor.nbytes for tensor in tensors_in(args[buffer]))
            laps = 2 if kind == "all_reduce" else 1
            work.sent[transfer] += whole * (count - 1) // count * laps
            by_ring = kind in ("all_gather", "reduce_scatter")
            if blocking and by_ring:
                work.awaited_hops += count - 1
            else:
                work.hops += (count - 1) * laps
            if by_ring and not self.gpu:  # gloo runs these on a copy of the whole buffer
                self._borrow(ACTIVATIONS if blocking else GATHERED, whole)
