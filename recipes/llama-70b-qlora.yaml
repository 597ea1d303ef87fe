# Llama 3.3 70B, LoRA over a 4-bit base, on one GPU of 80 GB.
#   hf-fsdp2 train llama-70b-qlora --nproc 1
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-qlora
# Estimated on H100, not measured: 1,124 tokens/s a GPU.
# At this length, `plan --fit` finds 1,217 with:
#   sharding.activation_checkpointing=selective sharding.checkpointed_blocks=76
# sharding.fp8 can't be used with a 4-bit base.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
lora:  # on every linear layer of the language model
  r: 16
  lora_alpha: 32
  lora_dropout: 0.05
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}  # or your own: data.train=chats.jsonl
  eval: 0.005
  max_length: 4096
  # Just under eight passes of 4,096 tokens, so that few steps spill into one more.
  batch_tokens: 30000
sharding:
  precision: mixed  # the adapters are fp32; the arithmetic is bf16
  quantize: nf4  # quantised as it loads, from the ordinary bf16 files
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-qlora
  learning_rate: 1e-4  # adapters start from zero, and take ten times a full fine-tune's rate
  lr_scheduler_type: cosine
hardware:
  gpus: 1
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
