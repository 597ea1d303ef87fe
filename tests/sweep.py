"""One step of each architecture on two ranks, against the stock model on one example at a time."""

import faulthandler
import gc
import json
import os
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.models.packable import why_not_packable
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import architectures, reference, tiny
from tests.ranks import Ranks

ROWS = tiny.chats(8, seed=1)
TOKENIZER = tiny.byte_tokenizer()
EXAMPLES = [reference.tokenise(TOKENIZER, row) for row in ROWS]
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
SOUND = ("packed", "unpacked", "refused", "not built")


class Outcome(NamedTuple):
    status: str
    """One of `SOUND`, or `wrong` or `crashed`."""
    detail: str = ""
    gradient_error: float | None = None


class KeepGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        self.gradients = {name: getattr(grad, "full_tensor", grad.clone)() for name, grad in grads.items()}


def stock_step(folder):
    """The loss and the gradients, with eager attention."""
    kind = architectures.stock_class(config := AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").train()
    with torch.device("meta"):
        declared = kind.from_config(config)
    # `from_pretrained` unfreezes what the architecture declares frozen, such as Marian's table of sines.
    for name, weight in declared.named_parameters():
        model.get_parameter(name).requires_grad_(weight.requires_grad)
    loss = reference.mean_loss(model, EXAMPLES, backward=True)
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def our_step(folder, *, args=(), **sharding):
    """The same, and why the model is not packed. Call it inside a rank."""
    gc.freeze()  # each train() collects garbage, which takes longer than the step does
    settings = {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True, **dict(args)}
    kept = KeepGradients()
    trainer = FSDP2Trainer(
        str(folder),
        TrainingArguments(str(folder / "out"), **settings),
        train_dataset=ROWS,
        processing_class=None if any(folder.glob("*processor_config.json")) else tiny.byte_tokenizer(),
        data=DataConfig(batch_size=len(ROWS), shuffle=False, micro_batch_tokens=256, max_length=128),
        sharding=ShardingConfig(**sharding),
        callbacks=[kept],
    )
    passes = []  # a call with labels is the head's probe
    trainer.model.register_forward_pre_hook(lambda *call: passes.append("labels" not in call[2]), with_kwargs=True)
    loss, why = trainer.train().training_loss, why_not_packable(trainer.model)
    data_ranks = dist.get_world_size() // sharding.get("context_parallel", 1) // sharding.get("tensor_parallel", 1)
    assert why or 0 < sum(passes) * data_ranks < len(ROWS), f"it is called packed, and took {sum(passes)} passes"
    return loss, kept.gradients, why


def gradient_error(ours, theirs):
    """The largest of each weight's error over its own gradient's norm, and that weight's name.

    A thousandth of the whole norm is added to the divisor, for gradients that are zero but for rounding.
    """
    floor = 1e-3 * sum(grad.square().sum() for grad in theirs.values()).sqrt()
    zero = torch.zeros(())
    errors = {
        name: (ours.get(name, zero) - theirs.get(name, zero)).norm() / (theirs.get(name, zero).norm() + floor)
        for name in {*ours, *theirs}
    }
    return max((error.nan_to_num(torch.inf).item(), name) for name, error in errors.items())


def compare(folder, expected, **options):
    """Call it inside a rank. `expected` is what `stock_step` returned, or None where the stock model takes no text."""
    try:
        loss, gradients, why = our_step(folder, **options)
    except UserError as error:
        return Outcome("refused", str(error).splitlines()[0].replace(str(folder), folder.name))
    if expected is None:
        return Outcome("wrong", "it trains, and the stock model fails on the same examples")
    error, name = gradient_error(gradients, expected[1])
    if error > GRADIENT_TOLERANCE or not abs(loss - expected[0]) <= LOSS_TOLERANCE * expected[0]:
        return Outcome("wrong", f"loss {loss:.6f} for {expected[0]:.6f}, and {name} is off by {error:.1e}", error)
    return Outcome("unpacked" if why else "packed", why or "", error)


def sweep(names, root, **sharding):
    """Each name's outcome. One pair of ranks runs them all, and a new pair goes on after a crash."""
    outcomes, expected = {}, {}
    for name in names:
        try:
            folder = architectures.save(root / name, name)
            expected[name] = None if name in architectures.NOT_FOR_TEXT else stock_step(folder)
        except ImportError as error:
            outcomes[name] = Outcome("not built", " ".join(str(error).split()).partition(" but ")[0])
        except Exception:
            outcomes[name] = Outcome("crashed", f"in the tiny stock model: {traceback.format_exc()}")
    while waiting := [name for name in names if name not in outcomes]:
        ranks = Ranks(2, lambda waiting=waiting: _on_a_rank(root, waiting, expected, sharding))
        codes = ranks.exit_codes(timeout=60 + 20 * len(waiting))
        for name in waiting:
            found = [Outcome(*json.loads(file.read_text())) for file in sorted(root.glob(f"{name}/outcome-*.json"))]
            unsound = [outcome for outcome in found if outcome.status not in SOUND]
            whole = len(found) == 2
            outcomes[name] = (unsound or (found if whole else [Outcome("crashed", f"exit codes {codes}")]))[0]
            if outcomes[name].status == "crashed":
                break
    return {name: outcomes[name] for name in names}


def _on_a_rank(root, names, expected, sharding):
    faulthandler.enable(2)
    for name in names:
        try:
            outcome = compare(root / name, expected[name], **sharding)
        except Exception:
            outcome = Outcome("crashed", traceback.format_exc())
        Path(root, name, f"outcome-{os.environ['RANK']}.json").write_text(json.dumps(outcome))
        if outcome.status == "crashed":
            return
        dist.barrier()
