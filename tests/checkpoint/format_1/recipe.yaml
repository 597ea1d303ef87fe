# Every value that a resume compares is spelled out, so that a new default changes nothing here.
model: {name: base}
data: {train: train.jsonl, eval: eval.jsonl, batch_size: 4, max_length: 256, shuffle: true}
sharding: {precision: fp32}
training:
  output_dir: out
  seed: 42
  num_train_epochs: 2
  learning_rate: 1e-2
  lr_scheduler_type: linear
  warmup_steps: 1
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1e-8
  max_grad_norm: 1.0
