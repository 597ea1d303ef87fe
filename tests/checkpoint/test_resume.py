"""A stopped and resumed run is the run that it would have been."""

import gc
import json
import random
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    TrainerCallback,
    TrainingArguments,
)

from hf_fsdp2_trainer.commands import export
from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import Stopped, UserError
from hf_fsdp2_trainer.trainer.core import FSDP2Trainer
from tests import tiny_vision
from tests.checkpoint.runs import (
    ROWS,
    assert_close_run,
    assert_same_run,
    finish,
    make,
    metrics,
    result,
    run,
    signal_at,
    write_recipe,
)
from tests.parts import part
from tests.ranks import run_ranks
from tests.tiny import save_model, write_jsonl
from tests.weights.sharded import assert_same, gathered

LORA = ["lora.r=2", "lora.modules_to_save=[norm]"]


def variants(root, dropout):
    """By name, a recipe and its overrides."""
    text = write_recipe(root / "text", attention_dropout=dropout, tie_word_embeddings=True, hidden_size=64)
    vision = tiny_vision.save_vision_model(root / "qwen2_vl", text={"attention_dropout": dropout})
    rows = []
    for number in range(ROWS):
        tiny_vision.picture(seed=number).save(root / f"{number}.png")
        images = [("image", str(root / f"{number}.png"))] * (number % 3 > 0)
        rows.append(tiny_vision.row(*images, f"#{number}#", answer="fox " * (1 + number % 4)))
    pictures = [f"model.name={vision}", f"data.train={write_jsonl(root / 'pictures.jsonl', rows)}"]
    return {
        "full": (text, []),
        "lora": (text, [*LORA, f"lora.lora_dropout={dropout}"]),
        "offload": (text, ["sharding.cpu_offload=true"]),
        "qwen2_vl": (text, pictures),
    }


@pytest.mark.parametrize(
    "names",
    [
        ("full", "lora", "offload", "qwen2_vl"),
        pytest.param(("bf16 and 8-bit", "nf4", "rare logs"), marks=pytest.mark.slow),
    ],
)
def test_on_the_same_ranks_the_weights_are_equal_bit_for_bit(tmp_path, names):
    cases = variants(tmp_path, dropout=0.2)
    recipe = cases["full"][0]
    cases["bf16 and 8-bit"] = (recipe, ["sharding.precision=bf16", "training.optim=adamw_torch_8bit"])
    cases["nf4"] = (recipe, ["lora.r=2", "sharding.quantize=nf4"])
    cases["rare logs"] = (recipe, ["training.logging_steps=4", "model.freeze=[embeddings]"])
    cases = {name: cases[name] for name in names}

    def work():
        for name, (recipe, overrides) in cases.items():
            run(recipe, tmp_path / "straight" / name, *overrides)
            for stop_at in (2, 3, None):  # in mid-epoch, and at an epoch's end
                run(recipe, tmp_path / "stopped" / name, *overrides, stop_at=stop_at)

    run_ranks(2, work)
    for name in cases:
        assert_same_run(tmp_path / "stopped" / name, tmp_path / "straight" / name)
    assert [line["step"] for line in metrics(tmp_path / "stopped" / names[0])] == [1, 2, 3, 3, 4, 5, 6, 6]
    assert not result(tmp_path / "stopped" / names[0])["model.norm.weight"].eq(1).all()


def watched(recipe, out, overrides, stop_at):
    """Run, and return (step, row number) for each example that this rank's model is trained on."""
    trainer, seen = make(recipe, out, *overrides), []
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)

    runner = part(trainer, "feed").runner

    def train(step, unwatched=runner.train):
        for batch in step.micro_batches:
            row = batch.inputs["input_ids"][0]
            numbers = re.findall(r"#(\d+)#", tokenizer.decode(row[batch.prefixes.spread] if batch.prefixes else row))
            seen.extend((trainer.state.global_step, int(number)) for number in numbers)
        return unwatched(step)

    runner.train = train
    finish(trainer, stop_at)
    return seen


MID_EPOCH_FIRST, EPOCHS_END_FIRST = {"chain": (2, 3), "hsdp": (3,)}, {"chain": (3, 4), "hsdp": (2,)}


@pytest.mark.parametrize(
    ("stops", "names"),
    [
        (MID_EPOCH_FIRST, ("full", "lora")),
        pytest.param(MID_EPOCH_FIRST, ("offload", "qwen2_vl"), marks=pytest.mark.slow),
        pytest.param(EPOCHS_END_FIRST, ("full", "lora", "offload", "qwen2_vl"), marks=pytest.mark.slow),
    ],
)
def test_on_other_ranks_the_losses_agree_and_no_example_is_lost(tmp_path, stops, names):
    cases = {name: case for name, case in variants(tmp_path, dropout=0.0).items() if name in names}
    seen = {(route, name): [] for route in ("straight", *stops) for name in cases}

    def leg(count, routes, *more):
        def work():
            return {
                (route, name): watched(recipe, tmp_path / route / name, [*overrides, *more], stop_at)
                for route, stop_at in routes.items()
                for name, (recipe, overrides) in cases.items()
            }

        for theirs in run_ranks(count, work):
            for key, pairs in theirs.items():
                seen[key] += pairs

    leg(2, {"straight": None, "chain": stops["chain"][0], "hsdp": stops["hsdp"][0]})
    leg(
        3,
        {"chain": stops["chain"][1]},
        "data.micro_batch_tokens=300",
        "sharding.activation_checkpointing=none",
    )
    leg(1, {"chain": None}, "sharding.cpu_offload=false")
    leg(4, {"hsdp": None}, "sharding.replicas=2")
    for (route, name), pairs in seen.items():
        assert_close_run(tmp_path / route / name, tmp_path / "straight" / name)
        assert sorted(pairs) == sorted(seen["straight", name])
        for epoch in (0, 1):
            assert sorted(number for step, number in pairs if step // 3 == epoch) == list(range(ROWS))


def test_precision_and_optimizer_width_may_change(tmp_path):
    recipe = write_recipe(tmp_path, hidden_size=64)
    legs = [
        (1, []),
        (2, ["training.optim=adamw_torch_8bit"]),
        (3, []),
        (4, ["sharding.precision=bf16"]),
        (None, ["sharding.precision=mixed"]),
    ]

    def work():
        run(recipe, tmp_path / "straight")
        for stop_at, overrides in legs:
            trainer = make(recipe, tmp_path / "out", *overrides)
            finish(trainer, stop_at)
            assert {float(state["step"]) for state in trainer.optimizer.state.values()} == {stop_at or 6}

    run_ranks(2, work)
    losses = [[line["loss"] for line in metrics(tmp_path / name) if "loss" in line] for name in ("out", "straight")]
    assert losses[0] == pytest.approx(losses[1], rel=5e-3)


def test_a_full_run_resumes_without_reading_the_base_weights(tmp_path):
    recipe = write_recipe(tmp_path)

    def work():
        from hf_fsdp2_trainer.weights import load

        run(recipe, tmp_path / "out", stop_at=2)
        written, assign = [], load.assign
        load.assign = lambda param, rows: (written.append(id(param)), assign(param, rows))
        trainer = make(recipe, tmp_path / "out")
        finish(trainer)
        assert sorted(written) == sorted(map(id, trainer.model.parameters()))

    run_ranks(1, work)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def drop_in(base, out, *, noisy=False, stream=False, own_optimizer=False, callbacks=(), **changes):
    gc.freeze()
    tokenizer = AutoTokenizer.from_pretrained(base)
    rows = [{"input_ids": tokenizer(f"#{n}# " + "fox " * (n % 5))["input_ids"]} for n in range(22)]
    pad, seen = DataCollatorForLanguageModeling(tokenizer, mlm=False), []

    def collate(batch):
        batch = pad(batch)
        if noisy:
            batch["input_ids"][:, -1] = random.randrange(80) + np.random.randint(80) + torch.randint(80, ())
        return batch

    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    settings |= {"learning_rate": 1e-3, "logging_steps": 1, "disable_tqdm": True, "save_strategy": "no"}
    model = AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.2 * noisy)
    optimizers = (None, None)
    if own_optimizer:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        optimizers = (optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 6]))
    trainer = FSDP2Trainer(
        model=model,
        args=TrainingArguments(out, **settings | changes),
        train_dataset=Stream(rows) if stream else rows,
        eval_dataset=rows[:4],
        data_collator=collate,
        optimizers=optimizers,
        callbacks=list(callbacks),
    )

    def note(module, inputs):
        numbers = re.findall(r"#(\d+)#", tokenizer.decode(inputs[0].flatten()))
        if (
            part(trainer, "feed").share is None or part(trainer, "feed").share.mine
        ):  # else it is a stand-in, with no weight
            seen.extend((trainer.state.global_step, int(number)) for number in numbers)

    trainer.model.get_input_embeddings().register_forward_pre_hook(note)
    trainer.seen = seen
    return trainer


def stopped(build, step, resume):
    trainer = build(callbacks=[signal_at(step)])
    with pytest.raises(Stopped):
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses_of(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def test_with_the_users_own_dataset_collator_and_optimizer(tmp_path):
    base = save_model(tmp_path / "base")
    cases = {
        "noisy": {"noisy": True},
        "optimizer": {"own_optimizer": True, "logging_steps": 3},
        "stream": {"stream": True, "max_steps": 7},
    }

    def work():
        for name, options in cases.items():
            straight = drop_in(base, tmp_path / "straight", **options)
            straight.train()
            build = partial(drop_in, base, tmp_path / name, **options)
            for step, resume in ((2, None), (4, True), (5, True)):
                stopped(build, step, resume)
            resumed = build()
            resumed.train(resume_from_checkpoint=True)
            assert losses_of(resumed) == losses_of(straight), name
            assert_same(gathered(resumed.model), gathered(straight.model))

    run_ranks(2, work)


def test_the_users_own_dataset_on_other_ranks(tmp_path):
    base = save_model(tmp_path / "base")
    build = partial(drop_in, base, tmp_path / "out")

    def on_two():
        straight = drop_in(base, tmp_path / "straight")
        straight.train()
        return straight.seen, stopped(build, 2, None).seen, losses_of(straight)

    def on_three():
        with pytest.raises(UserError, match=r"(?s)batch was 6 and is now 9.*gradient_accumulation_steps=2 "):
            build().train(resume_from_checkpoint=True)
        resumed = build(gradient_accumulation_steps=2)
        resumed.train(resume_from_checkpoint=True)
        return resumed.seen, losses_of(resumed)

    before, after = run_ranks(2, on_two), run_ranks(3, on_three)
    straight = sorted(pair for each in before for pair in each[0])
    assert len(straight) == 2 * 22
    assert (
        sorted([pair for each in before for pair in each[1]] + [pair for each in after for pair in each[0]]) == straight
    )
    assert after[0][1] == pytest.approx(before[0][2], rel=1e-4)


class Pause(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = control.should_training_stop = state.global_step == 3


def test_a_run_that_a_callback_ended_goes_on_and_a_finished_one_does_not(tmp_path):
    build = partial(drop_in, save_model(tmp_path / "base"), max_steps=5, save_strategy="steps")

    def work():
        straight = build(tmp_path / "straight")
        straight.train()
        build(tmp_path / "out", callbacks=[Pause()]).train()
        for _ in range(2):
            resumed = build(tmp_path / "out")
            resumed.train(resume_from_checkpoint=True)
            assert resumed.state.global_step == 5
            assert_same(gathered(resumed.model), gathered(straight.model))

    run_ranks(0, work)


def test_a_plain_module_with_no_source_saves_resumes_and_exports(tmp_path):
    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(3, 3)) for _ in range(2))
            self.head = torch.nn.Linear(3, 1).requires_grad_(False)
            self.register_buffer("calls", torch.tensor(0))

        def forward(self, x, labels):
            self.calls += 1
            for layer in self.layers:
                x = layer(x)
            return {"loss": (self.head(x)[:, 0] - labels).square().mean()}

    def build(callbacks=()):
        torch.manual_seed(0)
        rows = [{"x": torch.randn(3), "labels": 1.0} for _ in range(8)]
        args = TrainingArguments(tmp_path / "run", max_steps=3, per_device_train_batch_size=2, disable_tqdm=True)
        return FSDP2Trainer(Regression(), args, train_dataset=rows, callbacks=list(callbacks))

    def work():
        stopped(build, 1, None)
        trainer = build()
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model()
        return gathered(trainer.model)

    trained = run_ranks(2, work)[0]
    assert trained["calls"] == 3
    export.run(tmp_path / "run" / "checkpoint-3", tmp_path / "exported")
    assert_same(result(tmp_path / "run"), trained)
    assert_same(result(tmp_path / "exported"), trained)


def test_callback_state_and_the_best_model_survive(tmp_path):
    base = save_model(tmp_path / "base")
    losses = {1: 3.0, 2: 1.0, 3: 2.0, 4: 2.0, 5: 2.0, 6: 0.0}

    def build(out, callbacks=()):
        trainer = drop_in(
            base,
            out,
            callbacks=[EarlyStoppingCallback(3), *callbacks],
            **dict.fromkeys(("eval_strategy", "save_strategy"), "steps"),
            **dict.fromkeys(("eval_steps", "save_steps", "save_total_limit"), 1),
            load_best_model_at_end=True,
            metric_for_best_model="made_up_loss",
            restore_callback_states_from_checkpoint=True,
        )
        trainer.compute_metrics = lambda _: {"made_up_loss": losses[trainer.state.global_step]}
        return trainer

    def work():
        at_best = gathered(stopped(partial(build, tmp_path / "out"), 2, None).model)
        stopped(partial(build, tmp_path / "out"), 4, True)
        assert sorted(each.name for each in (tmp_path / "out").glob("check*")) == [
            "checkpoint-2",
            "checkpoint-4",
        ]
        ranks.barrier()
        ranks.on_main(lambda: shutil.move(tmp_path / "out", tmp_path / "moved"))
        trainer = build(tmp_path / "moved")
        trainer.train(resume_from_checkpoint=True)
        assert trainer.state.global_step == 5
        assert_same(gathered(trainer.model), at_best)

    run_ranks(2, work)
    (kept,) = (tmp_path / "moved").glob("check*")
    assert json.loads((kept / "state.json").read_text())["step"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("more", [[], ["sharding.cpu_offload=true"], ["training.optim=adamw_torch_8bit"]])
def test_resume_on_gpus(tmp_path, more):
    recipe = write_recipe(tmp_path, hidden_size=64)
    overrides = ["sharding.precision=mixed", "training.save_steps=1", *more]

    def work():
        run(recipe, tmp_path / "straight", *overrides)
        for stop_at in (2, None):
            run(recipe, tmp_path / "out", *overrides, stop_at=stop_at)

    run_ranks(max(torch.cuda.device_count(), 1), work, gpu=True)
    assert_close_run(tmp_path / "out", tmp_path / "straight", tolerance=1e-2)
