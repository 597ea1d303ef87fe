"""One run of each contestant of `speed.py`, inside a rank."""

import tempfile
import time
from dataclasses import dataclass

import datasets
import image_work
import speed_work
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from transformers.distributed import DistributedConfig
from transformers.utils import is_flash_attn_2_available

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.runtime import devices

TARGETS = r".*layers\.\d+\.(self_attn|mlp)\.\w+_proj"
RATE = 1e-5


@dataclass(frozen=True)
class Case:
    work: speed_work.Work
    lora: bool
    recompute: bool
    gpu: bool
    bf16: bool


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.times.append(time.perf_counter())


def _settings(case):
    return {
        "output_dir": tempfile.gettempdir() + "/hf-fsdp2-speed",
        "num_train_epochs": 1,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not case.gpu,
        "bf16": case.bf16,
    }


def _lora(case):
    return LoraConfig(r=16, target_modules=TARGETS) if case.lora else None


def result_of(trainer, clock):
    lines = [line for line in trainer.state.log_history if "loss" in line]
    return {
        "seconds": clock.times[-1] - clock.times[0],
        **{key: [line[key] for line in lines] for key in ("loss", "grad_norm")},
        "peak": devices.peak_memory(trainer.args.device)[0],
    }


def our_trainer(case, tokens, clock, compile=False, fp8=False, **extra):
    images = {"max_pixels": image_work.MAX_PIXELS} if case.work.name == "images" else {}
    return FSDP2Trainer(
        case.work.model,
        transformers.TrainingArguments(**_settings(case), dataloader_num_workers=2 if images and case.gpu else 0),
        train_dataset=case.work.rows,
        data=DataConfig(batch_size=case.work.batch_size, shuffle=False, micro_batch_tokens=tokens, **images),
        sharding=ShardingConfig(
            activation_checkpointing="full" if case.recompute else "none", compile=compile, fp8=fp8
        ),
        peft_config=_lora(case),
        callbacks=[clock],
        **extra,
    )


def ours(case, tokens, **options):
    clock = Clock()
    trainer = our_trainer(case, tokens, clock, **options)
    trainer.train()
    return result_of(trainer, clock)


def compiled(case, tokens):
    return ours(case, tokens, compile=True)


def peer_arguments_and_model(case, micro_batch, config_class, /, **own):
    devices.start()  # for our allocator settings
    work = case.work
    images = work.name == "images"
    args = config_class(
        **_settings(case),
        **own,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.batch_size // micro_batch // dist.get_world_size(),
        train_sampling_strategy="sequential",
        activation_checkpointing=case.recompute,
        remove_unused_columns=False,
        dataloader_num_workers=2 if images and case.gpu else 0,
    )
    auto = transformers.AutoModelForImageTextToText if images else transformers.AutoModelForCausalLM
    native = DistributedConfig(fsdp_size=dist.get_world_size(), fsdp_mixed_precision=case.bf16)
    flash = case.gpu and is_flash_attn_2_available()
    model = auto.from_pretrained(
        work.model,
        dtype=torch.bfloat16 if case.bf16 and case.lora else torch.float32,
        attn_implementation="flash_attention_2" if flash else "sdpa",
        distributed_config=native if dist.get_world_size() > 1 else None,
    )
    if case.lora:
        transformers.set_seed(42)
        model = get_peft_model(model, _lora(case))
    return args, model


def _peer(case, micro_batch, padding_free, config_class, trainer_class, /, **own):
    work, clock = case.work, Clock()
    args, model = peer_arguments_and_model(case, micro_batch, config_class, **own)
    processor = transformers.AutoProcessor.from_pretrained(work.model)
    if work.name == "images":
        rows = datasets.Dataset.from_list([{"row": index} for index in range(len(work.rows))])
        collate = image_work.Collator(processor)

        def collator(batch):
            return collate([work.rows[each["row"]] for each in batch])
    else:
        rows = datasets.Dataset.from_list(speed_work.tokenised(work))
        flat, padded = (
            transformers.DataCollatorWithFlattening(),
            transformers.DataCollatorForSeq2Seq(processor),
        )
        collator = None if trainer_class is not transformers.Trainer else flat if padding_free else padded
    trainer = trainer_class(
        model=model,
        args=args,
        train_dataset=rows,
        data_collator=collator,
        processing_class=processor,
        callbacks=[clock],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return result_of(trainer, clock)


def stock(case, micro_batch, padding_free):
    return _peer(case, micro_batch, padding_free, transformers.TrainingArguments, transformers.Trainer)


def sft(case, micro_batch, padding_free):
    import trl  # one_gpu.py runs without it

    own = {"padding_free": padding_free, "max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return _peer(case, micro_batch, padding_free, trl.SFTConfig, trl.SFTTrainer, **own)
