model: {name: base}
data: {train: train.jsonl, eval: eval.jsonl, batch_size: 4, max_length: 256}
sharding: {precision: fp32}
training: {output_dir: out, num_train_epochs: 2, learning_rate: 1e-2, warmup_steps: 1, save_steps: 2}
