"""A tiny config for every causal architecture in transformers, with each kind of layer that the full-size one has."""

import dataclasses
import json
import re

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny, tiny_vision

# Published with a vision tower, and not in transformers' list of causal models.
WITH_TOWERS = ("idefics3", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "smolvlm")
ALL = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_TOWERS})
# They train only with an image processor. By their names in `tiny_vision`.
_WITH_PROCESSORS = {name: name for name in WITH_TOWERS if "qwen" in name} | {
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm2",
}
# Their stock `forward` takes no row of token ids.
NOT_FOR_TEXT = ("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody")
VOCABULARY, MOST_WEIGHTS = 272, 5_000_000

# Windows, chunks and caps are small enough to change the numbers of examples of 30 to 100 tokens.
_BY_VALUE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    32: """hidden_size d_model n_embd emb_dim embedding_size input_embedding_size output_embedding_size embed_dim
        out_hidden_size word_embed_proj_dim lru_width backbone_hidden_size vision_output_dim projector_input_dim
        projector_output_dim adapter_in_dim adapter_out_dim adapter_input_size mm_embed_dim output_proj_dims""",
    48: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff n_inner
        dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size
        feed_forward_size mlp_dim prefix_dense_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank
        o_lora_rank router_hidden_size mamba_chunk_size chunk_size block_size attention_chunk_size index_topk
        index_head_dim indexer_head_dim indexer_budget mamba_head_dim block_multiple_of prompt_mid_dim rel_extent
        pronunciation_embed_dim shape_embed_dim ngram_vocab_size_base global_head_dim position_embedding_size""",
    12: """sliding_window sliding_window_size attention_window_size window_size local_attention keep_window_size
        floor_scale log_scaling_n_floor""",
    8: """head_dim swa_head_dim kv_channels dim_head attention_head_size qk_nope_head_dim qk_rope_head_dim v_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state state_size ssm_state_size
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank query_pre_attn_scalar index_block_size
        loop_gate_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_value_heads
        linear_num_heads mamba_n_heads mamba_num_heads index_n_heads index_num_heads indexer_n_heads rotary_dim
        num_experts num_local_experts n_routed_experts moe_num_experts split_ngram_parts""",
    2: """num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk
        top_k_experts zero_expert_num n_mamba_heads o_groups index_topk_blocks heads_per_ngram""",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers max_window_layers",
    512: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
}
_SMALL = {key: value for value, keys in _BY_VALUE.items() for key in keys.split()}
_SMALL |= {"is_decoder": True, "use_sliding_window": True, "attn_logit_softcapping": 0.5, "is_encoder_decoder": False}
_SMALL |= {"pad_token_id": 256, "eos_token_id": 258, "bos_token_id": 257, "decoder_start_token_id": 257}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks".split()  # noqa: SIM905
_DEPTHS += ["num_decoder_layers", "num_encoder_layers"]
_RANDOM = re.compile("drop|jitter|router_noise")

# What the rules above get wrong, by model type.
_WINDOW, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_MIXED = {"layer_types": [_WINDOW, _FULL]}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": [_WINDOW, _FULL] * 2, "num_kv_shared_layers": 2}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LATENT = {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_OWN = {
    **dict.fromkeys(("laguna", "mellum", "ministral", "qwen2", "qwen2_moe", "qwen3", "smollm3"), _MIXED),
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_size": [3]},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere_compass_text": _MIXED
    | {"rope_parameters": dict.fromkeys((_WINDOW, _FULL), _THREE_AXES["rope_parameters"])},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "dory": {"n_input_layers": 0, "n_output_layers": 1, "initializer_range": 0.18},
    "dots1": _MIXED | {"n_shared_experts": 1},
    "dots3_note_text": {f"swa_{key}": value for key, value in _LATENT.items()},
    "flint": _MIXED | {"mlp_only_layers": [1]},
    "gemma3n_text": _SHARED_KEYS | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16, "enable_moe_block": True, "top_k_experts": 3},
    "gemma4_unified_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gemma4": {"vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}},
    "gemma4_assistant": {"text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}},
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32, "patch_size": 2}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL], "position_embedding_type": "rope"},
    "hrm_text": {"num_layers_per_stack": None},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": ...,
        "kv_source_layers": ...,
        "mlp_only_layers": [0],
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", _FULL]},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "qwen2_5_vl_text": _THREE_AXES,
    "qwen2_vl_text": _THREE_AXES,
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 256},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # as published. With one, `from_pretrained` zeroes that row of the file's table.
    "zamba": {"num_hidden_layers": 4, "layers_block_type": [_LINEAR, "hybrid"] * 2},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": [_LINEAR, "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"]},
}


def _fields(kind):
    return {field.name for field in dataclasses.fields(kind)}


def _settings(full):
    """The arguments of a tiny config of the same class as `full`."""
    fields = _fields(full)
    values = {key: value for key, value in vars(full).items() if key in fields and value is not None}
    settings = {key: value for key, value in _SMALL.items() if key in fields}
    settings |= {key: 0.0 for key, value in values.items() if _RANDOM.search(key) and type(value) is float}
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        settings["num_key_value_heads"] = 4
    depth = next((values[key] for key in _DEPTHS if key in values), None)
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kinds = [str(each) for each in zip(*lists.values(), strict=True)]
    layers = (sorted({kinds.index(kind) for kind in kinds})[:4] if kinds else []) or [0]
    layers = layers * 2 if len(layers) == 1 else layers
    settings |= {key: len(layers) for key in _DEPTHS if key in values}
    settings |= {key: [value[layer] for layer in layers] for key, value in lists.items()}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = _settings(value) | ({"model_type": value.model_type} if value.model_type else {})
    for key, value in _OWN.get(full.model_type, {}).items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) and key.endswith("config") else value
    return {key: value for key, value in settings.items() if value is not ...}


def tiny_config(name, **changes):
    kind = CONFIG_MAPPING[name]
    return kind(**_settings(kind()) | changes)


def stock_class(config):
    whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_tower = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if whole and has_tower else transformers.AutoModelForCausalLM


def tiny_model(name, **changes):
    """Every weight has noise added, so that no branch starts at zero and hides."""
    config = tiny_config(name, **changes)
    with torch.device("meta"):
        count = stock_class(config).from_config(config).num_parameters()
    assert count < MOST_WEIGHTS, f"the tiny {name} has {count:,} weights"
    torch.manual_seed(0)
    model = stock_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def save(folder, name, **changes):
    """One that is `NOT_FOR_TEXT` must be refused by its type alone."""
    if name in _WITH_PROCESSORS:
        return tiny_vision.save_vision_model(folder, _WITH_PROCESSORS[name])
    if name in NOT_FOR_TEXT:
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps({"model_type": name} | _OWN.get(name, {})))
    else:
        (model := tiny_model(name, **changes)).save_pretrained(folder)
        if type(model.config) is not CONFIG_MAPPING[name]:  # it keeps only its text config, which no auto class takes
            tiny_config(name, **changes).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder
