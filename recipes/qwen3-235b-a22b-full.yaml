# Qwen3 235B-A22B, a mixture of 128 experts, full fine-tune, on 32 GPUs of 80 GB (4 nodes).
#   torchrun --nnodes 4 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 \
#       -m hf_fsdp2_trainer.train qwen3-235b-a22b-full
# Run that on each node, with output_dir on storage that they share. configs/ has a Slurm script.
# Check it first, with no GPU: hf-fsdp2 plan qwen3-235b-a22b-full
# Estimated on H100, not measured: 1,909 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 2,034.
model:
  name: Qwen/Qwen3-235B-A22B
  config: {output_router_logits: true}  # the routers learn, so add the loss that balances the experts
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  # A pass takes as long to gather the experts whatever its tokens. With a smaller batch, the GPUs wait for that.
  batch_tokens: 460000
  micro_batch_tokens: 16384  # a whole step in one pass
sharding:
  precision: bf16  # weights and gradients too; updates are rounded stochastically
  expert_parallel: 4  # a GPU gathers 32 of a block's experts, and tokens travel inside the node
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen3-235b-a22b-full
  optim: adamw_torch_8bit
  learning_rate: 1e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 32
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
