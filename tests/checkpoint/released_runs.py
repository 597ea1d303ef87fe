"""The runs whose checkpoints are in 1b3cc0c/, by the public surface alone. Call them in a copy of that folder."""

import os

from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from hf_fsdp2_trainer import FSDP2Trainer

OVERRIDES = {
    "full": [],
    "nf4": ["lora.r=2", "lora.lora_alpha=4", "sharding.quantize=nf4"],
    "8bit": ["training.optim=adamw_torch_8bit"],
}
NAMES = (*OVERRIDES, "collated")


def trainer_of(name, out):
    if name in OVERRIDES:
        return FSDP2Trainer.from_recipe("recipe.yaml", [f"training.output_dir={out}", *OVERRIDES[name]])
    tokenizer = AutoTokenizer.from_pretrained("base")
    rows = [{"input_ids": tokenizer(f"#{n}# " + "fox " * (n % 5))["input_ids"]} for n in range(16)]
    args = TrainingArguments(
        out,
        per_device_train_batch_size=6 // int(os.environ["WORLD_SIZE"]),
        num_train_epochs=2,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return FSDP2Trainer(AutoModelForCausalLM.from_pretrained("base"), args, collator, rows)
