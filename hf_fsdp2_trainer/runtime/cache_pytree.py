"""`DynamicCache` as a pytree node: `torch.export` needs it, and FSDP on XPU was reported to run out of
memory with it. We never register it unasked, and on XPU we keep it out while a sharded run is active."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from . import console, devices
from .errors import UserError

SWITCH = "HF_FSDP2_CACHE_PYTREE"


class _State:
    runs = 0
    """Active runs that keep the node out."""
    wanted = False
    """Someone asked for the node during one."""
    taken: tuple[Any, str | None, Any] | None = None
    """The registration that they removed."""


def register_cache_pytree() -> None:
    """Make `DynamicCache` a pytree node, as `torch.export` needs. Calling it again does nothing.

    While a run keeps the node out, it is registered when that run ends.
    """
    _switch()
    if _State.runs:
        _State.wanted = True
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
    switch = _switch()
    if switch == "on" or (switch == "auto" and devices.device_type() != "xpu"):
        yield
        return
    _State.runs += 1
    _take_out()
    try:
        yield
    finally:
        _State.runs -= 1
        if not _State.runs:
            _put_back()


def _take_out() -> None:
    if DynamicCache not in pytree.SUPPORTED_NODES:
        return
    name = pytree.SUPPORTED_SERIALIZED_TYPES[DynamicCache].serialized_type_name
    _State.taken = (pytree.SUPPORTED_NODES[DynamicCache], name, fx_pytree.SUPPORTED_NODES.get(DynamicCache))
    pytree._deregister_pytree_node(DynamicCache)
    if DynamicCache in fx_pytree.SUPPORTED_NODES:
        fx_pytree._deregister_pytree_flatten_spec(DynamicCache)


def _put_back() -> None:
    taken, wanted = _State.taken, _State.wanted
    _State.taken, _State.wanted = None, False
    if taken is not None and DynamicCache not in pytree.SUPPORTED_NODES:
        node, name, flatten_spec = taken
        # The private form: the public one would also register with optree, from which nothing was removed.
        pytree._private_register_pytree_node(
            DynamicCache,
            node.flatten_fn,
            node.unflatten_fn,
            serialized_type_name=name,
            flatten_with_keys_fn=node.flatten_with_keys_fn,
        )
        if flatten_spec is not None:
            fx_pytree.register_pytree_flatten_spec(DynamicCache, flatten_spec)
    if wanted:
        register_cache_pytree()
