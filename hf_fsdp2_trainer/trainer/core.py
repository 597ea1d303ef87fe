"""`FSDP2Trainer`: what happens in which order. The work is in the bases and the parts."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PrinterCallback, TrainingArguments, set_seed
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from ..checkpoint.revision import at_runs_revision
from ..models.build import load_config
from ..models.hub import locate
from ..models.names import unwrap
from ..parallel import oom, parking
from ..parallel.assembly import assemble
from ..parallel.fsdp import units
from ..parallel.layout import Layout
from ..recipe.data_config import DataConfig
from ..recipe.loading import Recipe, load_recipe
from ..recipe.model_config import ModelConfig
from ..recipe.sharding_config import ShardingConfig
from ..runtime import cache_pytree, devices, ranks
from ..runtime.errors import UserError
from . import arguments, summary
from .checkpointing import Checkpointing
from .display import Profile, ProgressBar
from .logs import Logging
from .meter import Meter
from .optimizing import Optimizing, follow_shards
from .tuned import Tuned, processor_for
from .tuned_path import TunedPath


class FSDP2Trainer(Logging, TunedPath, Optimizing, Checkpointing):
    """`transformers.Trainer`, with the model sharded by FSDP2. Build it and call it on every rank.

    It takes the stock arguments, and `model` may also be a name, a folder or a `ModelConfig`.

    Args:
        data: Turns on the packed path. Datasets are then raw rows, and are templated, packed and balanced here.
        sharding: With neither this nor `data`, precision and activation checkpointing follow `args`.
        peft_config: Adapters to add, such as a `LoraConfig`.
        save_every_minutes: Checkpoints by the clock, as well as by `args.save_strategy`.
        profile: Write a trace of three steps to `output_dir`.
    """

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
        peft_config: Any = None,
        save_every_minutes: float | None = None,
        profile: bool = False,
        _recipe: Recipe | None = None,
        _load_late: bool = False,
    ) -> None:
        # Everything that can be refused is refused before a weight is read.
        arguments.check_launcher()
        self.args = args = args or TrainingArguments("tmp_trainer")
        arguments.check(args, packed=data is not None)
        sharding, stock_numbers = arguments.sharding_for(args, sharding, packed=data is not None)
        self._check_optimizer(sharding, own=optimizers[0] is not None or optimizer_cls_and_kwargs is not None)
        if (model is None) == (model_init is None):
            raise UserError("Pass either model or model_init.")
        self.compute_loss_func, self.model_init, self._recipe = compute_loss_func, model_init, _recipe
        if data is not None:
            self._check_tuned(data_collator, compute_metrics or preprocess_logits_for_metrics)
        device = devices.start(args.device.type, args.ddp_timeout)
        layout = Layout.of(device, sharding.replicas)
        arguments.agree_on_output_dir(args)

        set_seed(args.seed)
        if model_init is not None:
            model = super().call_model_init()
        if isinstance(model, str | os.PathLike):
            model = ModelConfig(os.fspath(model))
        source = locate(at_runs_revision(model, args)) if isinstance(model, ModelConfig) else None
        self._learning_rates = model.learning_rates if source else {}
        self.tuned = None
        if data is not None:
            processing_class = processor_for(model, source, processing_class)
            config = load_config(source) if source else unwrap(model).config
            self.tuned = Tuned(data, args, config, processing_class, train_dataset, eval_dataset)
            train_dataset, eval_dataset = self.tuned.train, self.tuned.eval
        elif source and model.chat_template:
            raise UserError("model.chat_template is for raw rows. Pass data=DataConfig(), or leave it out.")

        options = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
        options = {key: value for key, value in options.items() if value}
        self._assemble = lambda model, source=None: assemble(
            model,
            sharding,
            layout,
            peft_config=peft_config,
            packed=data is not None,
            stock_compute=stock_numbers,
            compile_options=options,
            source=source,
        )
        self._follows_args = stock_numbers is not None
        set_seed(args.seed)  # adapters start the same whether or not the data was in the cache
        self._adopt(self._assemble(model, source))
        follow_shards(optimizers[0], optimizer_cls_and_kwargs, self.sharded)
        self.sharded.renamed.clear()  # these hold the whole weights
        self._check_learning_rates(own_optimizer=optimizers[0] is not None)

        self.meter = Meter(device)
        self._displays: list[Any] = [
            *([ProgressBar()] if self.tuned else []),
            *([Profile()] if profile else []),
        ]
        config = getattr(self.sharded.model, "config", None)
        own_use_cache = {key: value for key, value in getattr(config, "__dict__", {}).items() if key == "use_cache"}
        hidden = {"fsdp": None, "fsdp_plugin_args": None, "torch_compile_backend": "no"}
        with arguments.overridden(args, **hidden):
            super().__init__(
                model=self.sharded.model,
                args=args,
                data_collator=data_collator,
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                compute_loss_func=compute_loss_func,
                compute_metrics=compute_metrics,
                callbacks=[*self._displays, *(callbacks or [])],
                optimizers=optimizers,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
                preprocess_logits_for_metrics=preprocess_logits_for_metrics,
                save_every_minutes=save_every_minutes,
            )
        if config is not None:  # the stock constructor turns it off, also in what is saved
            vars(config).pop("use_cache", None)
            vars(config).update(own_use_cache)
        self.model_init = model_init
        self._validate_args()
        self._tell_accelerate()
        if self.tuned is not None:
            self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        if not (_load_late or ranks.on_main(self._may_resume)):  # else the checkpoint may have the weights
            self._load_weights()

    @classmethod
    def from_recipe(cls, recipe: str | os.PathLike[str] | Recipe, overrides: Sequence[str] = (), **kwargs: Any) -> Self:
        """`recipe` is a file or a bundled recipe's name. `overrides` are `key=value`, as on the command line."""
        arguments.check_launcher()
        recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
        peft_config = recipe.peft_config()
        trainer = cls(
            model=recipe.model,
            args=recipe.training_arguments(),
            data=recipe.data,
            sharding=recipe.sharding,
            peft_config=peft_config,
            save_every_minutes=recipe.save_every_minutes,
            profile=recipe.profile,
            _recipe=recipe,
            **kwargs,
        )
        assert trainer.tuned is not None and trainer.tuned.train is not None
        if "dataloader_num_workers" not in recipe.training and trainer.tuned.train.patches.any():
            trainer.args.dataloader_num_workers = devices.loader_workers()
        return trainer

    def offload(self, to: str | os.PathLike[str] = "cpu") -> parking.Parked:
        """Park the shards and the optimizer's state in host memory or in a folder, until `restore()`."""
        self._load_weights()
        return parking.offload(self.model, self.optimizer, to=to)

    def close(self) -> None:
        """Free the model's shards, the optimizer and the loaders. The process group stays, for the next trainer."""
        if self.model is None:
            return
        self.sharded.weights_in_hand = None
        parking.discard(self.model, self.optimizer)
        self.accelerator.free_memory()
        handler = self.callback_handler
        handler.model = handler.optimizer = handler.lr_scheduler = handler.train_dataloader = None
        handler.eval_dataloader = self.model = self.model_wrapped = self.optimizer = self.lr_scheduler = None
        self.train_dataset = self.eval_dataset = self.tuned = self._step = self._causal_loss = None
        self._eval_dataloaders.clear()
        del self.sharded
        devices.release_memory()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        stock_recomputes = self._follows_args and self.sharded.sharding.activation_checkpointing == "none"
        recompute = self.args.activation_checkpointing and stock_recomputes
        try:
            with self._running(), arguments.overridden(self.args, activation_checkpointing=recompute):
                return super().train(*args, **kwargs)
        finally:
            for display in self._displays:
                display.close()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            self._begin_evaluation("evaluate()")
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            self._begin_evaluation("predict()")
            return super().predict(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a Hugging Face folder, or a PEFT adapter. Call it on every rank."""
        with self._running(), self._watchdog.watching(lambda: "while writing the model"):
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            self.sharded.save(output_dir or self.args.output_dir, processor)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        parking.discard(self.model, self.optimizer)
        self._adopt(self._assemble(model))
        self.sharded.renamed.clear()
        self._causal_loss = None
        self._tell_accelerate()
        return self.sharded.model

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """The shards are where they belong, which with CPU offload is not the device."""

    def _adopt(self, sharded: Any) -> None:
        self.sharded, self._probed = sharded, False
        sharded.layout.set_timeout(self.args.ddp_timeout)
        if self.args.ddp_find_unused_parameters:
            if not hasattr(sharded.model, "set_reduce_scatter_unused_params"):
                raise UserError("ddp_find_unused_parameters needs a newer torch under FSDP2. Upgrade, or leave it out.")
            for unit in units(sharded.model):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
        if self.tuned is not None:
            self.tuned.attach(sharded)

    def _tell_accelerate(self) -> None:
        """Have it add autocast where the stock Trainer would, and never wrap or move the model."""
        if self._follows_args:
            self.accelerator.prepare_model(self.sharded.model, device_placement=False, evaluation_mode=True)
        self.sharded.model._is_accelerate_prepared = True

    def _may_resume(self) -> bool:
        return bool(self.args.resume_from_checkpoint) or any(Path(self.args.output_dir).glob("checkpoint-*"))

    def _load_weights(self) -> None:
        self.sharded.load()
        if self.tuned is not None and not self._probed:
            self._probed = True
            with oom.explained(self._out_of_memory):
                self.tuned.runner.loss.probe(self.sharded.layout.device)

    def _begin_evaluation(self, action: str) -> None:
        ranks.expect_everyone(action)
        self._load_weights()

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self.model is None:
            raise UserError("This trainer is closed. Build a new one.")
        parking.refuse_if_parked(self.model)
        with oom.explained(self._out_of_memory), cache_pytree.sharded_run():
            yield

    def _out_of_memory(self, error: BaseException) -> str:
        data = self.tuned.config if self.tuned else None
        return oom.explain(error, self.sharded.sharding, data, model=self.model, optimizer=self.optimizer)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        self._load_weights()
        summary.describe_model(self.sharded)
        if self.tuned is not None:
            summary.describe_data(self.tuned, max_steps, ranks.world_size())
        if self._recipe is not None:
            filled = dataclasses.replace(self._recipe, sharding=self.sharded.sharding)
            ranks.on_main(lambda: filled.write(Path(self.args.output_dir, "recipe.yaml"), self.args))
        prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        self.meter.restart()
        return prepared


Trainer = FSDP2Trainer
