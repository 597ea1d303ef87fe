"""`FSDP2Trainer`: where it steps into the stock loop, in the order in which that loop runs.

The work is done by the objects that it owns: a `Layout`, a `Feed`, an `Objective` and a `Checkpointer`. None of
them holds the trainer. docs/architecture.md has the map.

A method with one underscore, or none, overrides the stock one. Our own names have two, so that none collides with a
subclass's. `__around_X` goes round `X`, whichever class has the last word on it.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import datasets
import torch
import transformers
from peft import PeftConfig
from torch import Tensor, nn
from transformers import PrinterCallback, TrainingArguments, set_seed
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_utils import EvalLoopOutput

from .. import optim
from ..checkpoint import identity
from ..checkpoint.checkpointer import Checkpointer
from ..checkpoint.contents import Snapshot
from ..checkpoint.start import may_resume
from ..checkpoint.upload import should_upload, upload
from ..models.source import Source
from ..parallel import gradients, oom, parking
from ..parallel.layout import Layout
from ..recipe.data_config import DataConfig
from ..recipe.loading import Recipe, load_recipe
from ..recipe.objective_config import ObjectiveConfig
from ..recipe.sharding_config import ShardingConfig
from ..runtime import activity, cache_pytree, devices, ranks
from ..runtime.errors import UserError
from ..step.preference import objective_of
from ..weights.shards import reshard
from . import arguments, optimizer_setup, rank_check
from .best_model import BestModel
from .collated_feed import CollatedFeed, collated_loader
from .display import Profile, ProgressBar, describe_kernels, describe_model
from .feed import Feed, LossSetup, Stock
from .gradient_check import checked_norm
from .meter import Meter
from .metrics_file import MetricsFile
from .model_factory import ModelFactory
from .packed_data import PackedData
from .packed_feed import PackedFeed, check_packable
from .pair_feed import DpoFeed, PairFeed
from .reference_model import ReferenceModel, find_reference
from .subclass_support import SubclassSupport


class FSDP2Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the model sharded by FSDP2. Build it and call it on every rank.

    It takes the stock arguments, and `model` may also be a name, a folder or a `ModelConfig`.

    Args:
        data: Turns on the packed path. Datasets are then raw rows, and are templated, packed and balanced here.
        sharding: With neither this nor `data`, precision and activation checkpointing follow `args`.
        peft_config: Adapters to add, such as a `LoraConfig`.
        save_every_minutes: Checkpoints by the clock, as well as by `args.save_strategy`.
        profile: Write a trace of three steps to `output_dir`.
        early_stopping: Such as `{"patience": 3, "threshold": 0}`, on `args.metric_for_best_model`.
        objective: What to minimise, such as `"dpo"`. The default is the supervised loss. Others need `data`.
    """

    # The stock constructor sets these.
    model: Any
    optimizer: Any
    train_dataset: Any
    eval_dataset: Any
    control: Any
    gather_function: Any
    push_in_progress: Any

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        *,
        data: DataConfig | None = None,
        sharding: ShardingConfig | None = None,
        peft_config: PeftConfig | None = None,
        save_every_minutes: float | None = None,
        profile: bool = False,
        objective: ObjectiveConfig | str | None = None,
        early_stopping: Mapping[str, Any] | None = None,
        _recipe: Recipe | None = None,
        _load_late: bool = False,
        _support: SubclassSupport | None = None,
    ) -> None:
        # 1. Refuse what can be refused without the other ranks.
        arguments.check_launcher()
        self.args = args = args or TrainingArguments("tmp_trainer")
        self.compute_loss_func, self.model_init, self.__recipe = compute_loss_func, model_init, _recipe
        packed, own_optimizer = data is not None, optimizers[0] is not None
        arguments.check(args, packed=packed, seq2seq=isinstance(self, transformers.Seq2SeqTrainer))
        objective = ObjectiveConfig.of(objective)
        objective.check(data)
        sharding, stock_compute = arguments.sharding_for(args, sharding, packed=packed)
        own = own_optimizer or optimizer_cls_and_kwargs is not None
        optimizer_setup.check_optimizer(args, stochastic=sharding.precision == "bf16", own=own)
        self.__best = BestModel(args, early_stopping, data)
        if (model is None) == (model_init is None):
            raise UserError("Pass either model or model_init.")
        if packed:
            metrics = compute_metrics or preprocess_logits_for_metrics
            check_packable(own_loss=self.__has_own_loss(), collator=data_collator, metrics=metrics)

        # 2. Join them, and see that they were started alike.
        device = devices.start(args.device.type, args.ddp_timeout)
        self.__configs: dict[str, Any] = {
            "model": arguments.model_section(model),
            "objective": objective,
            "data": data,
            "sharding": sharding,
            "early_stopping": self.__best.stopping,
        }
        rank_check.compare_settings(self.__configs | {"training": args}, peft_config, save_every_minutes)
        self.__layout = Layout.of(device, sharding)
        arguments.agree_on_output_dir(args)
        self.__checkpointer = Checkpointer(args, self.__layout, save_every_minutes)
        self.__factory = ModelFactory(sharding, stock_compute, self.__layout, peft_config, packed)
        self.__meter, self.__metrics_file = Meter(self.__layout), MetricsFile(self.__checkpointer.guard)

        # 3. Read the data before any weight, so that a bad row is found in seconds.
        set_seed(args.seed)
        model, source = self.__factory.find(super().call_model_init() if model is None else model, args)
        self.__configs["model"] = named = arguments.model_section(model)
        rank_check.compare_files(named.name, source)
        processing_class = self.__factory.processor(model, source, processing_class)
        self.__feed: Feed = CollatedFeed(self.__meter)
        if data is not None:
            rank_check.compare_rows(train_dataset=train_dataset, eval_dataset=eval_dataset)
            data = data.for_group(sharding.group_size, objective.sequences)
            examples = PackedData(
                data, args, model, source, processing_class, train_dataset, eval_dataset, pairs=objective.pairs
            )
            train_dataset, eval_dataset, processing_class = examples.train, examples.eval, examples.processor
            self.__feed = self.__packed_feed(examples, objective, source)

        # 4. Shard the model.
        set_seed(args.seed)  # adapters start the same whether or not the data was in the cache
        self.__sharded = self.__factory.build(model, args, source)
        rank_check.compare_built(self.__sharded, files=source is None)
        self.__feed.attach(self.__sharded)
        self.__user_made = [each is not None for each in optimizers]
        optimizer_setup.follow_shards(optimizers[0], optimizer_cls_and_kwargs, self.__sharded)
        optimizer_setup.check_rates(named.learning_rates, self.__sharded.model, own_optimizer=own_optimizer)

        # 5. The stock constructor.
        self.__displays: list[ProgressBar | Profile] = [*[ProgressBar()] * packed, *[Profile()] * profile]
        with arguments.hidden_from_stock(args, self.__sharded.model):
            super().__init__(
                model=self.__sharded.model,
                args=args,
                data_collator=data_collator,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                compute_loss_func=compute_loss_func,
                compute_metrics=compute_metrics,
                callbacks=[*self.__displays, *(callbacks or []), self.__best, self.__metrics_file],
                optimizers=optimizers,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
                preprocess_logits_for_metrics=preprocess_logits_for_metrics,
            )
        self.model_init = model_init
        self._eval_dataloaders: dict[str, Any] = {}
        self._validate_args()
        self.__factory.introduce(self.__sharded.model, self.accelerator)
        if packed:
            self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        # On the instance, so that they also go round a subclass's own methods.
        self.__dict__.update(
            training_step=partial(self.__around_training_step, self.training_step),
            compute_loss=partial(self.__around_compute_loss, self.compute_loss),
            prediction_step=partial(self.__around_prediction_step, self.prediction_step),
        )
        self.__support = _support
        if _support is not None:
            _support.attach(self.__factory, self.__feed, self.accelerator, args)

        # 6. Read the weights, unless a checkpoint may have them or a reference needs the memory first.
        if not (_load_late or objective.reference or ranks.on_main(lambda: may_resume(args))):
            self.__load_weights()

    @classmethod
    def from_recipe(cls, recipe: str | os.PathLike[str] | Recipe, overrides: Sequence[str] = (), **kwargs: Any) -> Self:
        """`recipe` is a file or a bundled recipe's name. `overrides` are `key=value`, as on the command line."""
        arguments.check_launcher()
        recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
        trainer = cls(
            model=recipe.model,
            peft_config=recipe.peft_config(),
            args=recipe.training_arguments(),
            data=recipe.data,
            sharding=recipe.sharding,
            save_every_minutes=recipe.save_every_minutes,
            profile=recipe.profile,
            objective=kwargs.pop("objective", recipe.objective),
            early_stopping=recipe.early_stopping,
            _recipe=recipe,
            **kwargs,
        )
        if "dataloader_num_workers" not in recipe.training and trainer.train_dataset.patches.any():
            trainer.args.dataloader_num_workers = devices.loader_workers()
        return trainer

    # What a user calls

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        arguments.check_length(self.args)
        if self.model is not None:
            rank_check.compare_runs(self.__describe_run)
        checkpointing = self.args.activation_checkpointing and self.__factory.leaves_checkpointing_to_stock
        try:
            with (
                self.__running(),
                self.__holding(trial),
                self.__checkpointer.starting(resume_from_checkpoint) as checkpoint,
                arguments.overridden(self.args, activation_checkpointing=checkpointing),
                self.__feed.training(self.args),
                ExitStack() as at_end,
            ):
                for display in self.__displays:
                    at_end.callback(display.close)
                at_end.callback(self.__feed.after_training)
                return super().train(checkpoint, trial, *args, **kwargs)
        finally:
            self.is_in_train = False

    def run_to_end(self) -> bool:
        """Train from wherever `output_dir` got to, and write the result. False if that was done already."""
        with self.__holding():
            if not self.__checkpointer.has_work_left():
                return False
            self.train()
            with self.__checkpointer.writing_result():
                self.save_model()
        return True

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_tagged = isinstance(tag := kwargs.get("eval_dataset"), str) and bool(tag)
        packed = self.__configs["data"] is not None
        if packed and not is_tagged and kwargs.get("metric_key_prefix", "").endswith("_"):
            kwargs["metric_key_prefix"] = kwargs["metric_key_prefix"].removesuffix("_")  # the set with an empty tag
        with self.__running(everyone="evaluate()"):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        if self.__configs["data"] is not None:
            raise UserError(
                "predict() returns logits, which are never whole with `data`.\n"
                "Use evaluate() for the loss, and `hf-fsdp2 evaluate` or model.generate() for answers."
            )
        with self.__running(everyone="predict()"):
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a Hugging Face folder, or a PEFT adapter. Call it on every rank."""
        with self.__running(), self.__checkpointer.watchdog.watching(lambda: "while writing the model"):
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            self.__sharded.save(output_dir or self.args.output_dir, processor, guard=self.__checkpointer.guard)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def offload(self, to: str | os.PathLike[str] = "cpu") -> parking.Parked:
        """Park the shards and the optimizer's state in host memory or in a folder, until `restore()`."""
        self.__load_weights()
        return parking.offload(self.model, self.__plain_optimizer, to=to)

    def close(self) -> None:
        """Free the model's shards, the optimizer and the loaders. The process group stays, for the next trainer."""
        if self.model is None:
            return
        self.__sharded.weights_in_hand = None
        parking.discard(self.model, self.__plain_optimizer)
        self.accelerator.free_memory()
        handler = self.callback_handler
        handler.model = handler.optimizer = handler.lr_scheduler = handler.train_dataloader = None
        handler.eval_dataloader = self.model = self.model_wrapped = self.optimizer = self.lr_scheduler = None
        self.train_dataset = self.eval_dataset = None
        self._eval_dataloaders.clear()
        del self.__sharded, self.__feed
        devices.release_memory()

    # Before the first step

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        parking.discard(self.model, self.__plain_optimizer)
        self.__sharded = self.__factory.build(model, self.args)
        self.__sharded.renamed.clear()
        self.__feed.attach(self.__sharded)
        self.__factory.introduce(self.__sharded.model, self.accelerator)
        return self.__sharded.model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The shards are where they belong, which with CPU offload is not the device."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self.__feed.before_resume(resume_from_checkpoint)
        self.__checkpointer.load_weights(resume_from_checkpoint, self.__sharded)

    def get_train_dataloader(self) -> Any:
        return self.__feed.train_loader(super().get_train_dataloader, self.args)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        """Where the stock `get_*_dataloader` end, and so only for a user's own dataset."""
        collate = self.data_collator
        if isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collate = self._get_collator_with_removed_columns(collate, description=description)
        loader = collated_loader(
            dataset, sampler_fn, collate, batch_size, self.args, self.__layout, training=is_training
        )
        if dataloader_key is not None and self.args.dataloader_persistent_workers:
            self._eval_dataloaders[dataloader_key] = loader
        return loader

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self.__feed.batch_size(partial(super().get_total_train_batch_size, args))

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *args: Any) -> tuple[int, int]:
        super()._init_training_state(max_steps, steps_per_epoch, *args)
        self.state.train_batch_size = self.args.train_batch_size
        self.__best.begin(self.args, self.__feed.measured_on)
        return self.__checkpointer.begin(self.state, steps_per_epoch, self.__sharded, self.processing_class)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        describe_model(self.__sharded)
        self.__feed.summarise(max_steps)
        if self.__recipe is not None:
            filled = replace(self.__recipe, sharding=self.__sharded.sharding, objective=self.__configs["objective"])
            ranks.on_main(self.__checkpointer.guard)
            ranks.on_main(lambda: filled.write(Path(self.args.output_dir, "recipe.yaml"), self.args))
        self.__feed.before_first_step()
        self.__load_weights()
        reshard(self.model)
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        optimizer_setup.check_holds_shards(self.optimizer, self.model)
        describe_kernels(self.model, self.__plain_optimizer)
        self.__meter.restart()
        return prepared

    def get_optimizer_cls_and_kwargs(self, args: Any = None, model: nn.Module | None = None) -> tuple[Any, Any]:
        if not isinstance(self, FSDP2Trainer):  # called on the class, as the stock static method can be
            return transformers.Trainer.get_optimizer_cls_and_kwargs(self, args)
        stochastic = self.__factory.sharding.precision == "bf16"
        return optim.choose(args, self.model if model is None else model, stochastic=stochastic)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            reshard(self.model)
            rates = self.__configs["model"].learning_rates
            optimizer_setup.set_rates(super().create_optimizer(model), self.model, rates)
        return self.optimizer

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.__checkpointer.load_optimizer(checkpoint, self.model, self.__plain_optimizer, self.lr_scheduler)
            self.__feed.resume(checkpoint, self.args)

    # An epoch

    def _run_epoch(self, **loop: Any) -> None:
        with self.__checkpointer.epoch(loop["epoch"], loop["train_dataloader"], self.model, self.control) as resumed:
            if resumed is None or self.__catch_up(resumed, loop):
                super()._run_epoch(**loop)

    def __catch_up(self, saved: dict[str, Any], loop: dict[str, Any]) -> bool:
        """Go on as the run would have after its save. Returns whether the epoch has steps left."""
        self._total_loss_scalar -= self.__meter.restore(saved, self._tr_loss)
        self._globalstep_last_logged = saved["last_logged_step"]
        self.__best.restore(saved["carried"], self.state)
        over = saved["step"] >= self.state.max_steps or self.__best.should_stop(self.state)
        self.control.should_save, self.control.should_training_stop = False, over
        ending = saved["position"].get("ending", {})
        if ending.get("complete"):
            self.__checkpointer.random.restore()
        if ending:
            self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
            rest = (loop[key] for key in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time"))
            self._maybe_log_save_evaluate(
                self._tr_loss, ending["grad_norm"], *rest, learning_rate=ending["learning_rate"]
            )
        return not (ending.get("complete") or self.control.should_training_stop)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        ours = hasattr(dataloader, "skipping")
        return dataloader.skipping(num_batches) if ours else super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Called before an epoch's first batch or, in mid-epoch, after the first step's batches."""
        self.__checkpointer.random.restore()

    # A step, 1: fetch its batches. A packed step is one batch, which holds all of this rank's micro-batches.

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        loader, shifts = self.callback_handler.train_dataloader, self._loss_shifts_labels
        with self.__checkpointer.saving_on_failure(self.__save_now), self.__meter.waiting_for_data():
            return self.__feed.fetch(super().get_batch_samples, epoch_iterator, num_batches, loader, shifts=shifts)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        return super()._get_num_items_in_batch([self.__feed.countable(batch) for batch in batch_samples], device)

    # 2: forward and backward. The packed feed runs the objective, and the collated feed comes to `compute_loss`.

    def __around_training_step(self, step: Stock, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        with self.__feed.running(inputs):
            loss = step(model, inputs, *args, **kwargs)
        self.__meter.add_loss(loss.detach())
        return loss

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        stock = partial(super().training_step, model, inputs, num_items_in_batch)
        return self.__feed.train(stock, inputs, self.args, self.state.global_step, self.optimizer)

    def __around_compute_loss(
        self, loss: Stock, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        stock = partial(loss, model, inputs)
        return self.__feed.global_loss(stock, inputs, return_outputs, num_items_in_batch, self.__loss_setup())

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        stock = partial(super().compute_loss, model, inputs, return_outputs, num_items_in_batch)
        return self.__feed.loss(stock, inputs, return_outputs, num_items_in_batch, self.__loss_setup())

    def floating_point_ops(self, inputs: Any) -> float:
        return self.__feed.flops(partial(super().floating_point_ops, inputs), inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            self.__feed.count_tokens(partial(super()._track_num_input_tokens, inputs), self.state)

    # 3: take the gradient's norm, skip the step if it is not finite, and clip. The stock loop then updates.

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        norm = self._get_grad_norm(model)
        gradients.clip(model, norm, self.args.max_grad_norm)
        return norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        if grad_norm is not None:
            return grad_norm
        return checked_norm(self.__sharded, self.__meter, self.state.global_step + 1, self.__feed.rows_of_step)

    # 4: agree with the other ranks, then log, evaluate, save and stop, in that order. Also after each epoch.

    def _maybe_log_save_evaluate(self, loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        self.__checkpointer.progress.note(self.state.global_step, grad_norm, kwargs.get("learning_rate"))
        state = self.control, self.model, self.__plain_optimizer, self.__meter.skipped_in_a_row
        self.__feed.look_ahead(self.control, partial(self.__checkpointer.agree, *state))
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self.__meter.end_line()
        super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)
        if self.__checkpointer.save_is_due:  # save_strategy "best" has overruled the clock or a signal
            self.__save_now()
        self.__checkpointer.stop_if_asked()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self.__meter.take_line())
        super().log(logs, start_time)
        if answers := self.__feed.take_answers():  # trackers take numbers only
            self.state.log_history[-1]["eval_generations"] = answers
        self.__metrics_file.add(self.args, self.state, self.state.log_history[-1])

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.state.global_step:  # eval_on_start, which the run had before it was resumed
            return {}
        with self.__meter.paused():
            metrics = super()._evaluate(trial, ignore_keys_for_eval, skip_scheduler)
        self.control.should_training_stop = bool(ranks.largest([self.control.should_training_stop])[0])
        return metrics

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.store_flos()
        loop = self.lr_scheduler, self.state, self.control, self.callback_handler.callbacks
        carried = self.__meter.state() | self.__best.carried()
        now = Snapshot(self.__plain_optimizer, *loop, self._tr_loss, self._globalstep_last_logged, carried)
        files = self.__feed.checkpoint_files
        with self.__holding(trial):
            to_push = self.__checkpointer.save(
                now, self.__sharded, self.processing_class, files, training=self.is_in_train
            )
        if to_push is not None:
            self._push_from_checkpoint(str(to_push))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """The stock one copies the model out of the checkpoint, which holds shards here."""
        if ranks.on_main(lambda: should_upload(self.args, self.push_in_progress)):
            with activity.paused():
                ranks.on_main(self._finish_current_push)  # it is still reading the files that are replaced next
            self.save_model(self.args.output_dir, _internal_call=True)
            if self.is_world_process_zero():
                self.callback_handler.on_push_begin(self.args, self.state, self.control)
                self.push_in_progress = upload(
                    self.hub_model_id, self.args, Path(checkpoint_folder), self.state.global_step
                )

    # After the last step

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.__checkpointer.end(self.model, self.state.best_model_checkpoint)
        self._tr_loss.fill_(ranks.total([self._tr_loss.item()])[0] / self.__layout.world_size)  # the unlogged steps
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.__checkpointer.load_best(self.state.best_model_checkpoint, self.__sharded)

    # An evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        stock = partial(super().get_eval_dataloader, eval_dataset)
        return self.__feed.eval_loader(stock, self.eval_dataset if rows is None else rows, self.args)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self.callback_handler.eval_dataloader = dataloader
        self.gather_function = self.__feed.gatherer(self.gather_function, dataloader, self.args)
        stock = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        tell = partial(self.callback_handler.on_prediction_step, self.args, self.state, self.control)
        prefix = kwargs.get("metric_key_prefix", "eval")
        return self.__feed.evaluate(stock, dataloader, prefix, self.state.global_step, self.optimizer, tell)

    def __around_prediction_step(
        self, step: Stock, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        loss_only = prediction_loss_only and type(self).prediction_step is transformers.Trainer.prediction_step
        with self.__feed.running(inputs, loss_only=loss_only):
            return step(model, inputs, prediction_loss_only, *args, **kwargs)

    # Helpers

    @property
    def __plain_optimizer(self) -> Any:
        return optim.unwrapped(self.optimizer)

    def __packed_feed(self, examples: PackedData, config: ObjectiveConfig, source: Source | None) -> PackedFeed:
        parts = examples, objective_of(config, self.__layout.context), self.__meter
        if config.name != "dpo":
            return PairFeed(*parts) if config.pairs else PackedFeed(*parts)
        model = self.__configs["model"]
        other = find_reference(config, model, examples.model_config, examples.processor)
        rebuild = partial(self.__factory.build, model, self.args, source) if source else None
        return DpoFeed(*parts, self.args, self.__checkpointer, ReferenceModel(other, rebuild, self.args.seed))

    def __save_now(self) -> None:
        self._save_checkpoint(self.model, None)
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def __has_own_loss(self) -> bool:
        return type(self).compute_loss is not FSDP2Trainer.compute_loss or self.compute_loss_func is not None

    def __loss_setup(self) -> LossSetup:
        causal = self._loss_shifts_labels and self.model_accepts_loss_kwargs
        as_given = type(self)._prepare_inputs is transformers.Trainer._prepare_inputs
        as_given &= type(self)._prepare_input is transformers.Trainer._prepare_input
        return LossSetup(self.args, self.__has_own_loss(), self.label_smoother is not None, causal, as_given)

    def __load_weights(self) -> None:
        self.__sharded.load()
        with oom.explained(self.__out_of_memory):
            self.__feed.weights_are_loaded()

    def __out_of_memory(self, error: BaseException) -> str:
        held = {"model": self.model, "optimizer": self.__plain_optimizer}
        data, sequences = self.__configs["data"], self.__configs["objective"].sequences
        return oom.explain(error, self.__sharded.sharding, data, **held, sequences=sequences)

    @contextmanager
    def __running(self, everyone: str | None = None) -> Iterator[None]:
        """`everyone` names a call that needs the weights, and that scripts tend to make on rank 0 alone."""
        if self.model is None:
            raise UserError("This trainer is closed. Build a new one.")
        parking.refuse_if_parked(self.model)
        with oom.explained(self.__out_of_memory), cache_pytree.sharded_run():
            if everyone is not None:
                ranks.expect_everyone(everyone)
                self.__load_weights()
            yield

    def __holding(self, trial: Any = None) -> AbstractContextManager[None]:
        describe = partial(self.__describe_run, self.__sharded.source)
        return self.__checkpointer.holding(self.args, self._get_output_dir(trial), describe)

    def __describe_run(self, source: Source | None = None) -> identity.Run:
        made = (self.__plain_optimizer, self.lr_scheduler)
        optimizer, scheduler = [each if by_user else None for each, by_user in zip(made, self.__user_made, strict=True)]
        own = identity.describe_own_optimizer(optimizer, scheduler, self.optimizer_cls_and_kwargs)
        own |= self.__support.settings(self.args) if self.__support else {}
        data = self.__feed.describe(self.train_dataset, self.args)
        return identity.describe_run(self.model, source, self.__configs | {"training": self.args}, data, own)


Trainer = FSDP2Trainer
