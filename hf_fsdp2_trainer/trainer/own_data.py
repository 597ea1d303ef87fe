"""The trainer with a user's own dataset and collator: the stock numbers, on any number of ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import datasets
import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, seed_worker

from ..data.batch.collated import CollatedLoader, Share
from ..data.types import IGNORE
from ..models.names import unwrap
from ..parallel.activation_offload import offloading
from ..parallel.sharded_model import ShardedModel
from ..runtime import ranks
from ..runtime.errors import UserError
from ..runtime.signals import shield_worker
from ..step.head import CausalLoss, labelled
from .arguments import overridden
from .loss_weights import MeanWatcher, weighted
from .meter import Meter

_READS_SHARDS = (
    "The loss computes with weights of the model's blocks, which are sharded outside their own forward pass.\n"
    "The embeddings and the head can be read. For a penalty on all weights use weight_decay; to read "
    "another weight, use weight.full_tensor() on every rank."
)
_CHANGE_THE_LOSS = {"logits_to_keep", "output_router_logits", "ignore_index"}


def start_worker(worker: int, workers: int, rank: int) -> None:
    seed_worker(worker, num_workers=workers, rank=rank)
    shield_worker()


class OwnData(Trainer):
    sharded: ShardedModel
    meter: Meter
    model: Any
    optimizer: Any
    control: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shares: dict[int, Share] = {}
        self._share: Share | None = None
        self._evaluated: CollatedLoader | None = None
        self._eval_dataloaders: dict[str, Any] = {}
        self._loss_only = False
        self._causal_loss: CausalLoss | bool | None = None
        # On the instance, so that they also go round a subclass's own methods.
        around: dict[str, Any] = {
            "compute_loss": self._global_loss,
            "training_step": self._counted_step,
            "prediction_step": self._shared_prediction,
        }
        for name, wrapper in around.items():
            setattr(self, name, functools.partial(wrapper, getattr(self, name)))

    def _has_own_loss(self) -> bool:
        return type(self).compute_loss is not OwnData.compute_loss or self.compute_loss_func is not None

    def _loader_options(self) -> dict[str, Any]:
        args = self.args
        workers = args.dataloader_num_workers
        return {
            "num_workers": workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "worker_init_fn": functools.partial(start_worker, workers=workers, rank=args.process_index),
        }

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        collate = self.data_collator
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        streams = isinstance(dataset, torch.utils.data.IterableDataset)
        loader = CollatedLoader(
            dataset,
            None if streams or sampler_fn is None else sampler_fn(dataset),
            collate,
            batch_size=batch_size,
            drop_last=self.args.dataloader_drop_last,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            device=self.args.device,
            fill=not is_training and ranks.world_size() > 1,
            **self._loader_options(),
        )
        if dataloader_key is not None and self.args.dataloader_persistent_workers:
            self._eval_dataloaders[dataloader_key] = loader
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if hasattr(dataloader, "skipping"):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        loader = self.callback_handler.train_dataloader
        self._shares = {}

        def noted() -> Iterator[Any]:
            while (batch := next(epoch_iterator, None)) is not None:
                if isinstance(loader, CollatedLoader):
                    self._shares[id(batch)] = loader.share
                if isinstance(batch, Mapping) and self._is_real(batch):
                    self.meter.count_batch(batch, shifts=self._loss_shifts_labels)
                yield batch

        with self.meter.waiting_for_data():
            return super().get_batch_samples(noted(), num_batches, device)

    def _share_of(self, batch: Any) -> Share | None:
        return self._evaluated.share if self._evaluated is not None else self._shares.get(id(batch))

    def _is_real(self, batch: Any) -> bool:
        share = self._share_of(batch)
        return share is None or share.mine > 0

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        def counted(batch: Any) -> Any:
            if self._is_real(batch):
                return batch
            keys = [key for key in ("labels", "shift_labels") if isinstance(batch.get(key), Tensor)]
            return {**batch, **{key: torch.full_like(batch[key], IGNORE, dtype=torch.long) for key in keys}}

        return super()._get_num_items_in_batch([counted(batch) for batch in batch_samples], device)

    def _counted_step(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._share = self._share_of(inputs)
        try:
            loss = step(model, inputs, *args, **kwargs)
        finally:
            self._share = None
        self.meter.add_loss(loss.detach())
        return loss

    def _shared_prediction(
        self,
        step: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._share = self._share_of(inputs)
        self._loss_only = prediction_loss_only and type(self).prediction_step is Trainer.prediction_step
        try:
            return step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._share, self._loss_only = None, False

    def _global_loss(
        self,
        compute_loss: Callable[..., Any],
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """This rank's loss, scaled so that the mean over ranks is one process's loss on the global batch.

        A rank with a fraction f of the rows is told f times the count of labels, and its loss is weighted by
        f. That is right both for a mean over rows and for a sum divided by `num_items_in_batch`.
        """
        world_size = ranks.world_size()
        fraction = 1 / world_size if self._share is None else self._share.fraction
        pooled = world_size > 1 and self.args.average_tokens_across_devices
        if pooled and num_items_in_batch is not None:
            num_items_in_batch = num_items_in_batch * (fraction or 1)
        elif num_items_in_batch is not None and not fraction:
            num_items_in_batch = num_items_in_batch + 1
        smoothed = self.label_smoother is not None and num_items_in_batch is None and not self._has_own_loss()
        divisor = (inputs["labels"] != IGNORE).sum().float() if smoothed and "labels" in inputs else None
        watcher = MeanWatcher()
        with ExitStack() as stack:
            stack.enter_context(overridden(self.args, average_tokens_across_devices=False))
            if self._has_own_loss():
                stack.enter_context(self.sharded.hooks.root_gathered())
            if self.sharded.sharding.activation_offload and torch.is_grad_enabled():
                stack.enter_context(offloading(model))
            stack.enter_context(watcher if pooled else nullcontext())
            options = {"return_outputs": True} if return_outputs else {}
            try:
                result = compute_loss(model, inputs, **options, num_items_in_batch=num_items_in_batch)
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" in str(error):
                    raise UserError(_READS_SHARDS) from error
                raise
        loss = result[0] if return_outputs else result
        if isinstance(loss, DTensor):
            raise UserError(_READS_SHARDS)
        if world_size > 1:
            loss = self._weigh(loss, fraction, watcher.divisor_of(loss) if divisor is None else divisor)
        return (loss, result[1]) if return_outputs else loss

    def _weigh(self, loss: Tensor, fraction: float, divisor: Tensor | None) -> Tensor:
        weight: Tensor | float = fraction
        if divisor is not None and self.args.average_tokens_across_devices:
            own = divisor * bool(fraction)
            everyone = own.clone()
            dist.all_reduce(everyone)
            weight = own / everyone
        if torch.is_grad_enabled():
            return weighted(loss, weight * ranks.world_size())
        loss = weighted(loss, weight).float()
        dist.all_reduce(loss)
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        wants_logits = (return_outputs and not self._loss_only) or self._has_own_loss() or self.label_smoother
        plain_batch = isinstance(inputs.get("labels"), Tensor) and not _CHANGE_THE_LOSS & inputs.keys()
        chunked = None if wants_logits or not plain_batch else self._chunked_loss()
        if chunked is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = {**inputs, "use_cache": False}
        labels, shifted = inputs.pop("labels"), inputs.pop("shift_labels", None)
        positions, targets = labelled(labels) if shifted is None else labelled(shifted, shift=False)
        loss = chunked(inputs, positions, targets) / (
            len(targets) if num_items_in_batch is None else num_items_in_batch
        )
        return (loss, {}) if return_outputs else loss

    def _chunked_loss(self) -> CausalLoss | None:
        """Our loss, if it is exactly the model's own."""
        if self._causal_loss is None:
            plain = unwrap(self.model)
            self._causal_loss = False
            # Someone else's `forward` may do anything with its loss, and only for some inputs.
            stock = type(plain).forward.__module__.startswith("transformers.models.")
            causal = stock and self._loss_shifts_labels and plain.main_input_name == "input_ids"
            if causal and self.model_accepts_loss_kwargs:
                loss = CausalLoss(self.model)
                self._causal_loss = loss.probe(self.args.device) and loss
        return self._causal_loss or None  # type: ignore[return-value]

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if not isinstance(dataloader, CollatedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        fill, dataloader.fill = dataloader.fill, False
        self._evaluated, self.gather_function = dataloader, self._gather_rows
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._evaluated, dataloader.fill = None, fill
        return output._replace(num_samples=dataloader.rows_seen)

    def _gather_rows(self, data: Any) -> Any:
        """Every rank's rows of a batch, in the dataset's order, each once."""
        assert self._evaluated is not None
        mine, full = self._evaluated.share.mine, self._evaluated.batch_size

        def rows_in(values: Any) -> int:
            # The stock loop repeats the loss to the full batch size. Other sizes are not a row for each row.
            return mine if not mine or len(values) == full else len(values)

        def gather(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor)
            counts = ranks.gather(rows_in(tensor))
            padded = tensor.new_zeros(max(counts), *tensor.shape[1:])
            padded[: rows_in(tensor)] = tensor[: rows_in(tensor)]
            parts = self.accelerator.gather(padded).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        if self.args.eval_use_gather_object and isinstance(data, list):
            return [row for theirs in ranks.gather(data[: rows_in(data)]) for row in theirs]
        return recursively_apply(gather, data)
