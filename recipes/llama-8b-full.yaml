# Llama 3.1 8B, full fine-tune, on 2 GPUs of 80 GB.
#   hf-fsdp2 train llama-8b-full --nproc 2
# Check it first, with no GPU: hf-fsdp2 plan llama-8b-full
# Estimated on H100, not measured: 6,914 tokens/s a GPU.
# At this length, `plan --fit` finds 7,409 with:
#   sharding.activation_checkpointing=selective sharding.checkpointed_blocks=28
# sharding.fp8=true, which changes the numbers, gives 8,519.
model:
  name: meta-llama/Llama-3.1-8B-Instruct  # gated: accept its licence, then `hf auth login`
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  # Just under eight passes of 4,096 tokens on each GPU, so that few steps spill into one more.
  batch_tokens: 61000
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-8b-full
  learning_rate: 1e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 2
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
