base_model: models/text
load_in_4bit: true
adapter: qlora
lora_r: 2
lora_alpha: 4
lora_target_linear: true
lora_target_modules:
datasets:
  - path: data/alpaca.jsonl
    type: alpaca
val_set_size: 0
evals_per_epoch: 4
output_dir: outputs/qlora
sequence_len: 256
micro_batch_size: 4
optimizer: paged_adamw_32bit
learning_rate: 0.0002
train_on_inputs: true
gradient_checkpointing: false
