"""Our hold on transformers: every argument is classed, and every method that we override is still there."""

import dataclasses
import inspect

import pytest
import transformers
from transformers import TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.recipe import training_fields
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

    run_ranks(0, work)


def test_ranks_that_each_believe_they_are_alone_are_refused(tmp_path, monkeypatch):
    def work():
        monkeypatch.delenv("ACCELERATE_USE_CPU")
        with pytest.raises(ValueError, match="use_cpu=True"):
            FSDP2Trainer("unused", TrainingArguments(tmp_path))

    run_ranks(2, work)
