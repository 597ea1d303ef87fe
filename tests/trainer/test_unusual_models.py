"""Models and habits that the stock Trainer takes. The reference is the stock Trainer on one process."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import TrainingArguments

from hf_fsdp2_trainer import ShardingConfig, Trainer, cli, shard_model
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import reference, tiny
from tests.checkpoint.runs import metrics, result, run, write_recipe
from tests.ranks import Ranks, run_ranks
from tests.weights.trained import exported, load, logits, losses, trainer_for


class Line(nn.Module):
    """Nothing but scalars."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.tensor(0.0))

    def predict(self, x, flag):
        return x * self.a + self.b

    def forward(self, x, flag, labels):
        return {"loss": (self.predict(x, flag).sum(1) - labels).square().mean()}


class Flat(Line):
    """No repeated block."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def predict(self, x, flag):
        return self.linear(x) * self.a + self.b


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.other, self.never = (nn.Linear(4, 4) for _ in range(4))
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, flag):
        y = self.usual(x)
        if (flag == 1).any():
            y = y + self.gate * self.rare(x) * (flag == 1)[:, None]
        if (flag == 2).any():  # of the same size, so that the ranks' collectives would fit and mix the two up
            y = y + self.other(x) * (flag == 2)[:, None]
        return y


class Branching(Line):
    """Weights that one rank uses in some steps, and no rank in others."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])

    def predict(self, x, flag):
        for layer in self.layers:
            x = layer(x, flag)
        return x * self.a


def small_run(kind, build, out, resume=None, **options):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "flag": {0: 1, 3: 2, 16: 1}.get(n, 0), "labels": 1.0} for n in range(24)]
    settings = {"learning_rate": 0.05, "weight_decay": 0.1, "num_train_epochs": 1, "logging_steps": 1, "save_steps": 2}
    args = TrainingArguments(out, use_cpu=True, train_sampling_strategy="sequential", disable_tqdm=True, **settings)
    args.per_device_train_batch_size = 4 // args.world_size
    trainer = kind(build(), args, train_dataset=rows, **options)
    trainer.train(resume and str(resume))
    trainer.save_model()
    return losses(trainer), [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]


def test_scalars_no_blocks_and_weights_that_few_rows_reach(tmp_path):
    models = {"line": Line, "flat": Flat, "branching": Branching}

    def each(kind, prefix, resume=False):
        return [
            small_run(kind, build, tmp_path / f"{prefix}-{name}", resume and tmp_path / f"ours-{name}/checkpoint-2")
            for name, build in models.items()
        ]

    expected = run_ranks(0, lambda: each(transformers.Trainer, "stock"))[0]
    torch.testing.assert_close(run_ranks(2, lambda: each(Trainer, "ours"))[1], expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(run_ranks(0, lambda: each(Trainer, "resumed", True))[0], expected, rtol=1e-5, atol=1e-6)
    for name in models:
        export = exported(tmp_path / f"ours-{name}/checkpoint-6", tmp_path / f"exported-{name}")
        for folder in (tmp_path / f"ours-{name}", tmp_path / f"resumed-{name}", export):
            torch.testing.assert_close(result(folder), result(tmp_path / f"stock-{name}"))


def test_scalars_under_each_option(tmp_path):
    options = [{"precision": "fp32", "cpu_offload": True}, {"precision": "fp32", "replicas": 2}]
    options += [{"precision": "mixed"}, {"precision": "bf16"}]

    def work():
        return [
            small_run(Trainer, Branching, tmp_path / str(number), sharding=ShardingConfig(**each))[0]
            for number, each in enumerate(options)
        ]

    expected = run_ranks(0, lambda: small_run(transformers.Trainer, Branching, tmp_path / "stock"))[0][0]
    for each, curve in zip(options, run_ranks(2, work)[0], strict=True):
        assert curve == pytest.approx(expected, rel=1e-5 if each["precision"] == "fp32" else 0.1), each


def test_scalars_in_a_loop_of_ones_own():
    x = torch.arange(16.0).view(4, 4) / 16

    def step(model, rows):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1)
        model(rows, None, torch.ones(len(rows)))["loss"].backward()
        optimizer.step()
        return reference.whole_weights(model)

    def build():
        torch.manual_seed(0)
        return Flat()

    for ours in run_ranks(2, lambda: step(shard_model(build()), x[dist.get_rank() :: 2])):
        torch.testing.assert_close(ours, step(build(), x))


def test_a_second_trainer_on_one_model(tmp_path):
    base = tiny.save_model(tmp_path / "base")

    def stages(kind):
        model, curves = load(base), []
        for rate in (1e-2, 1e-3):
            trainer = trainer_for(model, tmp_path / f"{kind.__name__}{rate}", kind=kind, args={"learning_rate": rate})
            trainer.train()
            curves += losses(trainer)
        if kind is Trainer:
            with pytest.raises(UserError, match=r"already sharded, so .*cpu_offload"):
                trainer_for(model, tmp_path / "other", sharding=ShardingConfig(cpu_offload=True))
        return curves, logits(model)

    expected = run_ranks(0, lambda: stages(transformers.Trainer))[0]
    torch.testing.assert_close(run_ranks(2, lambda: stages(Trainer))[0], expected, atol=1e-4, rtol=1e-5)


def test_a_small_router_loss_counts(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    base = tiny.save_model(tmp_path / "base", "mixtral", router_aux_loss_coef=2e-5, **experts)

    def first_loss(kind):
        return trainer_for(load(base), tmp_path / kind.__name__, kind=kind, args={"max_steps": 1}).train().training_loss

    ours, stock = run_ranks(0, lambda: [first_loss(Trainer), first_loss(transformers.Trainer)])[0]
    assert ours == pytest.approx(stock, abs=2e-6)


def test_a_plateau_rate_stays_low_when_a_run_is_made_longer(tmp_path):
    recipe = write_recipe(tmp_path)
    plateau = [
        *("training.lr_scheduler_type=reduce_lr_on_plateau", "training.metric_for_best_model=loss"),
        *("training.lr_scheduler_kwargs={patience: 1, factor: 0.5, threshold: 0.9}", "training.warmup_steps=0"),
        *("training.eval_strategy=steps", "training.eval_steps=1"),
    ]
    named = f"training.resume_from_checkpoint={tmp_path}/short/checkpoint-4"

    def work():
        run(recipe, tmp_path / "whole", *plateau, "training.max_steps=8")
        run(recipe, tmp_path / "short", *plateau, "training.max_steps=4")
        run(recipe, tmp_path / "longer", *plateau, "training.max_steps=8", named)
        run(recipe, tmp_path / "faster", *plateau, "training.max_steps=5", named, "training.learning_rate=0.5")

    def rates(name):
        return {line["step"]: line["learning_rate"] for line in metrics(tmp_path / name) if "learning_rate" in line}

    run_ranks(0, work)
    assert [rates("longer")[step] for step in range(5, 9)] == [rates("whole")[step] for step in range(5, 9)]
    assert rates("whole")[8] < rates("whole")[5] < 1e-3
    assert rates("faster")[5] == 0.5


@pytest.mark.parametrize(
    "command", [["inspect"], ["prepare"], ["train"], ["plan", "hardware.gpus=2", "hardware.memory=80GB"]]
)
def test_a_quantised_model_is_named_before_any_weight_is_read(tmp_path, capfd, command):
    recipe = write_recipe(tmp_path)
    config = json.loads((file := tmp_path / "base/config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    (tmp_path / "base/model.safetensors").unlink()
    assert Ranks(0, lambda: cli.run([command[0], str(recipe), *command[1:]])).results() == [2]
    assert "is quantised (gptq)" in " ".join(capfd.readouterr().err.split())


def test_a_stop_token_that_no_adapter_can_learn(tmp_path, capfd):
    sound, base = (tiny.save_model(tmp_path / name, eos_token_id=256) for name in ("sound", "base"))
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"][257] = tensors["lm_head.weight"][258] * 1.001
    save_file(tensors, base / "model.safetensors")

    def said(model, **settings):
        config = LoraConfig(r=2, **settings)
        run_ranks(2, lambda: trainer_for(str(model), tmp_path / "out", packed=True, peft_config=config) and None)
        return " ".join("".join(capfd.readouterr()).split())

    text = said(base)
    assert text.count("lora.modules_to_save") == 1 and "eos_token_id=[256, 258]" in text
    assert "modules_to_save" not in said(base, modules_to_save=["lm_head"]) + said(sound)
