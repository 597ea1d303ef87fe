"""Our hold on transformers: every argument is classed, and every method that we override is still there."""

import dataclasses
import inspect
import math
from types import SimpleNamespace

import pytest
import transformers
from transformers import TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.recipe import training_fields
from hf_fsdp2_trainer.trainer import arguments
from tests import tiny
from tests.ranks import run_ranks

OVERRIDDEN = """
    _clip_grad_norm _evaluate _finalize_training _get_dataloader _get_grad_norm _get_num_items_in_batch
    _init_training_state _load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state
    _maybe_log_save_evaluate _move_model_to_device _prepare_for_training _push_from_checkpoint _run_epoch
    _save_checkpoint _track_num_input_tokens call_model_init floating_point_ops get_batch_samples
    get_resumed_dataloader get_total_train_batch_size
"""


def test_every_field_is_classed_once():
    classed = [
        *training_fields.AS_STOCK,
        *training_fields.TRANSLATED,
        *training_fields.COLLATED_ONLY,
        *training_fields.REFUSED,
    ]
    assert sorted(classed) == sorted(field.name for field in dataclasses.fields(TrainingArguments))


@pytest.mark.parametrize("name", OVERRIDDEN.split())
def test_the_stock_trainer_still_calls(name):
    assert name in vars(transformers.Trainer)
    assert f"self.{name}(" in inspect.getsource(transformers.Trainer)


def test_the_constructor_takes_the_stock_arguments_in_their_order():
    stock = list(inspect.signature(transformers.Trainer.__init__).parameters)
    assert list(inspect.signature(FSDP2Trainer.__init__).parameters)[: len(stock)] == stock


def test_what_can_not_take_effect_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    packed = {"data": DataConfig(), "train_dataset": tiny.chats(4)}

    class OwnLoss(FSDP2Trainer):
        def compute_loss(self, *args, **kwargs): ...

    cases = [
        ({"auto_find_batch_size": True}, {}, "hf-fsdp2 plan"),
        ({"fp16": True}, {}, "Use bf16"),
        ({"use_cache": True}, {}, "builds no cache"),
        ({"accelerator_config": {"split_batches": True}}, {}, "split_batches"),
        ({"fsdp": True, "fsdp_config": {"min_num_params": 10}}, {}, "min_num_params"),
        ({"fsdp": True, "fsdp_config": {"cpu_offload": True}}, {"sharding": ShardingConfig()}, "disagree"),
        ({"fsdp": True, "fsdp_config": {"fsdp_sharding_strategy": "FULL_SHRAD"}}, {}, "full_shrad. Use one of"),
        ({"fsdp": True, "fsdp_config": {"offload_params": "ture"}}, {}, "ture. Use one of"),
        *(({name: math.inf}, {}, f"{name} is inf") for name in ("learning_rate", "weight_decay", "adam_epsilon")),
        *(({name: -1}, {}, f"{name} is -1") for name in ("save_steps", "logging_steps", "eval_delay")),
        ({"eval_strategy": "steps", "eval_steps": -1}, {}, "eval_steps is -1"),
        ({"gradient_accumulation_steps": 0}, {}, "1 or more"),
        ({"max_grad_norm": math.nan}, {}, "max_grad_norm is nan"),
        *(({"num_train_epochs": value}, packed, "num_train_epochs is") for value in (0, -1, math.inf, math.nan)),
        *(({"max_steps": value}, packed, "max_steps is") for value in (0, -2)),
        ({"gradient_accumulation_steps": 2}, packed, "data.batch_size"),
        ({"eval_strategy": "epoch"}, packed, "nothing to evaluate on"),
        ({}, packed | {"compute_loss_func": print}, "changes its meaning"),
        ({}, packed | {"compute_metrics": print}, "compute_metrics"),
    ]

    def work():
        for settings, keywords, said in cases:
            with pytest.raises(ValueError, match=said):
                FSDP2Trainer(str(folder), TrainingArguments(tmp_path, **settings), **keywords)
        with pytest.raises(ValueError, match="changes its meaning"):
            OwnLoss(str(folder), TrainingArguments(tmp_path), **packed)
        rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
        args = TrainingArguments(tmp_path, num_train_epochs=0, save_strategy="no", save_steps=-1)
        only_evaluates = FSDP2Trainer(str(folder), args, train_dataset=rows, eval_dataset=rows)
        assert only_evaluates.evaluate()["eval_loss"] > 0
        with pytest.raises(ValueError, match="num_train_epochs is 0"):
            only_evaluates.train()
        args = TrainingArguments(tmp_path, num_train_epochs=math.inf, max_steps=1, save_strategy="no")
        assert FSDP2Trainer(str(folder), args, train_dataset=rows).train().global_step == 1

    run_ranks(0, work)


@pytest.mark.parametrize(
    ("number", "name", "reshards", "replicas"),
    [
        (1, "FULL_SHARD", True, 1),
        (2, "SHARD_GRAD_OP", False, 1),
        (3, "NO_SHARD", False, 16),
        (4, "HYBRID_SHARD", True, 2),
        (5, "HYBRID_SHARD_ZERO2", False, 2),
    ],
)
def test_sharding_strategies_mean_what_they_mean_in_accelerate(monkeypatch, number, name, reshards, replicas):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for value in (number, str(number), name):
        args = SimpleNamespace(fsdp_config={"fsdp_sharding_strategy": value}, world_size=16)
        sharding = ShardingConfig(**arguments._from_fsdp_config(args))
        assert (sharding.reshard_after_forward, sharding.replicas) == (reshards, replicas)


def test_the_mean_loss_and_the_order_of_callbacks_are_the_stock_ones(tmp_path):
    base = tiny.save_model(tmp_path / "model")
    rows = [{"input_ids": [n, 1, 2, 3], "labels": [n, 1, 2, 3]} for n in range(6)]

    def work(kind, size):
        events = []

        class Note(transformers.TrainerCallback):
            def on_save(self, *_, **__):
                events.append("save")

            def on_epoch_end(self, *_, **__):
                events.append("epoch_end")

        args = TrainingArguments(
            tmp_path / kind.__name__, per_device_train_batch_size=size, save_steps=2, logging_steps=4
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        return kind(model, args, train_dataset=rows, callbacks=[Note()]).train().training_loss, events

    ((loss, events),) = run_ranks(0, lambda: work(transformers.Trainer, 4))
    assert events == ["save", "epoch_end"] * 3
    assert run_ranks(2, lambda: work(FSDP2Trainer, 2)) == [(pytest.approx(loss, rel=1e-5), events)] * 2


def test_ranks_that_each_believe_they_are_alone_are_refused(tmp_path, monkeypatch):
    def work():
        monkeypatch.delenv("ACCELERATE_USE_CPU")
        with pytest.raises(ValueError, match="use_cpu=True"):
            FSDP2Trainer("unused", TrainingArguments(tmp_path))

    run_ranks(2, work)
