# Llama 3.3 70B, DPO on all weights with no second model, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train llama-70b-dpo-1node --nproc 8
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-dpo-1node
# Estimated on H100, not measured: 996 tokens/s a GPU.
# `plan --fit` finds nothing faster.
# sharding.fp8=true, which changes the numbers, gives 1,501, but is 533.9 MiB short of memory.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
objective: dpo  # or simpo, or orpo. objective.beta is 0.1
data:
  # Or your own: data.train=pairs.jsonl data.eval=0.01
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  on_bad_row: skip  # public preference data has some empty and equal answers
  max_length: 4096  # the prompt with one answer, so a forward pass holds 8,192 tokens
  batch_size: 128  # pairs
sharding:
  precision: bf16  # half the weights and gradients; stochastic rounding keeps the small updates
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-dpo-1node
  learning_rate: 1e-6
  lr_scheduler_type: cosine
  optim: adamw_torch_8bit  # 2 bytes of state for each weight in place of 8
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
