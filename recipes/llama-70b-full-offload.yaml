# Llama 3.3 70B, full fine-tune with CPU offload, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train llama-70b-full-offload --nproc 8
# The node needs 1.2 TiB of host memory. With under 2.2 TiB, training waits while a checkpoint is written.
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-full-offload
# Estimated on H100, not measured: 512 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 624.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  batch_tokens: 115000
  # A whole step in one pass. Under offload, each further pass stalls while the host adds its gradients.
  micro_batch_tokens: 16384  # raise it with batch_tokens, and to at least max_length
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  cpu_offload: true  # the numbers of llama-70b-full, paid for in host memory and time
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-full-offload
  learning_rate: 1e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  host_memory: 2TiB
  gpu: H100  # for the estimate of speed only
