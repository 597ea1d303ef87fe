# SmolVLM-256M learns to answer questions about bar charts, with LoRA. Minutes on two CPU cores.
#   hf-fsdp2 evaluate quickstart-vision --nproc 2
#   hf-fsdp2 train    quickstart-vision --nproc 2
#   hf-fsdp2 evaluate quickstart-vision --nproc 2 model.name=out/quickstart-vision
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
lora:  # on the language model; the tower stays frozen
  r: 16
  lora_alpha: 32
data:
  train: data/charts-train.jsonl  # drawn by data/draw_charts.py
  eval: data/charts-test.jsonl
  max_length: 512
  max_pixels: 262144  # one tile of 512 x 512, in place of up to 17
  batch_size: 4
sharding:
  activation_checkpointing: none  # the model is small, so spend memory to save time
training:
  output_dir: out/quickstart-vision
  learning_rate: 5e-4
  warmup_steps: 0
  eval_strategy: "no"  # `hf-fsdp2 evaluate` gives the score
hardware:
  gpus: 1
