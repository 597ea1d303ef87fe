"""Optimizer, scheduler and random state, as tensors and JSON. Restoring it runs no code from a file."""

import contextlib
import math
import random
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.optimization import GreedyLR

from ..optim import LeanAdamW
from ..runtime.errors import UserError
from ..runtime.region import Region, local, placed_like
from ..weights.stored import Stored

_RESTARTS_PLATEAU = re.compile(r"learning.rates?\S* was|scheduler(_type)? was")
_PLATEAU_PROGRESS = {
    *("best", "num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter", "last_epoch", "_last_lr"),
    "_streaming_avg",
}


def encode(value: Any) -> Any:
    """JSON that keeps tuples, small tensors and keys that are not text. TypeError for anything else."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        return [encode(each) for each in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[encode(key), encode(each)] for key, each in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist()}
    raise TypeError(f"a {type(value).__name__} can't be saved without pickle")


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return torch.tensor(content)
    makers: dict[str, Any] = {"tuple": tuple, "dict": dict, "counter": lambda pairs: Counter(dict(pairs))}
    return makers[kind](decode(content))


def _plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """What is left out, such as a schedule's function, the resumed script makes again."""
    kept = {}
    for key, value in values.items():
        with contextlib.suppress(TypeError):
            kept[key] = encode(value)
    return kept


def optimizer_state(
    model: nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors by `parameter/entry`, and JSON for the rest."""
    tensors: dict[str, torch.Tensor] = {}
    entries = {}
    names = {id(param): name for name, param in model.named_parameters()}
    for param, state in optimizer.state.items():
        try:
            if id(param) not in names:
                raise TypeError("it trains a tensor that is not in the model")
            name = names[id(param)]
            entries[name] = {key: _entry(param, key, value) for key, value in state.items()}
        except TypeError as error:
            raise UserError(
                f"the state of {type(optimizer).__name__} can't be saved in a checkpoint: {error}.\n"
                "Use another optimizer (training.optim), or set save_only_model."
            ) from None
        tensors |= {f"{name}/{key}": value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return tensors, entries


def _entry(param: Any, key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, torch.Tensor):
        return {"value": encode(value)}
    if not isinstance(value, DTensor):
        like_weight = not isinstance(param, DTensor) and key != "step" and value.shape[:1] == param.shape[:1]
        return {"tensor": "rows" if like_weight else "whole"}
    if value.placements != param.placements or value.shape[:1] != param.shape[:1]:
        raise TypeError("it is not sharded like the weights")
    if type(local(value)) is not torch.Tensor:
        raise TypeError(f"its shards are {type(local(value)).__name__}s")
    return {"tensor": "rows"}


def restore_optimizer(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    entries: Mapping[str, Any],
    tensors: Mapping[str, Stored],
    weights: Mapping[str, Stored],
) -> None:
    """Not through `load_state_dict`, which wants everything in memory twice and casts 8-bit codes."""
    names = {id(param): name for name, param in model.named_parameters()}
    for group in optimizer.param_groups:
        for param in group["params"]:
            name = names.get(id(param), "")
            if not entries.get(name):
                continue  # it has had no gradient yet
            if name not in weights:
                raise UserError(f"the checkpoint lacks {name}, which had been trained. Name an earlier one.")
            state = {}
            for key, entry in entries[name].items():
                if "value" in entry:
                    state[key] = decode(entry["value"])
                elif entry["tensor"] == "whole":
                    state[key] = tensors[f"{name}/{key}"].whole()
                else:
                    stored = tensors[f"{name}/{key}"]
                    like_weight = (stored.shape, stored.dtype) == (weights[name].shape, weights[name].dtype)
                    follows = like_weight and "root_codes" not in entries[name]
                    values = stored.to(param.dtype if follows else None).part(Region.of(param, stored.shape))
                    state[key] = placed_like(param, values, stored.shape)
            if hasattr(optimizer, "adopt_state"):
                state = optimizer.adopt_state(param, state)
            elif "root_codes" in state:
                state = LeanAdamW([param]).adopt_state(param, state)
            for key, value in state.items():
                on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
                if type(value) is torch.Tensor and not on_host:
                    state[key] = value.to(param.device)
            optimizer.state[param] = state


def schedule_state(optimizer: torch.optim.Optimizer, scheduler: Any) -> dict[str, Any]:
    # Flags such as `fused` belong to the machine, not to the run.
    groups = [
        _plain_values({key: value for key, value in group.items() if isinstance(value, float | tuple | torch.Tensor)})
        for group in optimizer.param_groups
    ]
    return {"groups": groups, "scheduler": _plain_values(scheduler.state_dict())}


def restore_schedule(
    optimizer: torch.optim.Optimizer, scheduler: Any, saved: Mapping[str, Any], changed: Collection[str]
) -> None:
    """Go on where the schedule was. `changed` tells of any new settings. Then go to the same step of the new one."""
    regrouped = len(saved["groups"]) != len(optimizer.param_groups)
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau | GreedyLR) and (changed or regrouped):
        # These follow the evaluations, not the step. Only a new rate or another schedule starts them afresh.
        if not regrouped and not any(map(_RESTARTS_PLATEAU.search, changed)):
            progress = {key: decode(value) for key, value in saved["scheduler"].items() if key in _PLATEAU_PROGRESS}
            scheduler.load_state_dict(scheduler.state_dict() | progress)
            for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
                group["lr"] = decode(values["lr"])
        return
    if changed or regrouped:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimizer has not stepped
            for _ in range(saved["scheduler"].get("last_epoch", 0)):
                scheduler.step()
        return
    state = scheduler.state_dict()
    scheduler.load_state_dict(state | {key: decode(value) for key, value in saved["scheduler"].items() if key in state})
    for group, values in zip(optimizer.param_groups, saved["groups"], strict=True):
        for key in group.keys() & values.keys():
            if isinstance(group[key], torch.Tensor):
                group[key].copy_(torch.as_tensor(decode(values[key])))
            else:
                group[key] = decode(values[key])


def random_state(device: torch.device) -> dict[str, torch.Tensor]:
    _, python, python_gauss = random.getstate()
    numpy: Any = np.random.get_state()
    gaussians = [math.nan if python_gauss is None else python_gauss, numpy[4] if numpy[3] else math.nan]
    state = {
        "python": torch.tensor(python),
        "numpy": torch.tensor([*numpy[1].tolist(), numpy[2]]),
        "gaussians": torch.tensor(gaussians, dtype=torch.float64),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random(state: Mapping[str, torch.Tensor], device: torch.device) -> None:
    python_gauss, numpy_gauss = (None if math.isnan(each) else each for each in state["gaussians"].tolist())
    random.setstate((3, tuple(state["python"].tolist()), python_gauss))
    *keys, position = state["numpy"].tolist()
    np.random.set_state(("MT19937", np.array(keys, np.uint32), position, numpy_gauss is not None, numpy_gauss or 0.0))
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
