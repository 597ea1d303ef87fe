base_model: models/text
pretraining_dataset:
  - path: data/stories/a.jsonl
    type: pretrain
    text_column: story
output_dir: outputs/pretraining
sequence_len: 64
sample_packing: true
micro_batch_size: 2
max_steps: 2
learning_rate: 1e-4
