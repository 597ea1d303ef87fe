"""A user's own dataset and collator: the stock Trainer's numbers, on any number of ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from ..checkpoint import identity
from ..data.batch.collated import CollatedLoader, Share
from ..data.types import IGNORE
from ..models.names import adapters_of, unwrap
from ..parallel.layout import Layout
from ..parallel.sharded_model import ShardedModel
from ..runtime.errors import UserError
from ..step.head import ChunkedHead, labelled
from .arguments import overridden
from .feed import Feed, LossSetup, Stock, data_seed, loader_options
from .loss_weights import MeanWatcher, weighted
from .meter import Meter
from .rank_check import compare_rows

_READS_SHARDS = (
    "The loss computes with weights of the model's blocks, which are sharded outside their own forward pass.\n"
    "The embeddings and the head can be read. For a penalty on all weights use weight_decay; to read "
    "another weight, use weight.full_tensor() on every rank."
)
_ADD_TO_THE_LOSS = ("output_router_logits", "z_loss_coefficient")
_CHANGE_THE_LOSS = {"logits_to_keep", "output_router_logits", "ignore_index"}


def collated_loader(
    dataset: Any, sampler_fn: Any, collate: Any, size: int, args: TrainingArguments, layout: Layout, *, training: bool
) -> CollatedLoader:
    return CollatedLoader(
        dataset,
        None if isinstance(dataset, IterableDataset) or sampler_fn is None else sampler_fn(dataset),
        collate,
        batch_size=size,
        data_rank=layout.data_rank,
        data_size=layout.data_size,
        drop_last=args.dataloader_drop_last,
        seed=data_seed(args),
        device=layout.device,
        fill=not training and layout.data_size > 1,
        **loader_options(args, layout.data_rank),
    )


class CollatedFeed(Feed):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.share: Share | None = None
        """Of the batch in hand. None for a batch that no loader of ours made."""
        self._shares: dict[int, Share] = {}
        self._evaluated: CollatedLoader | None = None
        self._loss_only = False
        self._on_host: Any = None
        """The batch that is being trained on, before it is moved."""

    def attach(self, sharded: ShardedModel) -> None:
        self._sharded, self._layout = sharded, sharded.layout
        self._head = functools.cache(functools.partial(_exact_head, sharded))

    def describe(self, dataset: Any, args: TrainingArguments) -> dict[str, Any]:
        batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * self._layout.data_size
        return {identity.BATCH: batch} | identity.describe_dataset(dataset, "train_dataset")

    def fetch(self, stock: Stock, batches: Iterator[Any], count: int, loader: Any, *, shifts: bool) -> tuple[Any, Any]:
        self._shares = {}

        def noted() -> Iterator[Any]:
            while (batch := next(batches, None)) is not None:
                if isinstance(loader, CollatedLoader):
                    self._shares[id(batch)] = loader.share
                if isinstance(batch, Mapping) and self._is_real(batch):
                    self._meter.count_batch(batch, shifts=shifts)
                yield batch

        return stock(noted(), count, self._layout.device)

    def _share_of(self, batch: Any) -> Share | None:
        return self._evaluated.share if self._evaluated is not None else self._shares.get(id(batch))

    def _is_real(self, batch: Any) -> bool:
        share = self._share_of(batch)
        return share is None or share.mine > 0

    def countable(self, batch: Any) -> Any:
        if self._is_real(batch):
            return batch
        keys = [key for key in ("labels", "shift_labels") if isinstance(batch.get(key), Tensor)]
        return {**batch, **{key: torch.full_like(batch[key], IGNORE, dtype=torch.long) for key in keys}}

    @contextmanager
    def running(self, batch: Any, *, loss_only: bool = False) -> Iterator[None]:
        self.share, self._loss_only = self._share_of(batch), loss_only
        try:
            yield
        finally:
            self.share, self._loss_only = None, False

    def train(self, stock: Stock, batch: Any, args: TrainingArguments, done: int, optimizer: Any) -> Tensor:
        self._on_host = batch
        try:
            return stock()
        finally:
            self._on_host = None

    def loss(self, stock: Stock, inputs: Any, return_outputs: bool, items: Any, setup: LossSetup) -> Any:
        """In chunks, wherever nobody needs the logits."""
        wants_logits = (return_outputs and not self._loss_only) or setup.own or setup.smoothed
        plain_batch = isinstance(inputs.get("labels"), Tensor) and not _CHANGE_THE_LOSS & inputs.keys()
        if wants_logits or not (plain_batch and setup.causal) or (head := self._head()) is None:
            return stock()
        inputs = {**inputs, "use_cache": False}
        # To look for the labels on the device would be to wait for it.
        given = self._on_host if setup.as_given and self._on_host is not None else inputs
        shifted = given.get("shift_labels")
        found = labelled(given["labels"]) if shifted is None else labelled(shifted, shift=False)
        positions, targets = (each.to(self._layout.device, non_blocking=True) for each in found)
        inputs = {key: value for key, value in inputs.items() if key not in ("labels", "shift_labels")}
        loss = head.cross_entropy(inputs, positions, targets) / (len(targets) if items is None else items)
        return (loss, {}) if return_outputs else loss

    def global_loss(self, stock: Stock, inputs: Any, return_outputs: bool, items: Any, setup: LossSetup) -> Any:
        """This rank's loss, scaled so that the mean over ranks is one process's loss on the global batch.

        A rank with a fraction f of the rows is told f times the count of labels, and its loss is weighted by
        f. That is right both for a mean over rows and for a sum divided by `num_items_in_batch`.
        """
        size = self._layout.data_size
        fraction = 1 / size if self.share is None else self.share.fraction
        pooled = size > 1 and setup.args.average_tokens_across_devices
        if items is not None:
            items = items * (fraction or 1) if pooled else items + (not fraction)
        smoothed = setup.smoothed and items is None and not setup.own and "labels" in inputs
        divisor = (inputs["labels"] != IGNORE).sum().float() if smoothed else None
        watcher = MeanWatcher()
        with ExitStack() as stack:
            stack.enter_context(overridden(setup.args, average_tokens_across_devices=False))
            stack.enter_context(self._sharded.hooks.root_gathered() if setup.own else nullcontext())
            stack.enter_context(self._sharded.offloading_activations())
            stack.enter_context(watcher if pooled else nullcontext())
            try:
                result = stock(**({"return_outputs": True} if return_outputs else {}), num_items_in_batch=items)
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" in str(error):
                    raise UserError(_READS_SHARDS) from error
                raise
        loss = result[0] if return_outputs else result
        if isinstance(loss, DTensor):
            raise UserError(_READS_SHARDS)
        if size > 1:
            divisor = watcher.divisor_of(loss) if divisor is None else divisor
            loss = self._weigh(loss, fraction, divisor if pooled else None)
        return (loss, result[1]) if return_outputs else loss

    def _weigh(self, loss: Tensor, fraction: float, divisor: Tensor | None) -> Tensor:
        weight: Tensor | float = fraction
        if divisor is not None:
            own = divisor * bool(fraction)
            everyone = own.clone()
            dist.all_reduce(everyone)
            weight = own / everyone
        if torch.is_grad_enabled():
            return weighted(loss, weight * self._layout.data_size)
        loss = weighted(loss, weight).float()
        dist.all_reduce(loss)
        return loss

    def gatherer(self, stock: Stock, loader: Any, args: TrainingArguments) -> Callable[[Any], Any]:
        ours = isinstance(loader, CollatedLoader)
        return functools.partial(loader.gather_rows, as_objects=args.eval_use_gather_object) if ours else stock

    def evaluate(
        self, stock: Stock, loader: Any, prefix: str, done: int, optimizer: Any, after_batch: Callable[[], None]
    ) -> EvalLoopOutput:
        if not isinstance(loader, CollatedLoader):
            return stock()
        compare_rows(eval_dataset=loader.dataset)
        self._evaluated, fill, loader.fill = loader, loader.fill, False
        try:
            return stock()._replace(num_samples=loader.rows_seen)
        finally:
            self._evaluated, loader.fill = None, fill


def _exact_head(sharded: ShardedModel) -> ChunkedHead | None:
    """Our chunked loss, if it is exactly the model's own."""
    plain: Any = unwrap(sharded.model)
    # Someone else's `forward` may do anything with its loss, and only for some inputs.
    if not type(plain).forward.__module__.startswith("transformers.models.") or plain.main_input_name != "input_ids":
        return None
    # A term that the model adds to its loss may be too small for the probe to see.
    if any(getattr(plain.config.get_text_config(decoder=True), key, None) for key in _ADD_TO_THE_LOSS):
        return None
    if any(getattr(config, "alora_invocation_tokens", None) for config in adapters_of(sharded.model).values()):
        return None  # an adapter on the head has to see the whole row
    head = ChunkedHead(sharded.model)
    return head if head.probe(sharded.layout.device) else None
