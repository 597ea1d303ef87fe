"""Cross-entropy on labelled positions alone, a chunk of them at a time."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, pad
from torch.utils.checkpoint import checkpoint

from ..data.types import IGNORE
from ..models.generation import evaluating
from ..models.names import unwrap
from ..models.token_rows import split_rows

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


class _LinearHead(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    trained: Tensor | None
    """Under LoRA, rows that take the place of the weight's own for the tokens with these `numbers`."""
    numbers: Any

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.weight, self.bias)
        if self.trained is not None:
            bias = None if self.bias is None else self.bias[self.numbers]
            logits.index_copy_(1, self.numbers, linear(hidden, self.trained, bias))
        return logits


class _HeadGradients:
    """Those of a linear head's input, weight, bias and trained rows, summed over the chunks."""

    def __init__(self, hidden: Tensor, head: _LinearHead, needs: Sequence[bool]) -> None:
        def zeros(tensor: Any, needed: bool) -> Tensor | None:
            return torch.zeros_like(tensor, dtype=torch.float32) if needed else None

        self.dtype = head.weight.dtype
        self.hidden = torch.empty_like(hidden) if needs[0] else None
        self.weight, self.bias, self.trained = map(zeros, head[:3], needs[1:])

    def add(self, rows: slice, grad: Tensor, hidden: Tensor, head: _LinearHead) -> None:
        """`grad` is by the logits of these rows, and is used up."""
        if self.bias is not None:
            self.bias += grad.sum(0, dtype=torch.float32)
        if head.trained is not None:
            own = grad.index_select(1, head.numbers)
            grad.index_fill_(1, head.numbers, 0)
        if self.hidden is not None:
            self.hidden[rows] = grad @ head.weight
            if head.trained is not None:
                self.hidden[rows].addmm_(own, head.trained)
        if self.weight is not None:
            _add_product(self.weight, grad.T, hidden[rows])
        if self.trained is not None:
            _add_product(self.trained, own.T, hidden[rows])

    def scaled(self, scale: Tensor | float) -> list[Tensor | None]:
        sums = (self.hidden, self.weight, self.bias, self.trained)
        return [None if grad is None else grad.mul_(scale).to(self.dtype) for grad in sums]


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + CHUNK_TOKENS) for start in range(0, count, CHUNK_TOKENS)]


class _LinearLoss(torch.autograd.Function):
    """The summed loss of a linear head. Gradients are made while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, *tensors, targets, finish, with_gradients = inputs
        head, total = _LinearHead(*tensors), hidden.new_zeros((), dtype=torch.float32)
        ctx.gradients = _HeadGradients(hidden, head, [with_gradients and each for each in ctx.needs_input_grad])
        for rows in _chunks(len(hidden)):
            losses, grad = _chunk(head.logits(hidden[rows]), targets[rows, None], finish, with_gradients)
            total += losses.sum()
            if with_gradients:
                ctx.gradients.add(rows, grad, hidden, head)
            del grad
        return total

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Any, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*gradients.scaled(scale[0]), None, None, None, None)


class _LinearTokenLosses(torch.autograd.Function):
    """Each token's loss. Its weight is known only in the backward pass, which makes all chunks but the last again."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, *tensors, targets, ctx.finish, with_gradients = inputs
        ctx.save_for_backward(hidden, *tensors, targets)
        head, losses = _LinearHead(*tensors), hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows in _chunks(len(hidden)):
            keep = with_gradients and rows.stop >= len(hidden)
            losses[rows], ctx.last = _chunk(head.logits(hidden[rows]), targets[rows, None], ctx.finish, keep)
        return losses

    @staticmethod
    def backward(ctx: Any, *scales: Tensor) -> tuple[Any, ...]:
        hidden, *tensors, targets = ctx.saved_tensors
        gradients = _HeadGradients(hidden, head := _LinearHead(*tensors), ctx.needs_input_grad)
        for rows in reversed(_chunks(len(hidden))):
            grad, ctx.last = ctx.last, None
            if grad is None:
                _, grad = _chunk(head.logits(hidden[rows]), targets[rows, None], ctx.finish, True)
            gradients.add(rows, grad.mul_(scales[0][rows, None]), hidden, head)
            del grad
        return (*gradients.scaled(1), None, None, None, None)


def _chunk(logits: Tensor, targets: Tensor, finish: _Finish, with_gradient: bool) -> tuple[Tensor, Any]:
    """Each row's loss and its gradient by the logits, worked out in place."""
    dtype = logits.dtype
    logits = finish(logits).float()
    slope = 1 - (logits / finish.cap).square_() if finish.cap and with_gradient else None
    logits -= logits.amax(1, keepdim=True)
    picked = logits.gather(1, targets)
    sums = logits.exp_().sum(1, keepdim=True)
    losses = (sums.log() - picked).squeeze(1)
    if not with_gradient:
        return losses, None
    grad = logits.div_(sums).scatter_add_(1, targets, torch.full_like(picked, -1))
    if slope is not None:
        grad *= slope
    if finish.scale != 1:
        grad *= finish.scale
    return losses, grad.to(dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for start in range(0, len(total), _VOCABULARY_SLICE):  # the product whole would be another copy of the head
        rows = slice(start, start + _VOCABULARY_SLICE)
        total[rows].add_(left[rows] @ right)


class ChunkedHead:
    """Runs a causal model and returns its loss, with no `[tokens, vocabulary]` tensor.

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
        """Summed over the targets."""
        return self._run(inputs, positions, targets, summed=True)

    def log_probs(self, inputs: Mapping[str, Any], positions: Tensor, targets: Tensor) -> Tensor:
        """Of each target."""
        return -self._run(inputs, positions, targets, summed=False)

    def _run(self, inputs: Mapping[str, Any], positions: Tensor, targets: Tensor, *, summed: bool) -> Tensor:
        if not self.chunked:
            logits = self.model(**inputs).logits.flatten(0, 1)
            return cross_entropy(logits[positions].float(), targets, reduction="sum" if summed else "none")
        found: dict[str, Tensor] = {}

        def starve_head(head: nn.Module, args: Any) -> Any:
            found["hidden"] = args[0].flatten(0, -2).index_select(0, positions)
            return (args[0][:, :0],)

        def take_loss(head: nn.Module, args: Any, no_logits: Tensor) -> Any:
            found["loss"] = self._of_hidden(found.pop("hidden"), targets, summed)
            return no_logits.detach(), found["loss"]

        with ExitStack() as hooks:
            hooks.enter_context(self.module.register_forward_pre_hook(starve_head))
            hooks.enter_context(self.module.register_forward_hook(take_loss, prepend=True))
            hooks.enter_context(self.module.register_forward_hook(lambda _, __, output: output[0]))
            hooks.enter_context(self.model.register_forward_hook(lambda *_: found.pop("loss"), prepend=True))
            return self.model(**inputs)

    def _of_hidden(self, hidden: Tensor, targets: Tensor, summed: bool) -> Tensor:
        layer, trained, numbers = split_rows(self.module)
        if type(layer).forward is not nn.Linear.forward:  # an adapter on the head, for one
            chunks = zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
            losses = torch.cat([checkpoint(self._of_any_head, *c, use_reentrant=False) for c in chunks])
            return losses.sum() if summed else losses
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else layer.weight.dtype
        tensors = [t if t is None else t.to(dtype) for t in (hidden, layer.weight, layer.bias, trained)]
        function = _LinearLoss if summed else _LinearTokenLosses
        return function.apply(*tensors, numbers, targets, self.finish, torch.is_grad_enabled())

    def _of_any_head(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.finish(self.module.forward(hidden)).float(), targets, reduction="none")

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
