"""Making the ranks' losses add up to the loss that one process would get on the global batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode


class MeanWatcher(TorchFunctionMode):
    """Notes what each mean cross-entropy divided by, and changes nothing.

    That is the count of labels, or the sum of their class weights, and differs from rank to rank. A plain
    mean of the ranks' means would be another loss for each number of ranks.
    """

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[Tensor, Tensor, dict[str, Any]]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (cross_entropy, nll_loss) and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            self._means.append((result, args[1], kwargs))
        return result

    def divisor_of(self, loss: Tensor) -> Tensor | None:
        """None unless `loss` is itself one of the means seen."""
        for result, labels, options in self._means:
            if result is loss:
                counted = labels != options["ignore_index"]
                if options["weight"] is None:
                    return counted.sum().float()
                return (options["weight"][labels * counted] * counted).sum().float()
        return None


def weighted(loss: Tensor, weight: Tensor | float) -> Tensor:
    """`loss * weight`, and 0 at weight 0 even if the loss is a mean of nothing."""
    weight = weight if isinstance(weight, Tensor) else torch.full((), weight, device=loss.device)
    return torch.where(weight > 0, loss * weight, 0)
