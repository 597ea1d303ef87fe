# SmolLM2-135M learns to prefer an order's right JSON to a wrong or chatty answer, on any GPU or on two CPU ranks.
#   hf-fsdp2 train quickstart-dpo --nproc 2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # or the quickstart's result: model.name=out/quickstart
objective: dpo
data:
  train: data/order-pairs-train.jsonl  # made up, by data/write_order_pairs.py
  eval: data/order-pairs-test.jsonl
  system: You take orders.
  max_length: 512
  batch_size: 8
sharding:
  activation_checkpointing: none  # a model this small fits without it
training:
  output_dir: out/quickstart-dpo
  learning_rate: 1e-5  # ten times the default, to show a change in eight steps
  eval_on_start: true
  save_strategy: "no"
hardware:
  gpus: 1
  memory: 16GiB
