import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_fsdp2_trainer.models.limits import check_examples, position_limit
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.data.support import prepare
from tests.tiny_vision import FAMILIES, config_and_processor

OWN = {
    "gptj": {"rotary_dim": 4},
    "codegen": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global"], 1]]},
    "mpt": {"max_seq_len": 16},
    "opt": {"word_embed_proj_dim": 32},
    "roberta": {"is_decoder": True},
    "llama": {"intermediate_size": 32},
}


def tiny(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 50}
    config = AutoConfig.for_model(kind, max_position_embeddings=16, **sizes, **OWN.get(kind, {}))
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode", "biogpt", "ctrl", "bloom", "xglm", *OWN])
def test_the_limit_is_where_the_stock_model_fails(kind):
    model = tiny(kind)

    def takes(length):
        try:
            model(torch.full((1, length), 5), use_cache=False)
        except (IndexError, RuntimeError):
            return False
        return True

    if (limit := position_limit(model)) is None:
        assert kind in ("llama", "bloom", "xglm") and (kind == "xglm" or takes(40))
    else:
        assert takes(limit) and not takes(limit + 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_towers_table_does_not_limit_the_text(family):
    assert position_limit(AutoModelForImageTextToText.from_config(config_and_processor(family)[0])) is None


@pytest.mark.parametrize("adapted", [False, True])
def test_the_first_row_outside_a_table_is_named(adapted):
    model = tiny("gpt2")
    model.lm_head = torch.nn.Linear(32, 40)
    if adapted:
        model = get_peft_model(model, LoraConfig(target_modules=["wpe", "wte", "lm_head"]))
    sound = [{"input_ids": [49, 39], "labels": [-100, 39]}, {"input_ids": [1] * 16}]
    check_examples(model, prepare(sound).train)
    for ids, words in [
        ([1] * 17, "17 tokens, and the model has positions for 16"),
        ([50, 1], "token 50, and the model's embeddings have 50 rows"),
        ([1, 40], "token 40, and the model's output head has 40 rows"),
    ]:
        with pytest.raises(UserError, match=f"index 2: the example has (the )?{words}"):
            check_examples(model, prepare([*sound, {"input_ids": ids}, {"input_ids": ids}]).train)
