"""`transformers.Seq2SeqTrainer`, sharded."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from ..data.types import IGNORE
from .subclasses import with_fsdp2


class Seq2SeqTrainer(with_fsdp2(transformers.Seq2SeqTrainer)):  # type: ignore[misc]
    """It takes the stock arguments, `predict_with_generate` among them, and the keywords of `FSDP2Trainer`."""

    __losses: tuple[Tensor, ...] = ()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """The stock class, unlike `Trainer`, counts the loss of a short last batch as much as any other."""
        self.__losses = ()
        output = super().evaluation_loop(*args, **kwargs)
        if self.__losses:
            losses = torch.stack(self.__losses).float()
            finite = losses[losses.isfinite()] if self.args.logging_nan_inf_filter else losses
            output.metrics[f"{kwargs.get('metric_key_prefix', 'eval')}_loss"] = finite.mean().item()
        return output

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        loss, tokens, labels = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if self.args.predict_with_generate and not prediction_loss_only and loss is not None:
            # The stock step goes round `compute_loss` here, and has the mean over this rank's labels alone.
            count = (inputs["labels"][..., self._loss_shifts_labels :] != IGNORE).sum().to(loss.device)
            sums = self.accelerator.gather(torch.stack([torch.where(count > 0, loss * count, 0), count])[None]).sum(0)
            loss = sums[0] / sums[1]
        self.__losses += () if loss is None else (loss,)
        return loss, tokens, labels
