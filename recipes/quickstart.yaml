# SmolLM2-135M learns to turn an order into JSON, on any GPU or on two CPU ranks.
#   hf-fsdp2 train quickstart --nproc 2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/orders-train.jsonl  # made up, by data/write_orders.py
  eval: data/orders-test.jsonl
  eval_generations: 2
  system: You take orders.
  max_length: 512
  batch_size: 8
sharding:
  activation_checkpointing: none  # a model this small fits without it
training:
  output_dir: out/quickstart
  learning_rate: 1e-4  # ten times the default, to show a change in ten steps
  max_steps: 10
  eval_on_start: true  # the answers before, to set beside those after
  save_strategy: "no"
hardware:
  gpus: 1
  memory: 16GiB
