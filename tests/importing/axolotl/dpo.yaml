base_model: models/text
rl: dpo
rl_beta: 0.2
chat_template: tokenizer_default
datasets:
  - path: data/pairs.jsonl
    type: chat_template.default
    field_messages: conversations
    field_chosen: chosen
    field_rejected: rejected
    message_property_mappings:
      role: from
      content: value
output_dir: outputs/dpo
sequence_len: 256
sample_packing: false
micro_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 5e-7
remove_unused_columns: false
