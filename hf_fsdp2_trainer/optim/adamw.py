"""AdamW for bf16 weights and 8-bit states.

torchao has both, but its blocks cross rows, so its state changes with the number of ranks and can't be
resharded; it draws from the global generator, which replicas don't share; and it needs a compiler.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..runtime import fusion
from ..runtime.region import Region, local, placed_like
from . import rounding
from .cut_blocks import in_whole_blocks
from .update import CODED, PLAIN, Draws, Factors, Tensors, fused_update, read_moments, update, write_moments

# Elements in one piece of the update. A piece fits a CPU's cache, and outlasts a GPU's kernel launch.
HOST_PIECE = 2**18
DEVICE_PIECE = 2**23

# Below these, scales would eat the saving.
_FEWEST_ELEMENTS = 4096
_FEWEST_COLUMNS = 32


class LeanAdamW(torch.optim.Optimizer):
    """AdamW that computes in fp32, piece by piece, and rounds whatever it stores stochastically.

    States have the weight's dtype, or with `eight_bit` one byte each, except for the weights in `full_size`.
    Each is sharded like its weight, in a shape that does not depend on the number of ranks.

    `fused` says whether the update is compiled. None leaves it to `fusion.why_eager`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        eight_bit: bool = False,
        full_size: Iterable[torch.Tensor] = (),
        seed: int = 0,
        piece: int | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self.eight_bit = eight_bit
        self._full_size = {id(param) for param in full_size}
        self._seed = seed
        self.piece = piece
        self._fused = fused
        self._places = functools.cache(_places)

    @functools.cached_property
    def why_eager(self) -> str | None:
        """None if the update is compiled. It is chosen once, by all ranks together."""
        if self._fused is not None:
            return None if self._fused else "fused=False"
        params = [param for group in self.param_groups for param in group["params"]]
        return fusion.why_eager(params[0].device, sum(param.numel() for param in params))

    def state_of(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """The state of one weight, made if it is new."""
        state = self.state[param]
        if not state:
            state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
            if self._in_eight_bits(param):
                state["ratio_codes"] = torch.zeros_like(param, dtype=torch.int8)
                state["root_codes"] = torch.zeros_like(param, dtype=torch.uint8)
                shape = _scales_shape(param)
                for name in ("ratio_scales", "root_scales"):
                    scales = torch.zeros(Region.of(param, shape).shape, dtype=torch.float32, device=param.device)
                    state[name] = placed_like(param, scales, shape)
            else:
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        return state

    def _in_eight_bits(self, param: torch.Tensor) -> bool:
        large = param.ndim > 1 and param.numel() >= _FEWEST_ELEMENTS and param.shape[-1] >= _FEWEST_COLUMNS
        return self.eight_bit and large and id(param) not in self._full_size

    @torch.no_grad()
    def adopt_state(self, param: torch.Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state for one weight, in this optimizer's form. It may come from any AdamW."""
        if "root_codes" in saved and saved["root_scales"].shape == _scales_shape(param) and self._in_eight_bits(param):
            return saved
        self.state.pop(param, None)
        state = self.state_of(param)
        state["step"].fill_(float(saved["step"]))
        noise = self._noise(0, param.device, _columns(param))
        with in_whole_blocks(param, saved, state) as (placed, old, new):
            pieces = zip(_pieces(placed, old, noise), _pieces(placed, new, noise), strict=True)
            for (theirs, _), (ours, draws) in pieces:
                write_moments(ours, *read_moments(theirs), draws)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would cast codes and scales to the weight's dtype.
        saved = dict(state_dict["state"])
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        super().load_state_dict({**state_dict, "state": {}})
        params = [param for group in self.param_groups for param in group["params"]]
        for key, param in zip(keys, params, strict=True):
            if saved.get(key):
                self.state[param] = {
                    name: value.to("cpu" if name == "step" else param.device) for name, value in saved[key].items()
                }

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        widest = max((_columns(p) for group in self.param_groups for p in group["params"]), default=1)
        noise = functools.lru_cache(maxsize=1)(functools.partial(self._noise, widest=widest))
        on_device = functools.cache(_on_device)
        eager = self.why_eager is not None
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                step = int(self.state_of(param)["step"].add_(1))
                tensors = {**self.state[param], "weight": param, "grad": param.grad}
                factors, device = Factors.of(group, step), param.device
                with in_whole_blocks(param, tensors) as (placed, rows):
                    if eager:
                        for piece, draws in _pieces(placed, rows, noise(step, device)):
                            update(piece, draws, factors)
                    elif local(placed).numel():
                        self._update_fused(placed, rows, noise(step, device), on_device(factors, device))
        return loss

    def _update_fused(
        self, param: torch.Tensor, tensors: Tensors, noise: rounding.Noise, factors: torch.Tensor
    ) -> None:
        rows, width = _as_rows(param, tensors)
        places = self._places(Region.of(param), param.shape, width, noise.period, param.device)
        states = [rows[name] for name in (CODED if "root_codes" in rows else PLAIN)]
        fused_update(rows["weight"], rows["grad"], states, places, noise.table, factors)

    def _noise(self, step: int, device: torch.device, widest: int) -> rounding.Noise:
        piece = self.piece or (HOST_PIECE if device.type == "cpu" else DEVICE_PIECE)
        return rounding.Noise(self._seed, step, max(piece, widest), device)


def _pieces(param: torch.Tensor, tensors: Tensors, noise: rounding.Noise) -> Iterator[tuple[Tensors, Draws]]:
    """The same few rows of each of `tensors`, and three draws for each element in them."""
    region, columns = Region.of(param), _columns(param)
    if not math.prod(region.shape):
        return
    rows = {name: local(each).view(-1, _columns(local(each))) for name, each in tensors.items() if name != "step"}
    top, height = 0, noise.period // columns
    for run in _row_runs(region, param.shape):
        for start in run[::height]:
            count = min(height, run.stop - start)
            draws = [noise.at(start * columns, torch.Size((count, columns)), use) for use in range(3)]
            if param.ndim > 1 and region.parts[-1] > 1:
                draws = [torch.cat([each[:, own.start : own.stop] for own in region.runs[-1]], 1) for each in draws]
            yield {name: each[top : top + count] for name, each in rows.items()}, draws
            top += count


def _row_runs(region: Region, shape: torch.Size) -> Iterable[range]:
    """The rows that a rank has a part of, with all dimensions but the last flattened."""
    runs: Iterable[range] = region.runs[0]
    for size, parts, inner in zip(shape[1:-1], region.parts[1:-1], region.runs[1:-1], strict=True):
        if parts == 1:
            runs = [range(run.start * size, run.stop * size) for run in runs]
        else:
            runs = [range(at * size + own.start, at * size + own.stop) for run in runs for at in run for own in inner]
    return runs


def _on_device(factors: Factors, device: torch.device) -> torch.Tensor:
    return torch.tensor(factors, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def _as_rows(param: torch.Tensor, tensors: Tensors) -> tuple[Tensors, int]:
    """Each of `tensors` in rows that are unbroken in the whole weight too, and the length of those rows.

    A row is one block where it can be, so that weights of all shapes share a graph.
    """
    unbroken = math.gcd(*map(len, Region.of(param).runs[-1])) if param.ndim > 1 else 1
    block = rounding.block_width(_columns(param) if "root_codes" in tensors else unbroken)
    width = unbroken if unbroken % block else block
    count = local(param).numel() // width
    return {name: local(each).view(count, -1) for name, each in tensors.items() if name != "step"}, width


def _places(region: Region, shape: torch.Size, width: int, period: int, device: torch.device) -> torch.Tensor:
    """For each run of `width` local elements, the place of its first one in the whole weight, modulo `period`."""
    places = torch.zeros(1, dtype=torch.int64, device=device)
    for axis, (size, runs) in enumerate(zip(shape or (1,), region.runs, strict=True), start=1):
        stride = width if axis == len(region.runs) else 1
        own = torch.cat([torch.arange(run.start, run.stop, stride, device=device) for run in runs])
        places = (places[:, None] * size + own).flatten()
    return (places % period).int()


def _columns(tensor: torch.Tensor) -> int:
    return tensor.shape[-1] if tensor.ndim > 1 else 1


def _scales_shape(param: torch.Tensor) -> tuple[int, ...]:
    """One scale for each block of a row."""
    return *param.shape[:-1], -(-param.shape[-1] // rounding.block_width(param.shape[-1]))
