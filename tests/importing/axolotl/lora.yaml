base_model: models/text
load_in_8bit: true
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 8
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
datasets:
  - path: data/sums.json
    type:
      system_prompt: "Réponds: # vite"
      field_instruction: task
      field_input: given
      field_output: result
      format: "Q: {instruction} {input}\nA:"
test_datasets:
  - path: json
    data_files: [data/chats.jsonl]
    split: train
    type: chat_template
    field_messages: conversations
output_dir: outputs/lora
sequence_len: 256
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 1
optimizer: adamw_bnb_8bit
learning_rate: 0.0002
warmup_steps: 1
eval_steps: 1
save_steps: 1
early_stopping_patience: 3
