# Llama 3.3 70B, DPO with LoRA over a bf16 base, on 4 GPUs of 80 GB.
#   hf-fsdp2 train llama-70b-dpo-lora --nproc 4
# Check it first, with no GPU: hf-fsdp2 plan llama-70b-dpo-lora
# Estimated on H100, not measured: 1,216 tokens/s a GPU.
# At this length, `plan --fit` finds 1,243 with:
#   sharding.checkpointed_blocks=73
# sharding.fp8=true, which changes the numbers, gives 1,705.
model:
  name: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its licence, then `hf auth login`
lora:  # on every linear layer of the language model. To train on from an adapter: model.name=ADAPTER lora=null
  r: 16
  lora_alpha: 32
objective: dpo  # or simpo, or orpo. objective.beta is 0.1
data:
  # Or your own: data.train=pairs.jsonl data.eval=0.01
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  eval: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  on_bad_row: skip  # public preference data has some empty and equal answers
  max_length: 4096  # the prompt with one answer, so a forward pass holds 8,192 tokens
  batch_size: 64  # pairs
sharding:
  precision: mixed  # the frozen base is bf16; only the adapters are fp32
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/llama-70b-dpo-lora
  learning_rate: 1e-5  # adapters start from zero, and take ten times a full fine-tune's rate
  lr_scheduler_type: cosine
hardware:
  gpus: 4
  memory: 79GiB  # what an 80 GB card has to use
  gpu: H100  # for the estimate of speed only
