"""The real trainer on a tiny model with the recipe's options: its numbers, its result, and a resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.utils import logging

from ..optim.choice import EIGHT_BIT
from ..parallel.assembly import resolve_precision
from ..recipe.loading import Recipe
from ..runtime import console, ranks
from ..trainer.core import FSDP2Trainer
from ..weights.shards import lend_to_main, reshard
from .findings import Cluster, Finding
from .miniature import SAVED_STEP, STEPS, has_experts, write_miniature
from .unsharded import Observed, PlainRun, Tensors, distance

_EXACT = 1e-3
_NARROW_DOWN = "To find the cause, check again with fewer options, and on each node alone."


def _whole(model: Any, *, gradients: bool = False) -> Tensors:
    """What is trained, on rank 0. Collective."""
    reshard(model)
    trained = {name: each.grad if gradients else each for name, each in model.named_parameters() if each.requires_grad}
    whole: Tensors = {}
    lend_to_main(
        {name: each for name, each in trained.items() if each is not None},
        lambda stored: whole.update({name: each.whole().to(torch.float32, copy=True) for name, each in stored.items()}),
    )
    return whole


class _Observer(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Observed] = []

    def on_pre_optimizer_step(self, *_: Any, model: Any = None, **__: Any) -> None:
        self._before = _whole(model), _whole(model, gradients=True)

    def on_log(self, *_: Any, model: Any = None, logs: Any = None, **__: Any) -> None:
        if "loss" in logs:
            self.steps.append(Observed(*self._before, _whole(model), logs["loss"], logs["grad_norm"]))


@contextmanager
def _quietly() -> Iterator[list[str]]:
    logging.disable_progress_bar()
    with console.held_back() as lines:
        yield lines


def options_of(recipe: Recipe) -> list[str]:
    """Those that are not the defaults."""
    given = {each.name: getattr(recipe.sharding, each.name) for each in fields(recipe.sharding)}
    options = [f"{key}={value}" for key, value in given.items() if value != getattr(type(recipe.sharding)(), key)]
    if recipe.lora is not None:
        options.append("lora on experts" if recipe.lora.get("target_parameters") else "lora")
    options += [recipe.objective.name] * recipe.objective.pairs
    return options + [getattr(name, "value", name) for name in [recipe.training.get("optim")] if name]


class Trial:
    """`numbers` comes first. `config` is the real model's, on rank 0."""

    def __init__(self, cluster: Cluster, recipe: Recipe, config: Any, folder: Path) -> None:
        self._cluster, self._given, self._config, self._folder = cluster, recipe, config, folder

    def numbers(self) -> Finding:
        observer, world_size = _Observer(), ranks.world_size()
        with _quietly() as said:
            self._recipe = ranks.on_main(lambda: write_miniature(self._given, self._config, self._folder, world_size))
            trainer = FSDP2Trainer.from_recipe(self._recipe, callbacks=[observer])
            trainer.run_to_end()
            errors = ranks.on_main(lambda: PlainRun(self._recipe, trainer).errors(observer.steps))
        self._last, config = observer.steps[-1], trainer.model.config
        self._allowed = allowed = self._tolerances(config)
        trainer.close()
        options = options_of(replace(self._recipe, sharding=self._sharding))
        options += ["balancing loss"] * getattr(config, "output_router_logits", False)
        ran = f"{STEPS} steps of a tiny {config.model_type} ({', '.join(options)})"
        listed = ", ".join(f"{name} {error:.1e} (limit {allowed[name]:.2g})" for name, error in errors.items())
        if not all(error <= allowed[name] for name, error in errors.items()):
            found = f"{ran} do not give the unsharded numbers. Relative errors: {listed}."
            return Finding("failed", f"{found} {_NARROW_DOWN}")
        notes = [line.removeprefix("warning: ") for line in said if line.startswith("warning: ") and "busy" not in line]
        found = f"{ran} give the unsharded numbers. Relative errors: {listed}"
        return Finding("warning" if notes else "passed", ". ".join([found, *notes]))

    @property
    def _sharding(self) -> Any:
        return resolve_precision(self._recipe.sharding, self._cluster.device)

    def _tolerances(self, config: Any) -> dict[str, float]:
        sharding, training = self._sharding, self._recipe.training
        rounded = sharding.precision != "fp32" or training.get("tf32") or training.get("bf16")
        gradients = 0.3 if sharding.fp8 else 0.06 if rounded else _EXACT
        if gradients > _EXACT and has_experts(config):  # a rounded score may send a token to another expert
            gradients += 0.2
        lean = sharding.precision == "bf16" or training.get("optim") == EIGHT_BIT
        # A pair's loss is a small difference of long sums.
        loss = gradients / (1 if self._recipe.objective.pairs else 10)
        return {"loss": loss, "gradients": gradients, "update": 0.15 if lean else _EXACT}

    def result(self) -> Finding:
        def error() -> float:
            folder, adapter = self._recipe.training["output_dir"], self._recipe.lora is not None
            model: Any = AutoModelForCausalLM.from_pretrained(self._recipe.model.name if adapter else folder)
            model = PeftModel.from_pretrained(model, folder, torch_device="cpu") if adapter else model
            return distance({name: each.detach() for name, each in model.named_parameters()}, self._last.after)

        with _quietly():
            apart = ranks.on_main(error)
        if not apart <= 1e-6:
            return Finding("failed", f"the saved weights are {apart:.1e} from the trained ones. {_NARROW_DOWN}")
        return Finding("passed", "transformers loads the result, and it has the trained weights")

    def resume(self) -> Finding:
        checkpoint = Path(self._recipe.training["output_dir"], f"checkpoint-{SAVED_STEP}")
        again = {"output_dir": str(self._folder / "resumed"), "save_strategy": "no"}
        observer = _Observer()
        with _quietly():
            recipe = replace(self._recipe, training=self._recipe.training | again)
            trainer = FSDP2Trainer.from_recipe(recipe, callbacks=[observer])
            trainer.train(str(checkpoint))
        trainer.close()
        apart = ranks.on_main(lambda: distance(observer.steps[-1].after, self._last.after, self._last.before))
        found = (
            f"from a checkpoint of step {SAVED_STEP}, the next update differs from the straight run's by {apart:.1e}"
        )
        # A GPU's sums come in no fixed order.
        if not apart <= (min(max(self._allowed.values()), 0.15) if self._cluster.has_gpus else _EXACT):
            return Finding("failed", f"{found}. {_NARROW_DOWN}")
        return Finding("passed", found)
