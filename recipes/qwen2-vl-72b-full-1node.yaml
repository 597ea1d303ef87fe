# Qwen2-VL 72B, full fine-tune on ChartQA with no CPU offload, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train qwen2-vl-72b-full-1node --nproc 8
# Check it first, with no GPU: hf-fsdp2 plan qwen2-vl-72b-full-1node
# Estimated on H100, not measured: 834 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 1,122.
model:
  name: Qwen/Qwen2-VL-72B-Instruct
  learning_rates: {vision: 2e-6}  # the tower forgets faster than the decoder
data:
  train: {path: HuggingFaceM4/ChartQA, split: train}
  eval: {path: HuggingFaceM4/ChartQA, split: val}
  columns: {prompt: query, completion: label, images: image}
  system: Answer the question about the chart with a single word, number or short phrase.
  max_length: 4096
  max_pixels: 1003520  # 1,280 tokens, which leaves a chart's small print readable
  # Just under four passes of 4,096 tokens on each GPU, so that few steps spill into one more.
  batch_tokens: 115000
sharding:
  precision: bf16  # half the weights and gradients; stochastic rounding keeps the small updates
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen2-vl-72b-full-1node
  learning_rate: 5e-6
  lr_scheduler_type: cosine
  optim: adamw_torch_8bit  # 2 bytes of state for each weight in place of 8
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
