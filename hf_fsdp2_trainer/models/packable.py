"""Which models are packed: those whose packed loss and gradients have been shown to be the stock model's."""

from typing import Any

from torch import nn

from .mixers import is_mixer
from .names import unwrap
from .parts import part_of_module

# By `config.model_type`. `tests/models/test_architectures.py` holds each of them to the stock model.
PACKED_TYPES = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria_text axk1 bailing_hybrid bamba beam bert bert-generation biogpt bitnet
    codegen cohere cohere2 cohere2_moe cohere_compass_text ctrl cwm dbrx deepseek_v2 deepseek_v3 diffllama dory dots1
    electra emu3 emu3_text_model ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1
    falcon_mamba flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified
    gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3
    hyperclovax idefics3 internlm3 iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe
    lfm3 llama llama4 llama4_text longcat_flash mamba mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe minimax
    minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral3 mixtral modernbert-decoder
    moss_transcribe_diarize nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe persimmon phi
    phi3 phimoe qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text
    recurrent_gemma roc_bert sarvam_mla sarvam_moe seed_oss smollm3 smolvlm solar_open stablelm starcoder2 vaultgemma
    youtu zamba zamba2 zaya
    """.split()  # noqa: SIM905
)
_KNOWN_CODE = ("torch", "transformers", "peft", "torchao", __name__.partition(".")[0])


def why_not_packable(model: nn.Module) -> str | None:
    """What stops this model from giving each packed example exactly what it would get alone."""
    plain: Any = unwrap(model)
    config = plain.config.get_text_config()
    language = [module for name, module in plain.named_modules() if part_of_module(plain, name) == "language"]
    if any(type(module).__name__.endswith("Indexer") for module in language):
        return "an indexer picks the keys that its attention sees"
    if not {plain.config.model_type, config.model_type} <= PACKED_TYPES:
        return "packing has not been shown to be exact for its architecture"
    for module in language:
        if (getattr(type(module).forward, "__module__", None) or "").partition(".")[0] not in _KNOWN_CODE:
            return f"its {type(module).__name__} is not from transformers, and may mix the tokens of two examples"
        if is_mixer(module) and "forward" in vars(module):
            return f"the forward of its {type(module).__name__} has been replaced"
    if not all(getattr(each, "is_causal", True) for each in (config, *language)):
        return "its attention is not causal"
    configs = [module.config for module in language if hasattr(module, "is_causal") and hasattr(module, "config")]
    if any(type(each) is type(config) and each is not config for each in configs):
        return "some of its layers are copies, with a config of their own"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its rotary frequencies depend on the longest example in a batch"
    if getattr(config, "alibi", False):
        return "its ALiBi biases are in its mask"
    has_sinks = any(getattr(module, "sinks", None) is not None for module in language)
    if getattr(config, "attention_dropout", 0) and (has_sinks or getattr(config, "attn_logit_softcapping", None)):
        return "its attention has dropout beside sinks or a soft cap"
    return None
