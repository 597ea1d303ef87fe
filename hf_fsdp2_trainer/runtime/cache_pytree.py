"""`DynamicCache` as a pytree node: `torch.export` needs it, and FSDP on XPU was reported to run out of
memory with it. We never register it unasked, and on XPU we keep it out while a sharded run is active."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from . import console, devices
from .errors import UserError

SWITCH = "HF_FSDP2_CACHE_PYTREE"

_runs = 0  # the active ones that keep the node out
_after_runs: list[Callable[[], None]] = []


def register_cache_pytree() -> None:
    """Make `DynamicCache` a pytree node, as `torch.export` needs. Calling it again does nothing.

    While a run keeps the node out, it is registered when that run ends.
    """
    _switch()
    if _runs:
        _after_runs.insert(0, register_cache_pytree)
        console.warn(f"DynamicCache is registered when the sharded run ends. Set {SWITCH}=on to have it now.")
    elif DynamicCache not in pytree.SUPPORTED_NODES:
        from transformers.integrations.executorch import register_dynamic_cache_export_support

        register_dynamic_cache_export_support()


def _switch() -> str:
    value = os.environ.get(SWITCH, "").strip().lower() or "auto"
    if value not in ("auto", "on", "off"):
        raise UserError(f"{SWITCH} is {value!r}. Set it to auto, on or off.")
    return value


@contextmanager
def sharded_run() -> Iterator[None]:
    """Keep the node out for the duration, if the device or the switch says so."""
    global _runs
    switch = _switch()
    if switch == "on" or (switch == "auto" and devices.device_type() != "xpu"):
        yield
        return
    _runs += 1
    if DynamicCache in pytree.SUPPORTED_NODES:
        _after_runs.append(_take_out())
    try:
        yield
    finally:
        _runs -= 1
        while _after_runs and not _runs:
            _after_runs.pop()()


def _take_out() -> Callable[[], None]:
    """Returns what puts the node back."""
    node, flatten_spec = pytree.SUPPORTED_NODES[DynamicCache], fx_pytree.SUPPORTED_NODES.get(DynamicCache)
    functions = {key: getattr(node, key) for key in ("flatten_fn", "unflatten_fn", "flatten_with_keys_fn")}
    name = pytree.SUPPORTED_SERIALIZED_TYPES[DynamicCache].serialized_type_name
    pytree._deregister_pytree_node(DynamicCache)
    if flatten_spec is not None:
        fx_pytree._deregister_pytree_flatten_spec(DynamicCache)

    def put_back() -> None:
        if DynamicCache not in pytree.SUPPORTED_NODES:
            # The private form: the public one would also register with optree, from which nothing was removed.
            pytree._private_register_pytree_node(DynamicCache, **functions, serialized_type_name=name)
            if flatten_spec is not None:
                fx_pytree.register_pytree_flatten_spec(DynamicCache, flatten_spec)

    return put_back
