# Qwen2-VL 72B, full fine-tune on ChartQA, on 32 GPUs of 80 GB (4 nodes).
#   torchrun --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 \
#       -m hf_fsdp2_trainer.train qwen2-vl-72b-full
# Run that on each node, with output_dir on storage that they share. configs/ has a Slurm script.
# Check it first, with no GPU: hf-fsdp2 plan qwen2-vl-72b-full
# Estimated on H100, not measured: 839 tokens/s a GPU.
# At this length, `plan --fit` finds 889 with:
#   sharding.activation_checkpointing=selective
# sharding.fp8=true, which changes the numbers, gives 1,131.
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
  # Just under one pass of 4,096 tokens on each GPU, so that few steps spill into one more.
  batch_tokens: 115000
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen2-vl-72b-full
  learning_rate: 5e-6
  lr_scheduler_type: cosine
hardware:
  gpus: 32
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
