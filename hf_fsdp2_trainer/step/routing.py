"""What the routers of a mixture of experts did in a step: the experts' load, and the balancing loss.

Both count each token of each example once, however the examples are packed, shortened, padded or cut.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..data.batch.loader import MicroBatch
from ..models.experts import expert_layers
from ..models.parts import part_of_module
from ..models.routers import balancing_of
from ..parallel.context import shares
from ..parallel.layout import Layout


@dataclass(frozen=True)
class _Tokens:
    """The examples' tokens that this rank computes. A shared prefix makes several of them one row."""

    rows: Tensor
    sequences: Tensor
    per_row: Tensor

    @classmethod
    def of(cls, batch: MicroBatch, layout: Layout) -> "_Tokens":
        lengths, own = torch.tensor(batch.lengths), batch.inputs["input_ids"].numel()
        unpadded = torch.tensor(batch.unpadded + (0,) * (len(batch.lengths) - len(batch.unpadded)))
        places, sequences = torch.arange(sum(batch.lengths)), torch.repeat_interleave(lengths)
        is_real = places < (lengths.cumsum(0) - lengths + unpadded)[sequences]
        rows, count = (batch.prefixes.spread, len(batch.prefixes.kept)) if batch.prefixes else (places, len(places))
        rows = rows - sum(shares(count, layout.context.size)[: layout.context.rank])
        kept = (is_real & (rows >= 0) & (rows < own)).nonzero().squeeze(1)
        tensors = rows[kept], sequences[kept], torch.bincount(rows[kept], minlength=own)
        return cls(*(tensor.to(layout.device, non_blocking=True) for tensor in tensors))


class Routing:
    """For a model with no experts it does nothing. Nothing in here waits for the device."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.balancing, self._layout = balancing_of(model), layout
        self._layers = [
            each for name, each in expert_layers(model).items() if part_of_module(model, name) == "language"
        ]
        self._load: dict[nn.Module, Tensor] = {}
        self._chosen: dict[nn.Module, list[Tensor]] = {}
        self._logits: dict[nn.Module, list[Tensor]] = {}

    def begin_step(self) -> None:
        zeros = partial(torch.zeros, device=self._layout.device)
        self._load = {layer.module: zeros(layer.count) for layer in self._layers}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass and its backward pass. A compiled layer must find the same hooks when it runs again."""
        routers = self.balancing.routers if self.balancing else {}
        self._chosen, self._logits = {module: [] for module in self._load}, {module: [] for module in routers}
        with ExitStack() as hooks:
            for module, notes in self._chosen.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(_note_choices, notes)))
            for module, notes in self._logits.items():
                hooks.enter_context(module.register_forward_hook(partial(_note_logits, notes, routers[module])))
            yield
        self._chosen, self._logits = {}, {}

    def after_forward(self, batch: MicroBatch) -> dict[str, Tensor]:
        """Counts the load, and returns the sum of the examples' `balancing_loss` if that is on."""
        if not (self._chosen or self._logits):
            return {}
        tokens = _Tokens.of(batch, self._layout)
        for module, notes in self._chosen.items():
            if notes:
                self._load[module] += _counts(_take(notes), tokens.per_row, len(self._load[module]))
        if not self._logits:
            return {}
        layers = [part for notes in self._logits.values() if notes for part in _take(notes).split(len(tokens.per_row))]
        return {"balancing_loss": self._balancing_loss(layers, tokens, batch)}

    def _balancing_loss(self, layers: list[Tensor], tokens: _Tokens, batch: MicroBatch) -> Tensor:
        """transformers' formula for each sequence alone. A pair counts as the mean of its two."""
        assert self.balancing is not None
        rows, group = len(tokens.per_row), self._layout.context
        probabilities: Any = 0
        picks = torch.zeros_like(layers[0], dtype=torch.float32)
        for layer in layers:  # only the logits are kept, in their own dtype
            own = checkpoint(torch.softmax, layer, -1, torch.float32, use_reentrant=False, preserve_rng_state=False)
            picks += torch.zeros_like(picks).scatter_(1, own.topk(self.balancing.top_k).indices, 1)
            probabilities = probabilities + own
        # As a product: on a GPU, index_add would sum in another order each time.
        members = picks.new_zeros(len(batch.lengths), rows).index_put_(
            (tokens.sequences, tokens.rows), picks.new_ones(())
        )
        totals = group.sum(members @ torch.stack([picks, probabilities]))
        counted = totals[0].detach().sum(1, keepdim=True).clamp(min=1) / self.balancing.top_k  # tokens times layers
        losses = picks.shape[1] * (totals[0].detach() / counted) * (totals[1] / counted)
        return losses.sum() / group.size / (2 if batch.pairs else 1)

    def end_step(self) -> dict[str, Tensor]:
        """The load over all ranks, the same on each. Collective."""
        if not self._load:
            return {}
        counts = torch.cat(list(self._load.values()))
        dist.all_reduce(counts)
        layers = counts.split([len(each) for each in self._load.values()])
        return {
            "experts/max_load": torch.stack([each.max() / each.mean().clamp(min=1e-9) for each in layers]).max(),
            "experts/unused_share": (counts == 0).float().mean(),
        }


def _note_choices(notes: list[Tensor], experts: nn.Module, args: Any) -> None:
    notes.append(args[1])


def _note_logits(notes: list[Tensor], index: int, router: nn.Module, args: Any, output: Any) -> None:
    notes.append(output[index] if isinstance(output, tuple) else output)


def _take(notes: list[Tensor]) -> Tensor:
    """There are several if an MLP runs in chunks, or a block in a loop."""
    for tensor in notes:
        if tensor.grad_fn is not None:  # checkpointing notes it again, which would keep the block's activations
            tensor.grad_fn.register_hook(lambda *_: notes.clear())
    parts = [each.flatten(0, -2) for each in notes]
    notes.clear()
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _counts(chosen: Tensor, per_row: Tensor, experts: int) -> Tensor:
    passes, rest = divmod(len(chosen), len(per_row))
    weights = torch.ones_like(chosen) if rest else per_row.repeat(passes)[:, None].expand_as(chosen)
    return chosen.new_zeros(experts).scatter_add(0, chosen.flatten(), weights.flatten().to(chosen.dtype))
