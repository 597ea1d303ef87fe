base_model: models/vision
processor_type: AutoProcessor
skip_prepare_dataset: true
remove_unused_columns: false
sample_packing: false
chat_template: qwen2_vl
image_size: 112
datasets:
  - path: data/pictures.jsonl
    type: chat_template
    field_messages: messages
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules: 'model.language_model.layers.[\d]+.self_attn.(q|v)_proj'
output_dir: outputs/vision
sequence_len: 256
micro_batch_size: 2
learning_rate: 2e-4
