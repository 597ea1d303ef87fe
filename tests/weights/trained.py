"""Short runs whose saved, exported and merged models are loaded with plain transformers and PEFT."""

import gc

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, TrainingArguments

from hf_fsdp2_trainer import DataConfig, Trainer
from hf_fsdp2_trainer.commands import export
from tests import reference, tiny

TOKENIZER = tiny.byte_tokenizer()
CHATS = tiny.chats(12)
EXAMPLES = [reference.tokenise(TOKENIZER, row) for row in CHATS]
ROWS = [{"input_ids": ids, "labels": labels} for ids, labels in EXAMPLES]
STEPS, RATE, EPS = 3, 0.01, 1e-4
load = AutoModelForCausalLM.from_pretrained


def trainer_for(model, out, *, packed=False, kind=Trainer, args=(), **options):
    """Three steps of four examples. Call it inside a rank."""
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    settings = {
        **{"max_steps": STEPS, "learning_rate": RATE, "adam_epsilon": EPS, "lr_scheduler_type": "constant"},
        **{"logging_steps": 1, "disable_tqdm": True, "use_cpu": True, **dict(args)},
    }
    if packed:
        data = DataConfig(batch_size=4, shuffle=False)
        return kind(model, TrainingArguments(out, **settings), None, CHATS, None, TOKENIZER, data=data, **options)
    arguments = TrainingArguments(out, train_sampling_strategy="sequential", **settings)
    arguments.per_device_train_batch_size = 4 // arguments.world_size
    return kind(model, arguments, DataCollatorForSeq2Seq(TOKENIZER), ROWS, **options)


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([EXAMPLES[0][0]]), use_cache=False).logits.float()


def plain_losses(model):
    """The same three steps in plain PyTorch."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, curve = torch.optim.AdamW(weights, lr=RATE, eps=EPS, weight_decay=0), []
    for step in range(STEPS):
        curve.append(reference.mean_loss(model, EXAMPLES[4 * step : 4 * step + 4], backward=True))
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return curve


def reloaded(folder, base):
    if (folder / "adapter_config.json").exists():
        return PeftModel.from_pretrained(load(base, dtype=torch.float32), folder)
    return load(folder, dtype=torch.float32)


def exported(source, out, **options):
    export.run(source, out, **options)
    return out


def assert_on_disk(trained, out, base, *, merges=True, atol=2e-5, step=STEPS):
    """Every way from a run to a model gives the `trained` logits."""
    checkpoint = out / f"checkpoint-{step}"
    folders = [out, exported(checkpoint, out.with_name(f"{out.name}-exported"))]
    if merges and (out / "adapter_config.json").exists():
        for number, source in enumerate((out, checkpoint)):
            folders.append(exported(source, out.with_name(f"{out.name}-merged-{number}"), merge=True))
    for folder in folders:
        gap = (logits(reloaded(folder, base)) - trained).abs().max()
        assert gap <= atol, f"{folder.name} is {gap:.2g} from the trained model"
