# Qwen3 235B-A22B, a mixture of 128 experts, LoRA over a bf16 base, on 16 GPUs of 80 GB (2 nodes).
#   torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint FIRST_NODE:29500 \
#       -m hf_fsdp2_trainer.train qwen3-235b-a22b-lora
# Run that on each node, with output_dir on storage that they share. configs/ has a Slurm script.
# Check it first, with no GPU: hf-fsdp2 plan qwen3-235b-a22b-lora
# Estimated on H100, not measured: 1,884 tokens/s a GPU.
# At this length, `plan --fit` finds 2,014 with:
#   sharding.activation_checkpointing=selective
# sharding.fp8=true, which changes the numbers, gives 1,939.
model:
  name: Qwen/Qwen3-235B-A22B
lora:  # on attention and on every expert; the routers stay frozen
  r: 8  # for each expert
  lora_alpha: 16
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  target_parameters: [experts.gate_up_proj, experts.down_proj]
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  batch_tokens: 115000
  # A whole step in one pass, since each pass gathers every expert and uses few of them for a token.
  micro_batch_tokens: 8192  # at least max_length
sharding:
  precision: mixed  # the frozen base is bf16; only the adapters are fp32
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen3-235b-a22b-lora
  learning_rate: 1e-4  # adapters start from zero, and take ten times a full fine-tune's rate
  lr_scheduler_type: cosine
hardware:
  gpus: 16
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
