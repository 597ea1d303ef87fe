"""Scripts in the usual style, run with each import. The reference is the stock Trainer on one process."""

import copy
import random

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    TrainingArguments,
    set_seed,
)

import hf_fsdp2_trainer
from tests import reference, tiny
from tests.parts import part
from tests.ranks import run_ranks

TOKENIZER = tiny.byte_tokenizer()


def rows(count, kind="causal", seed=0):
    draw = random.Random(seed)

    def tokens():
        return [draw.randrange(256) for _ in range(draw.randint(4, 20))]

    made = []
    for _ in range(count):
        ids = tokens()
        labels = {"causal": [-100, -100, *ids[2:]], "classes": draw.randrange(3), "seq2seq": tokens()}[kind]
        made.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels, "weight": draw.random()})
    return datasets.Dataset.from_list(made)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save_model(folder / "llama", tie_word_embeddings=True)
    size = {"vocab_size": len(TOKENIZER), "pad_token_id": TOKENIZER.pad_token_id}
    bert = AutoConfig.for_model(
        "bert", hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64, **size
    )
    bert.update({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2})
    transformers.AutoModel.from_config(bert).save_pretrained(folder / "bert")
    t5 = AutoConfig.for_model("t5", d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, dropout_rate=0.0, **size)
    t5.decoder_start_token_id = TOKENIZER.pad_token_id
    AutoModelForSeq2SeqLM.from_config(t5).save_pretrained(folder / "t5")
    return folder


def causal(Trainer, models, arguments, model=None, args=None, **extra):
    """21 rows end each epoch on a batch of one, which leaves a rank with none."""
    if "model_init" not in extra:
        model = model or AutoModelForCausalLM.from_pretrained(models / "llama")
    settings = {"train_dataset": rows(21), "eval_dataset": rows(7, seed=1)} | extra
    settings.setdefault("data_collator", DataCollatorForSeq2Seq(TOKENIZER))
    return Trainer(model=model, args=arguments(**{"gradient_accumulation_steps": 2} | (args or {})), **settings)


def lora(Trainer, models, arguments):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(models / "llama"), LoraConfig(task_type="CAUSAL_LM"))
    return causal(Trainer, models, arguments, model, {"activation_checkpointing": True})


def classification(Trainer, models, arguments):
    def metrics(prediction):
        right = prediction.predictions.argmax(-1) == prediction.label_ids
        return {"accuracy": right.mean(), "rows": len(right), "logit": np.abs(prediction.predictions).mean()}

    return Trainer(
        model=AutoModelForSequenceClassification.from_pretrained(models / "bert", num_labels=3),
        args=arguments(),
        train_dataset=rows(23, "classes"),
        eval_dataset=rows(7, "classes", 1),
        processing_class=TOKENIZER,
        compute_metrics=metrics,
    )


def t5(Trainer, models, arguments, **args):
    model = AutoModelForSeq2SeqLM.from_pretrained(models / "t5")
    return Trainer(
        model=model,
        args=arguments(**args),
        train_dataset=rows(21, "seq2seq"),
        eval_dataset=rows(7, "seq2seq", 1),
        data_collator=DataCollatorForSeq2Seq(TOKENIZER, model),
    )


def own_loss(Trainer, models, arguments):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 5.0]))(outputs.logits, labels)
            return (loss, outputs) if return_outputs else loss

    return classification(Weighted, models, arguments)


def weights_in_a_column(Trainer, models, arguments):
    class PerExample(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            weight, labels = inputs.pop("weight"), inputs.pop("labels")
            outputs = model(**inputs)
            losses = cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
            loss = (losses.sum(1) * weight).mean()
            return (loss, outputs) if return_outputs else loss

    return causal(PerExample, models, arguments, args={"remove_unused_columns": False})


def head_and_frozen_reference(Trainer, models, arguments):
    model = AutoModelForCausalLM.from_pretrained(models / "llama")
    frozen = copy.deepcopy(model).requires_grad_(False)

    class Distilling(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")[:, 1:]
            logits = model.model(**inputs).last_hidden_state @ model.lm_head.weight.T
            drift = ((logits - frozen(**inputs).logits).square().mean(-1)[:, :-1] * (labels != -100)).sum()
            loss = (cross_entropy(logits[:, :-1].transpose(1, 2), labels, reduction="sum") + drift) / num_items_in_batch
            return (loss, {"logits": logits}) if return_outputs else loss

    return causal(Distilling, models, arguments, model)


def adapter_off_as_reference(Trainer, models, arguments):
    class Anchored(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            with torch.no_grad(), model.disable_adapter():
                before = model(**inputs, num_items_in_batch=num_items_in_batch).loss
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return (loss + before, outputs) if return_outputs else loss + before

    return lora(Anchored, models, arguments)


def loss_in_a_model_subclass(Trainer, models, arguments):
    class WeightedForCausalLM(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, labels=None, weight=None, **kwargs):
            output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            output.loss = output.loss * (1 if weight is None else 3)
            return output

    return causal(Trainer, models, arguments, WeightedForCausalLM.from_pretrained(models / "llama"))


def own_steps_and_groups(Trainer, models, arguments):
    class Stepping(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return super().training_step(model, dict(inputs), num_items_in_batch)

    model = AutoModelForCausalLM.from_pretrained(models / "llama")
    groups = {"params": [{"params": list(model.parameters())}], "lr": 0.1}
    return causal(Stepping, models, arguments, model, optimizer_cls_and_kwargs=(torch.optim.SGD, groups))


def loss_function(Trainer, models, arguments):
    def loss(outputs, labels, num_items_in_batch):
        return (
            cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch
        )

    return causal(Trainer, models, arguments, compute_loss_func=loss)


def smoothing(Trainer, models, arguments):
    return causal(Trainer, models, arguments, args={"label_smoothing_factor": 0.1})


def t5_smoothing(Trainer, models, arguments):
    return t5(Trainer, models, arguments, label_smoothing_factor=0.1)


def stream(Trainer, models, arguments):
    data = {
        "train_dataset": rows(21).to_iterable_dataset(),
        "eval_dataset": rows(7, seed=1).to_iterable_dataset(),
    }
    return causal(Trainer, models, arguments, args={"max_steps": 5}, **data)


def own_optimizer(Trainer, models, arguments):
    model = AutoModelForCausalLM.from_pretrained(models / "llama")
    model.resize_token_embeddings(300)
    model.model.norm.weight.data *= 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return causal(
        Trainer,
        models,
        arguments,
        model,
        optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)),
    )


def made_by_model_init(Trainer, models, arguments):
    config = AutoConfig.from_pretrained(models / "llama")
    optimizer = (torch.optim.RMSprop, {"lr": 1e-3, "eps": 1e-4})
    return causal(
        Trainer,
        models,
        arguments,
        model_init=lambda: AutoModelForCausalLM.from_config(config),
        optimizer_cls_and_kwargs=optimizer,
    )


def early_stopping(Trainer, models, arguments):
    args = {"num_train_epochs": 5, "save_strategy": "epoch", "load_best_model_at_end": True}
    return causal(Trainer, models, arguments, args=args, callbacks=[EarlyStoppingCallback(1, 100.0)])


def on_meta(Trainer, models, arguments):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(models / "llama"))
    return causal(Trainer, models, arguments, model if Trainer is hf_fsdp2_trainer.Trainer else None)


def by_name_with_fsdp_config(Trainer, models, arguments):
    if Trainer is not hf_fsdp2_trainer.Trainer:
        return causal(Trainer, models, arguments)
    config = {
        "cpu_offload": True,
        "activation_checkpointing": True,
        "transformer_layer_cls_to_wrap": "LlamaMLP",
    }
    trainer = causal(Trainer, models, arguments, str(models / "llama"), {"fsdp": True, "fsdp_config": config})
    assert part(trainer, "sharded").sharding == hf_fsdp2_trainer.ShardingConfig(cpu_offload=True, blocks=["LlamaMLP"])
    return trainer


def outcome(script, Trainer, models, out, ranks, **changes):
    def arguments(**settings):
        size = 4 // max(ranks, 1)
        usual = {"num_train_epochs": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "save_strategy": "no"}
        return TrainingArguments(
            out,
            per_device_train_batch_size=size,
            per_device_eval_batch_size=size,
            logging_steps=1,
            eval_strategy="epoch",
            disable_tqdm=True,
            **usual | settings | changes,
        )

    def work():
        set_seed(0)
        trainer = script(Trainer, models, arguments)
        trainer.evaluate()
        before = trainer.state.log_history[-1]
        trainer.train()
        if Trainer is hf_fsdp2_trainer.Trainer:
            for weight in trainer.model.parameters():
                reference.assert_sharded(weight, max(ranks, 1), dist.get_rank())
        keys = (
            "loss",
            "grad_norm",
            "learning_rate",
            "eval_loss",
            "eval_accuracy",
            "eval_rows",
            "eval_logit",
            "train_loss",
        )
        numbers = [{key: line[key] for key in keys if key in line} for line in [before, *trainer.state.log_history]]
        logits = trainer.predict(trainer.eval_dataset.take(1)).predictions
        return numbers, logits[0] if isinstance(logits, tuple) else logits

    return run_ranks(ranks, work)[-1]


def assert_same(ours, stock, rel=1e-4):
    assert len(stock[0]) > 6
    assert ours[0] == [pytest.approx(line, rel=rel) for line in stock[0]]
    np.testing.assert_allclose(ours[1], stock[1], atol=10 * rel)


@pytest.mark.parametrize("script", [causal, lora, classification, t5, own_loss])
def test_the_usual_scripts_give_the_stock_numbers(models, tmp_path, script):
    stock = outcome(script, transformers.Trainer, models, tmp_path / "stock", 0)
    for ranks in (0, 2):
        assert_same(outcome(script, hf_fsdp2_trainer.Trainer, models, tmp_path / str(ranks), ranks), stock)


@pytest.mark.parametrize(
    "script",
    [
        *(loss_in_a_model_subclass, own_steps_and_groups),
        *(weights_in_a_column, head_and_frozen_reference, adapter_off_as_reference, loss_function, smoothing),
        *(
            t5_smoothing,
            stream,
            own_optimizer,
            made_by_model_init,
            early_stopping,
            on_meta,
            by_name_with_fsdp_config,
        ),
    ],
)
def test_other_ways_of_using_trainer(models, tmp_path, script):
    stock = outcome(script, transformers.Trainer, models, tmp_path / "stock", 0)
    assert_same(outcome(script, hf_fsdp2_trainer.Trainer, models, tmp_path / "ours", 2), stock)


def on_one_rank(models, folder, **changes):
    kinds = (hf_fsdp2_trainer.Trainer, transformers.Trainer)
    return [outcome(causal, kind, models, folder / kind.__name__, 0, **changes) for kind in kinds]


def test_on_one_rank_neftune_draws_the_stock_noise(models, tmp_path):
    assert_same(*on_one_rank(models, tmp_path, neftune_noise_alpha=5.0))


def test_bf16_computes_as_autocast_does(models, tmp_path):
    ours, stock = on_one_rank(models, tmp_path, bf16=True, use_cpu=True)
    # From equal weights the losses are equal. After that, one flipped rounding is 2**-8 of a value.
    assert ours[0][0]["eval_loss"] == pytest.approx(stock[0][0]["eval_loss"], rel=1e-6)
    assert ours[0][1]["loss"] == pytest.approx(stock[0][1]["loss"], rel=1e-6)
    assert_same(ours, stock, rel=2**-8)
