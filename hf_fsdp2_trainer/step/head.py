"""Cross-entropy on labelled positions alone, a chunk of them at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad
from torch.utils.checkpoint import checkpoint

from ..data.types import IGNORE
from ..models.generation import evaluating
from ..models.names import unwrap

CHUNK_TOKENS = 1024
"""Enough rows that adding to the head's gradient, once for each chunk, is a small part of the work."""
_VOCABULARY_SLICE = 16384


def labelled(labels: Tensor, *, shift: bool = True) -> tuple[Tensor, Tensor]:
    """The positions, in the flattened batch, that predict a label, and those labels."""
    targets = (pad(labels[..., 1:], (0, 1), value=IGNORE) if shift else labels).flatten()
    positions = (targets != IGNORE).nonzero().squeeze(1)
    return positions, targets[positions]


@dataclass(frozen=True)
class _Finish:
    """What a model does to its logits after the head."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "_Finish":
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class _LinearLoss(torch.autograd.Function):
    """The summed loss of a linear head. Gradients are made while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, targets, finish, with_gradients = inputs
        need_hidden, need_weight, need_bias = (with_gradients and need for need in ctx.needs_input_grad[:3])
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if need_hidden else None
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if need_weight else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if need_bias else None
        for start in range(0, len(hidden), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            loss, grad = _chunk(linear(hidden[rows], weight, bias), targets[rows, None], finish, with_gradients)
            total += loss
            if grad_hidden is not None:
                grad_hidden[rows] = grad @ weight
            if grad_weight is not None:
                _add_product(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            del grad
        ctx.gradients, ctx.dtype = [grad_hidden, grad_weight, grad_bias], weight.dtype
        return total

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Any, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if grad is None else grad.mul_(scale[0]).to(ctx.dtype) for grad in gradients]
        return (*scaled, None, None, None)


def _chunk(logits: Tensor, targets: Tensor, finish: _Finish, with_gradient: bool) -> tuple[Tensor, Any]:
    """The loss and its gradient by the logits, worked out in place."""
    dtype = logits.dtype
    logits = finish(logits).float()
    slope = 1 - (logits / finish.cap).square_() if finish.cap and with_gradient else None
    logits -= logits.amax(1, keepdim=True)
    picked = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    loss = (sums.log() - picked).sum()
    if not with_gradient:
        return loss, None
    grad = logits.div_(sums).scatter_add_(1, targets, torch.full_like(picked, -1))
    if slope is not None:
        grad *= slope
    if finish.scale != 1:
        grad *= finish.scale
    return loss, grad.to(dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for start in range(0, len(total), _VOCABULARY_SLICE):  # the product whole would be another copy of the head
        rows = slice(start, start + _VOCABULARY_SLICE)
        total[rows] += left[rows] @ right


class ChunkedHead:
    """Runs a causal model and returns its summed loss, with no `[tokens, vocabulary]` tensor.

    The loss is taken in hooks on the head, where FSDP has its weight gathered, and leaves both the head and
    the root as an output, since that is where FSDP waits for the backward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        plain: Any = unwrap(model)
        self.model = model
        self.module = plain.get_output_embeddings()
        self.finish = _Finish.of(plain.config.get_text_config())
        self.chunked = self.module is not None
        """False takes the loss from the model's own logits."""

    def cross_entropy(self, inputs: Mapping[str, Any], positions: Tensor, targets: Tensor) -> Tensor:
        if not self.chunked:
            logits = self.model(**inputs).logits.flatten(0, 1)
            return cross_entropy(logits[positions].float(), targets, reduction="sum")
        found: dict[str, Tensor] = {}

        def starve_head(head: nn.Module, args: Any) -> Any:
            found["hidden"] = args[0].flatten(0, -2).index_select(0, positions)
            return (args[0][:, :0],)

        def take_loss(head: nn.Module, args: Any, no_logits: Tensor) -> Any:
            found["loss"] = self._of_hidden(found.pop("hidden"), targets)
            return no_logits.detach(), found["loss"]

        with ExitStack() as hooks:
            hooks.enter_context(self.module.register_forward_pre_hook(starve_head))
            hooks.enter_context(self.module.register_forward_hook(take_loss, prepend=True))
            hooks.enter_context(self.module.register_forward_hook(lambda _, __, output: output[0]))
            hooks.enter_context(self.model.register_forward_hook(lambda *_: found.pop("loss"), prepend=True))
            return self.model(**inputs)

    def _of_hidden(self, hidden: Tensor, targets: Tensor) -> Tensor:
        if type(self.module).forward is not nn.Linear.forward:  # an adapter on the head, for one
            chunks = zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
            return torch.stack([checkpoint(self._of_any_head, *c, use_reentrant=False) for c in chunks]).sum()
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.module.weight.dtype
        tensors = [t if t is None else t.to(dtype) for t in (hidden, self.module.weight, self.module.bias)]
        return _LinearLoss.apply(*tensors, targets, self.finish, torch.is_grad_enabled())

    def _of_any_head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.finish(self.module.forward(hidden)).float(), targets, reduction="sum")

    def probe(self, device: torch.device) -> bool:
        """Feed known logits through the model's own ending, on every rank, and compare it with ours.

        Turns `chunked` off if the logits differ. Returns whether the model's own loss is ours too.
        """
        if self.module is None:
            return False
        ids = torch.tensor([[1, 2]], device=device)
        known: list[Tensor] = []

        def substitute(head: nn.Module, args: Any, logits: Tensor) -> Tensor:
            ramp = torch.linspace(-20, 20, logits.shape[-1], device=logits.device)
            known.append(ramp.to(logits.dtype).expand_as(logits))
            return known[-1].clone()

        with self.module.register_forward_hook(substitute, prepend=True), evaluating(self.model):
            output = self.model(input_ids=ids, labels=ids)
        ours = self.finish(known[0]).float() if len(known) == 1 else None
        theirs = output.logits.float()
        self.chunked = (
            ours is not None
            and ours.shape == theirs.shape == (1, 2, ours.shape[-1])
            and torch.allclose(ours, theirs, rtol=1e-2, atol=1e-6)  # they may round to bf16 in another order
        )
        return self.chunked and torch.allclose(output.loss.float(), cross_entropy(theirs[0, :1], ids[0, 1:]))
