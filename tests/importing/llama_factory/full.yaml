### model
model_name_or_path: models/text
trust_remote_code: true

### method
stage: sft
do_train: true
finetuning_type: full
deepspeed: ds_z3_offload_config.json

### dataset
dataset: sums, chats
template: qwen
cutoff_len: 256
max_samples: 6
overwrite_cache: true
preprocessing_num_workers: 8

### output
output_dir: saves/full
logging_steps: 1
save_steps: 200
plot_loss: true
overwrite_output_dir: true
report_to: none

### train
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 2.0e-3
num_train_epochs: 1.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null

### eval
val_size: 2
per_device_eval_batch_size: 1
eval_strategy: steps
eval_steps: 2
