# Qwen2-VL 7B, LoRA on ChartQA, on one GPU of 80 GB.
#   hf-fsdp2 train qwen2-vl-7b-lora --nproc 1
# Check it first, with no GPU: hf-fsdp2 plan qwen2-vl-7b-lora
# Estimated on H100, not measured: 7,491 tokens/s a GPU.
# At this length, `plan --fit` finds 9,238 with:
#   sharding.activation_checkpointing=none
# sharding.fp8=true, which changes the numbers, gives 8,483.
model:
  name: Qwen/Qwen2-VL-7B-Instruct
lora:  # on every linear layer of the language model
  r: 32
  lora_alpha: 64
  lora_dropout: 0.1
data:
  train: {path: HuggingFaceM4/ChartQA, split: train}
  eval: {path: HuggingFaceM4/ChartQA, split: val}
  columns: {prompt: query, completion: label, images: image}
  system: Answer the question about the chart with a single word, number or short phrase.
  max_length: 4096
  max_pixels: 1003520  # 1,280 tokens, which leaves a chart's small print readable
  # Just under four passes of 4,096 tokens, so that few steps spill into one more.
  batch_tokens: 15000
sharding:
  precision: mixed  # the frozen base is bf16; only the adapters are fp32
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen2-vl-7b-lora
  learning_rate: 1e-4
  lr_scheduler_type: cosine
hardware:
  gpus: 1
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
