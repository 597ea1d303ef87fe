# Llama 3.3 70B, full fine-tune with no CPU offload, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train llama-70b-full-1node --nproc 8
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-full-1node
# Estimated on H100, not measured: 928 tokens/s a GPU.
# At this length, `plan --fit` finds 988 with:
#   data.micro_batch_tokens=8192
# sharding.fp8=true, which changes the numbers, gives 1,289.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  # Just under four passes of 4,096 tokens on each GPU, so that few steps spill into one more.
  batch_tokens: 115000
sharding:
  precision: bf16  # half the weights and gradients; stochastic rounding keeps the small updates
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-full-1node
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  optim: adamw_torch_8bit  # 2 bytes of state for each weight in place of 8
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
