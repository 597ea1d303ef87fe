# Qwen3 30B-A3B, a mixture of 128 experts, full fine-tune, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train qwen3-30b-a3b-full --nproc 8
# Check it first, with no GPU: hf-fsdp2 plan qwen3-30b-a3b-full
# Estimated on H100, not measured: 10,218 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 10,564.
model:
  name: Qwen/Qwen3-30B-A3B
  config: {output_router_logits: true}  # the routers learn, so add the loss that balances the experts
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  batch_tokens: 115000
  # A whole step in one pass, since each pass gathers every expert and uses few of them for a token.
  micro_batch_tokens: 16384  # at least max_length
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen3-30b-a3b-full
  learning_rate: 1e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
