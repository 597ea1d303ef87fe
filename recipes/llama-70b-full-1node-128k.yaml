# Llama 3.3 70B, full fine-tune on examples of up to 131,072 tokens, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train llama-70b-full-1node-128k --nproc 8
# It also fits with data.max_length=262144, which is twice what the model was trained for: see docs/long-context.md.
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-full-1node-128k
# Estimated on H100, not measured: 283 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 313.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
data:
  train: {path: zai-org/LongAlign-10k, split: train}  # chats of 8k to 64k tokens; or your own: data.train=long.jsonl
  eval: 0.005
  max_length: 131072
  batch_tokens: 480000  # a little under four passes
sharding:
  precision: bf16  # half the weights and gradients; stochastic rounding keeps the small updates
  context_parallel: 8  # each GPU holds an eighth of the tokens
  activation_offload: true  # each block's input waits on the host
  mlp_chunk_tokens: 4096
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-full-1node-128k
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  optim: adamw_torch_8bit  # 2 bytes of state for each weight in place of 8
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  host_memory: 2TiB
  gpu: H100  # for the estimate of speed only
