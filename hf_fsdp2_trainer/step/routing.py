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

    def begin_step(self) -> None:
        zeros = partial(torch.zeros, device=self._layout.device)
        self._load = {layer.module: zeros(layer.count) for layer in self._layers}

    @contextmanager
    def watching(self, batch: MicroBatch) -> Iterator[dict[str, Tensor]]:
        """Around a forward pass. Afterwards the dictionary has the sum of the examples' `balancing_loss`, if it is on.

        The hooks are gone by the backward pass, so what is computed again is not counted again.
        """
        routers = self.balancing.routers if self.balancing else {}
        chosen: dict[nn.Module, list[Tensor]] = {module: [] for module in self._load}
        logits: dict[nn.Module, list[Tensor]] = {module: [] for module in routers}
        sums: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for module, notes in chosen.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(_note_choices, notes)))
            for module, notes in logits.items():
                hooks.enter_context(module.register_forward_hook(partial(_note_logits, notes, routers[module])))
            yield sums
        if chosen or logits:
            tokens = _Tokens.of(batch, self._layout)
            for module, notes in chosen.items():
                if notes:
                    self._load[module] += _counts(torch.cat(notes), tokens.per_row, len(self._load[module]))
            if logits:
                sums["balancing_loss"] = self._balancing_loss(list(logits.values()), tokens, batch)

    def _balancing_loss(self, logits: list[list[Tensor]], tokens: _Tokens, batch: MicroBatch) -> Tensor:
        """transformers' formula for each sequence alone. A pair counts as the mean of its two."""
        assert self.balancing is not None
        rows, group = len(tokens.per_row), self._layout.context
        layers = [layer for notes in logits if notes for layer in _joined(notes).split(rows)]
        probabilities: Any = 0
        picks = torch.zeros_like(layers[0], dtype=torch.float32)
        for layer in layers:  # only the logits are kept, in their own dtype
            own = checkpoint(torch.softmax, layer, -1, torch.float32, use_reentrant=False, preserve_rng_state=False)
            picks += torch.zeros_like(picks).scatter_(1, own.topk(self.balancing.top_k).indices, 1)
            probabilities = probabilities + own
        # As a product: on a GPU, index_add would sum in another order each time.
        members = picks.new_zeros(len(batch.lengths), rows).index_put_((tokens.sequences, tokens.rows), picks.new_ones(()))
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
    notes.append((output[index] if isinstance(output, tuple) else output))


def _joined(notes: list[Tensor]) -> Tensor:
    """A router runs more than once in a pass if its MLP runs in chunks, or its block in a loop."""
    return notes[0].flatten(0, -2) if len(notes) == 1 else torch.cat([each.flatten(0, -2) for each in notes])


def _counts(chosen: Tensor, per_row: Tensor, experts: int) -> Tensor:
    passes, rest = divmod(len(chosen), len(per_row))
    weights = torch.ones_like(chosen) if rest else per_row.repeat(passes)[:, None].expand_as(chosen)
    return chosen.new_zeros(experts).scatter_add(0, chosen.flatten(), weights.flatten().to(chosen.dtype))
