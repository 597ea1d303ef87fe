# Qwen2-VL 72B, LoRA on long videos, in examples of up to 32,768 tokens, on 8 GPUs of 80 GB (one node).
#   hf-fsdp2 train qwen2-vl-72b-lora-32k data.train=videos.jsonl --nproc 8
# A row: {"videos": ["clips/1.mp4"], "prompt": "What happens?", "completion": "A fox runs up a hill."}
# Check it first, with no GPU: hf-fsdp2 plan qwen2-vl-72b-lora-32k
# Estimated on H100, not measured: 662 tokens/s a GPU.
# At this length, `plan --fit` finds 769 with:
#   sharding.activation_checkpointing=selective sharding.checkpointed_blocks=68
# sharding.fp8=true, which changes the numbers, gives 767.
model:
  name: Qwen/Qwen2-VL-72B-Instruct
lora:  # on every linear layer of the language model
  r: 32
  lora_alpha: 64
  lora_dropout: 0.1
data:
  train: videos.jsonl  # your own
  eval: 0.005
  max_length: 32768
  max_frames: 256  # two minutes at two frames a second; a longer video is sampled more thinly
  max_pixels: 1003520  # 1,280 tokens for an image
  batch_tokens: 240000  # a little under eight passes
sharding:
  precision: mixed  # the frozen base is bf16; only the adapters are fp32
  context_parallel: 8  # each GPU holds an eighth of the tokens, and runs the tower on an eighth of the frames
  compile: auto  # on a GPU, where a compiler is found
training:
  output_dir: out/qwen2-vl-72b-lora-32k
  learning_rate: 5e-5
  lr_scheduler_type: cosine
hardware:
  gpus: 8
  memory: 79GiB  # what an 80 GB card has to use
  host_memory: 2TiB
  gpu: H100  # for the estimate of speed only
