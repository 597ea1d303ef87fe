# Llama 3.3 70B, full fine-tune, on 32 GPUs of 80 GB (4 nodes).
#   torchrun --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 \
#       -m hf_fsdp2_trainer.train llama-70b-full
# Run that on each node, with output_dir on storage that they share. configs/ has a Slurm script.
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-full
# Estimated on H100, not measured: 935 tokens/s a GPU.
# At this length, `plan --fit` finds 987 with:
#   sharding.activation_checkpointing=selective
# sharding.fp8=true, which changes the numbers, gives 1,302.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  # Just under one pass of 4,096 tokens on each GPU, so that few steps spill into one more.
  batch_tokens: 115000
sharding:
  precision: mixed  # fp32 weights and AdamW states, bf16 arithmetic
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-full
  learning_rate: 1e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 32
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
