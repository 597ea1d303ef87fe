# Qwen2-VL 72B, full fine-tune on ChartQA, on 128 GPUs of 80 GB (16 nodes), with the batch of qwen2-vl-72b-full.
#   torchrun --nnodes 16 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 \
#       -m hf_fsdp2_trainer.train qwen2-vl-72b-full-128gpu
# Run that on each node, with output_dir on storage that they share. configs/ has a Slurm script.
# Check it first, with no GPU: hf-fsdp2 plan qwen2-vl-72b-full-128gpu
# By the estimate, the GPUs wait on the network for 29% of a step, at 400 Gbit/s each. Plain FSDP would leave most of
# them without tokens, and take over twice as long. docs/scaling.md compares the layouts.
# Estimated on H100, not measured: 549 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 549.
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
  batch_tokens: 115000
  micro_batch_tokens: 1024  # 8,192 for a node, which takes its share of a step in one pass
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  compile: auto  # on a GPU, where a compiler is found
  tensor_parallel: 8  # a node's GPUs share each example, so all 128 have tokens
  reshard_after_forward: false  # an eighth of the model can stay gathered, which spares a second gather
training:
  output_dir: out/qwen2-vl-72b-full-128gpu
  learning_rate: 5e-6
  lr_scheduler_type: cosine
hardware:
  gpus: 128
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
