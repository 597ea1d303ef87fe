"""`model.config`, and the warning about the trained length."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ModelConfig, cli
from hf_fsdp2_trainer.models.build import changed_config, load_config
from hf_fsdp2_trainer.models.overrides import warn_of_untrained_positions
from hf_fsdp2_trainer.models.source import locate
from hf_fsdp2_trainer.recipe.loading import bundled, load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import reference, tiny
from tests.ranks import run_ranks
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments

YARN = {"rope_type": "yarn", "factor": 4.0}


def source_of(name, overrides):
    return locate(ModelConfig(bundled("configs") / "models" / name, config=overrides))


@pytest.mark.parametrize("spelling", [{"rope_parameters": YARN}, {"rope_scaling": {"type": "yarn", "factor": 4.0}}])
def test_another_scaling_keeps_the_base_frequency_and_the_files_spelling(spelling):
    source = source_of("llama-8b", spelling)
    rope = load_config(source).rope_parameters
    assert rope == YARN | {"rope_theta": 5e5, "original_max_position_embeddings": 131072}
    saved = json.loads(changed_config(source))
    assert (saved["rope_theta"], saved["rope_scaling"], "rope_parameters" in saved) == (5e5, YARN, False)


@pytest.mark.parametrize("given", [None, 16384])
def test_yarn_stretches_from_the_trained_length_and_not_from_the_new_one(given):
    rope = YARN | ({"original_max_position_embeddings": given} if given else {})
    config = load_config(source_of("qwen2-vl-7b", {"max_position_embeddings": 131072, "rope_parameters": rope}))
    assert config.text_config.rope_parameters["original_max_position_embeddings"] == (given or 32768)


def test_one_value_of_the_scaling_changes_alone():
    before = load_config(source_of("llama-8b", {})).rope_parameters
    recipe = load_recipe("llama-8b-full", ["model.config.rope_parameters.factor=16", "model.config.rope_theta=1e6"])
    after = load_config(source_of("llama-8b", recipe.model.config)).rope_parameters
    assert after == before | {"factor": 16, "rope_theta": 1e6}


@pytest.mark.parametrize("nested_file", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_a_vision_models_text_settings_are_found(tmp_path, nested_file, nested):
    folder = bundled("configs") / "models" / "qwen2-vl-7b"
    if nested_file:
        AutoConfig.from_pretrained(folder).save_pretrained(folder := tmp_path)
    text = {"rope_parameters": YARN, "max_position_embeddings": 131072, "attention_dropout": 0.1}
    overrides = ({"text_config": text} if nested else text) | {"vision_config": {"hidden_act": "gelu"}}
    config = load_config(locate(ModelConfig(folder, config=overrides)))
    assert (
        config.text_config.rope_parameters.items()
        >= (YARN | {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}).items()
    )
    assert (config.text_config.max_position_embeddings, config.text_config.attention_dropout) == (131072, 0.1)
    assert (config.vision_config.hidden_act, config.vision_config.depth) == ("gelu", 32)


def test_each_type_of_layer_has_its_own_scaling(tmp_path):
    AutoConfig.for_model("gemma3_text").save_pretrained(tmp_path)
    before = load_config(locate(ModelConfig(tmp_path))).rope_parameters
    linear = {"rope_type": "linear", "factor": 2.0}
    after = load_config(locate(ModelConfig(tmp_path, config={"rope_parameters": {"full_attention": linear}})))
    assert after.rope_parameters == before | {"full_attention": before["full_attention"] | linear}
    with pytest.raises(UserError, match=r"Put it under .*full_attention"):
        load_config(locate(ModelConfig(tmp_path, config={"rope_parameters": linear})))


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ({"max_position_embedings": 8}, "Did you mean max_position_embeddings"),
        ({"vision_config": {"dept": 8}}, "model.config.vision_config.dept: .* Did you mean depth"),
        ({"rope_parameters": {"rope_type": "yran"}}, "no rope_type 'yran'.* yarn"),
        ({"rope_parameters": {"factor": 4}}, "Add a rope_type"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "model.config: (?s:.*)factor"),
        ({"rope_parameters": YARN | {"factor": "4x"}}, "a number of at least 1"),
        ({"rope_parameters": YARN | {"beta_fats": 4}}, "Did you mean beta_fast"),
        ({"rope_parameters": "yarn"}, "keys and values"),
        ({"max_position_embeddings": "long"}, "model.config: (?s:.*)max_position_embeddings"),
        ({"dtype": "float16"}, "sharding.precision"),
        ({"model_type": "llama"}, "can't be overridden"),
    ],
    ids=str,
)
def test_what_would_have_no_effect_is_refused(overrides, says):
    with pytest.raises(UserError, match=says):
        load_config(source_of("qwen2-vl-7b", overrides))


@pytest.mark.parametrize(
    ("overrides", "length", "warns"),
    [
        ({}, 32768, False),
        ({}, 32769, True),
        ({"rope_parameters": YARN}, 131072, False),
        ({"rope_parameters": YARN}, 131073, True),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 65536, False),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 65537, True),
        ({"max_position_embeddings": 65536, "rope_theta": 4e6}, 65536, False),
    ],
)
def test_the_warning_about_the_trained_length(capsys, overrides, length, warns):
    warn_of_untrained_positions(load_config(source_of("qwen2-vl-7b", overrides)), length)
    assert ("model.config" in capsys.readouterr().err) == warns


def test_it_is_trained_with_saved_with_every_result_and_compared_at_a_resume(tmp_path, capfd):
    base = tiny.save_model(tmp_path / "base", max_position_embeddings=64)
    scaled = shutil.copytree(base, tmp_path / "scaled")
    rope = YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    AutoConfig.from_pretrained(base, rope_parameters=rope).save_pretrained(scaled)
    lora, ids = LoraConfig(r=4, target_modules=LINEARS), torch.arange(100)[None]

    def build(name, model, adapters=None):
        args = arguments(tmp_path / name).set_save("steps", 3)
        data = DataConfig(batch_size=6, shuffle=False, max_length=300)
        return FSDP2Trainer(model, args, train_dataset=ROWS, data=data, peft_config=adapters)

    def work():
        model = ModelConfig(base, config={"rope_parameters": YARN})
        build("full", model).run_to_end()
        build("lora", model, lora).run_to_end()
        with pytest.raises(UserError, match=r"different run:(?s:.*)model.config"):
            build("full", ModelConfig(base)).run_to_end()
        for origin, out in (("lora", "merged"), ("lora/checkpoint-3", "from checkpoint")):
            assert cli.run(["export", str(tmp_path / origin), str(tmp_path / out), "--merge"]) == 0
        with torch.no_grad():
            return build("on top", ModelConfig(tmp_path / "lora")).model(input_ids=ids).logits

    [continued] = run_ranks(0, work)
    assert "data.max_length is 300, and the model was trained for 256" in capfd.readouterr().err
    full, adapted = (reference.train(scaled, ROWS, 6, RATE, lora=each, eps=EPS)[2] for each in (None, lora))
    config = AutoConfig.from_pretrained(tmp_path / "lora" / "base_config.json")
    by_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, config=config), tmp_path / "lora")
    results = {
        name: AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("full", "merged", "from checkpoint")
    }
    for name, model in (results | {"peft": by_peft}).items():
        wanted = (full if name == "full" else adapted)(input_ids=ids).logits
        torch.testing.assert_close(model(input_ids=ids).logits, wanted, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(continued, adapted(input_ids=ids).logits, atol=1e-3, rtol=1e-3)
    assert not list(tmp_path.glob("[fm]*/base_config.json"))
