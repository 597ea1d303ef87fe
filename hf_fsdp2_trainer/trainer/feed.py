"""Where a step's batches come from, and how they go through the model."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, seed_worker

from ..parallel.sharded_model import ShardedModel
from ..runtime.signals import shield_worker

Stock = Callable[..., Any]
"""The method of `transformers.Trainer` that the feed stands in for. Its arguments are bound, unless they may change."""


@dataclass(frozen=True)
class LossSetup:
    """What decides the stock loss. A subclass may change any of it after the trainer is built."""

    args: TrainingArguments
    own: bool
    """The user wrote `compute_loss` or `compute_loss_func`."""
    smoothed: bool
    causal: bool
    """The model predicts each next token, and divides by `num_items_in_batch`."""
    as_given: bool
    """Between `training_step` and the loss, a batch is only moved to the device."""


class Feed(ABC):
    """`PackedFeed` or `CollatedFeed`, chosen once. What one does not override, it leaves to the stock Trainer."""

    @abstractmethod
    def attach(self, sharded: ShardedModel) -> None:
        """The model is there, or `model_init` has made another. Its weights may not be."""

    def weights_are_loaded(self) -> None:  # noqa: B027
        """Called before each use of the model."""

    @abstractmethod
    def describe(self, dataset: Any, args: TrainingArguments) -> dict[str, Any]:
        """What a resume must compare about the examples and the batch."""

    def summarise(self, steps: int) -> None:  # noqa: B027
        """Print the feed's lines of the opening summary."""

    def before_resume(self, checkpoint: str) -> None:  # noqa: B027
        """The last call in which the model is as the run started. The checkpoint's weights are loaded next."""

    def before_first_step(self) -> None:  # noqa: B027
        """The output folder is the run's. The model's weights may not be loaded yet."""

    def resume(self, checkpoint: str, args: TrainingArguments) -> None:  # noqa: B027
        """The loader is made, and the run goes on from this checkpoint."""

    def checkpoint_files(self) -> dict[str, bytes]:
        """What the feed keeps in a checkpoint. Called on rank 0."""
        return {}

    def after_training(self) -> None:  # noqa: B027
        """However it has ended."""

    def training(self, args: TrainingArguments) -> AbstractContextManager[None]:
        """Around `train()`."""
        return nullcontext()

    # Loaders

    def train_loader(self, stock: Stock, args: TrainingArguments) -> Any:
        return stock()

    def eval_loader(self, stock: Stock, rows: Any, args: TrainingArguments) -> Any:
        return stock()

    def batch_size(self, stock: Stock) -> int:
        return stock()

    # One step

    @abstractmethod
    def fetch(self, stock: Stock, batches: Iterator[Any], count: int, loader: Any, *, shifts: bool) -> tuple[Any, Any]:
        """A step's `count` batches, and the stock Trainer's `num_items_in_batch`."""

    def countable(self, batch: Any) -> Any:
        """`batch`, with only the labels that count towards `num_items_in_batch`."""
        return batch

    def running(self, batch: Any, *, loss_only: bool = False) -> AbstractContextManager[None]:
        """Around the training or prediction step of one batch."""
        return nullcontext()

    def train(self, stock: Stock, batch: Any, args: TrainingArguments, done: int, optimizer: Any) -> Tensor:
        """Forward and backward, after `done` steps. The mean of the ranks' results is the loss."""
        return stock()

    def loss(self, stock: Stock, inputs: Any, return_outputs: bool, items: Any, setup: LossSetup) -> Any:
        return stock()

    def global_loss(self, stock: Stock, inputs: Any, return_outputs: bool, items: Any, setup: LossSetup) -> Any:
        """Goes round `compute_loss`, whoever wrote it."""
        return stock(return_outputs=return_outputs, num_items_in_batch=items)

    def flops(self, stock: Stock, batch: Any) -> float:
        return stock()

    def count_tokens(self, stock: Stock, state: TrainerState) -> None:
        stock()

    def look_ahead(self, control: TrainerControl, agree: Callable[[bool], bool]) -> None:
        """Call `agree`, the step's one collective on the host. It says whether any rank doubts its next batch."""
        agree(True)

    def rows_of_step(self, step: int) -> str:
        """The examples of the step in hand, for a message."""
        return f"batch {step} of the run"

    # Evaluation

    def gatherer(self, stock: Stock, loader: Any, args: TrainingArguments) -> Callable[[Any], Any]:
        """What collects the ranks' predictions."""
        return stock

    @abstractmethod
    def evaluate(
        self, stock: Stock, loader: Any, prefix: str, done: int, optimizer: Any, after_batch: Callable[[], None]
    ) -> EvalLoopOutput: ...

    def measured_on(self, key: str | None) -> str | None:
        """A text that changes with the data of a logged metric, if that can be known."""
        return None

    def take_answers(self) -> list[dict[str, str]]:
        """What the last evaluation generated."""
        return []


def loader_options(args: TrainingArguments, data_rank: int) -> dict[str, Any]:
    """For torch's `DataLoader`."""
    workers = args.dataloader_num_workers
    return {
        "num_workers": workers,
        "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
        "persistent_workers": args.dataloader_persistent_workers,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "worker_init_fn": functools.partial(_start_worker, workers=workers, rank=data_rank),
    }


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def _start_worker(worker: int, workers: int, rank: int) -> None:
    seed_worker(worker, num_workers=workers, rank=rank)
    shield_worker()
