# Llama 3.3 70B, LoRA on examples of up to 131,072 tokens, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train llama-70b-lora-128k --nproc 8
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-lora-128k
# Estimated on H100, not measured: 296 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 320.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
lora:  # on every linear layer of the language model
  r: 16
  lora_alpha: 32
  lora_dropout: 0.05
data:
  train: {path: zai-org/LongAlign-10k, split: train}  # chats of 8k to 64k tokens; or your own: data.train=long.jsonl
  eval: 0.005
  max_length: 131072
  batch_tokens: 480000  # a little under four passes
sharding:
  precision: mixed  # the frozen base is bf16; only the adapters are fp32
  context_parallel: 8  # each GPU holds an eighth of the tokens
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-lora-128k
  learning_rate: 1e-4
  lr_scheduler_type: cosine
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  host_memory: 2TiB
  gpu: H100  # for the estimate of speed only
