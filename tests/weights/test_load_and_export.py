import json
import os
import shutil

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer.models.families import make_codec
from hf_fsdp2_trainer.models.source import Source
from hf_fsdp2_trainer.recipe.data_config import DataConfig
from hf_fsdp2_trainer.runtime import ranks
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.weights import exporter, stored
from hf_fsdp2_trainer.weights.exporter import save_result
from hf_fsdp2_trainer.weights.load import load_adapter, load_from_rank0, load_pretrained
from tests.ranks import run_ranks
from tests.tiny import save_model
from tests.tiny_vision import save_vision_model
from tests.weights.sharded import assert_same, class_of, empty, gathered, shard, source_of


def weights(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file(change({key: value.clone() for key, value in load_file(file).items()}), file, {"format": "pt"})
    return folder


def small_files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if "safetensors" not in file.name}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    save_model(root / "tied", tie_word_embeddings=True, dtype=torch.bfloat16)
    save_model(root / "untied")
    rewrite(root / "untied", lambda state: state | {"mtp.head.weight": torch.randn(3, 2)})
    # Two experts on three ranks leave one rank with nothing.
    save_model(root / "mixtral", "mixtral", num_local_experts=2)
    save_model(root / "qwen3_moe", "qwen3_moe", num_experts=11, num_experts_per_tok=2, moe_intermediate_size=8)
    gpt2 = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(root / "gpt2")
    rewrite(root / "gpt2", lambda state: {key.removeprefix("transformer."): state[key] for key in state})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(root / "bert")
    rewrite(root / "bert", lambda state: {key.replace("Norm.weight", "Norm.gamma"): state[key] for key in state})
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    text = sizes | {"vocab_size": 50, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(root / "qwen2_vl")
    assert "visual.merger.ln_q.weight" in weights(root / "qwen2_vl")
    for config_file in root.glob("*/*config.json"):  # a layout that no writer would produce
        config_file.write_text(json.dumps(json.loads(config_file.read_text()), indent=5))
    return root


@pytest.mark.parametrize(("count", "layout"), [(3, {}), (4, {"replicas": 2, "offload": True})])
def test_every_family_loads_as_in_transformers_and_exports_its_source(zoo, tmp_path, count, layout):
    folders = sorted(zoo.iterdir())
    expected = {each: class_of(each).from_pretrained(each, dtype=torch.float32).state_dict() for each in folders}

    def work():
        stored.BLOCK_BYTES = 700
        for folder in folders:
            for hidden in (False, True):
                model = empty(folder, **layout)
                seen = tmp_path / "nowhere" if hidden and ranks.rank() else folder
                load_pretrained(model, Source(str(folder), None, seen))
                assert_same(gathered(model), expected[folder])
            tokenizer = AutoTokenizer.from_pretrained(folder) if (folder / "tokenizer.json").exists() else None
            save_result(model, tmp_path / folder.name, source=source_of(folder), processor=tokenizer)
            save_result(model, tmp_path / "sourceless" / folder.name, source=None)

    run_ranks(count, work)
    for folder in folders:
        assert_same(weights(tmp_path / folder.name), weights(folder))
        assert small_files(tmp_path / folder.name) == small_files(folder)
        reloaded = class_of(folder).from_pretrained(tmp_path / "sourceless" / folder.name)
        assert_same(reloaded.state_dict(), expected[folder])


def test_bin_files_and_tensors_on_rank_0(zoo, tmp_path):
    folder = shutil.copytree(zoo / "tied", tmp_path / "bin")
    torch.save(weights(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    expected = AutoModelForCausalLM.from_pretrained(zoo / "tied", dtype=torch.float32).state_dict()

    def work():
        model = empty(folder)
        load_pretrained(model, source_of(folder))
        assert_same(gathered(model), expected)
        save_result(model, tmp_path / "out", source=source_of(folder))

        model = empty(folder)
        state = dict(expected) if ranks.rank() == 0 else None
        load_from_rank0(model, state, skip=["model.norm.weight"])
        loaded = gathered(model)
        assert not state
        assert loaded["model.norm.weight"].isnan().all()
        assert_same(loaded | {"model.norm.weight": expected["model.norm.weight"]}, expected)

    run_ranks(2, work)
    assert_same(weights(tmp_path / "out"), weights(zoo / "tied"))


def test_bad_weights_are_named_on_every_rank(zoo, tmp_path):
    def broken(name, change, origin="untied"):
        return rewrite(shutil.copytree(zoo / origin, tmp_path / name), change)

    def without(part):
        return lambda state: {key: state[key] for key in state if part not in key}

    cases = {
        "no weights for model.norm.weight": broken("missing", without("model.norm")),
        r"lm_head.weight has shape \[3, 2\]": broken("shape", lambda s: s | {"lm_head.weight": torch.ones(3, 2)}),
        "different values": broken("tie", lambda s: s | {"lm_head.weight": torch.ones(259, 32).bfloat16()}, "tied"),
        "layers.0.mlp.experts.gate_up_proj": broken("expert", without("0.block_sparse_moe.experts.1.w1"), "mixtral"),
        "can't be read as safetensors": broken("cut", dict),
        "has no weights: found none": broken("none", dict),
    }
    file = tmp_path / "cut" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    (tmp_path / "none" / "model.safetensors").unlink()

    def work():
        for message, folder in cases.items():
            for seen in (folder, tmp_path / "nowhere" if ranks.rank() else folder):
                with pytest.raises(UserError, match=message):
                    load_pretrained(empty(folder), Source(str(folder), None, seen))

    run_ranks(2, work)


def test_an_adapter_goes_out_and_comes_back(zoo, tmp_path):
    folder = zoo / "tied"

    def wrap(model):
        config = LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head", "norm"])
        return get_peft_model(model, config)

    def work():
        model = empty(folder, wrap)
        load_pretrained(model, source_of(folder), skip=[name for name in model.state_dict() if "lora_" in name])
        head = gathered(model)["base_model.model.lm_head.modules_to_save.default.weight"]
        assert head.equal(weights(folder)["model.embed_tokens.weight"].float())
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().to_local().normal_()
        save_result(model, tmp_path, source=source_of(folder))

        again = empty(folder, wrap)
        load_pretrained(again, source_of(folder), skip=[name for name in model.state_dict() if "lora_" in name])
        load_adapter(again, tmp_path)
        assert_same(gathered(again), gathered(model))
        return gathered(model)

    trained = run_ranks(3, work)[0]
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same(PeftModel.from_pretrained(base, tmp_path).state_dict(), trained)
    assert not (tmp_path / "config.json").exists()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(folder)


def test_what_training_changed_is_written_over_an_older_result(zoo, tmp_path):
    folder = zoo / "tied"

    def work():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.resize_token_embeddings(260, mean_resizing=False)
        model.generation_config.eos_token_id = [258, 259]
        shard(model)
        tokenizer.chat_template = "{{ messages[0].content }}"
        exporter.FILE_BYTES = 20_000
        save_result(model, tmp_path / "template", source=source_of(folder), processor=tokenizer)
        save_result(model, tmp_path / "out", source=source_of(folder), processor=tokenizer)
        exporter.FILE_BYTES = 10**9
        tokenizer.add_tokens(["<new>"])
        save_result(model, tmp_path / "out", source=source_of(folder), processor=tokenizer, dtype=torch.float32)
        return gathered(model)

    trained = run_ranks(2, work)[0]
    assert [file.name for file in (tmp_path / "out").glob("*safetensors*")] == ["model.safetensors"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(model.state_dict(), trained)
    assert model.generation_config.eos_token_id == [258, 259]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("<new>") == 259

    assert len(list((tmp_path / "template").glob("model-*.safetensors"))) > 2
    in_parts = AutoModelForCausalLM.from_pretrained(tmp_path / "template").state_dict()
    assert_same(in_parts, {name: tensor.bfloat16() for name, tensor in trained.items()})
    before, after = small_files(folder), small_files(tmp_path / "template")
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"config.json", "generation_config.json", "chat_template.jinja"}
    assert json.loads(after["config.json"]) == json.loads(before["config.json"]) | {"vocab_size": 260}


@given(
    shape=st.lists(st.integers(0, 6), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    cuts=st.tuples(st.integers(0, 6), st.integers(0, 6)),
)
def test_our_files_are_safetensors(tmp_path_factory, shape, dtype, cuts):
    file = tmp_path_factory.mktemp("file") / "x.safetensors"
    state = {"odd": torch.ones(3, dtype=torch.uint8), "x": (torch.randn(shape) * 9).to(dtype)}
    written = stored.write_safetensors(file, {name: stored.held(value) for name, value in state.items()})
    assert written == {"size": file.stat().st_size, "xxh3_64": stored.checksum(file)}
    assert_same(load_file(file), state)
    read = stored.open_safetensors(file)[0]["x"]
    start, stop = sorted(min(cut, read.rows) for cut in cuts)
    assert read.read(start, stop).equal(torch.atleast_1d(state["x"])[start:stop])


def test_saving_spares_the_base_model_and_the_users_own_tokenizer(zoo, tmp_path):
    base = shutil.copytree(zoo / "untied", tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(base)
    save_result(model, tmp_path / "out", source=source_of(base))
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 260

    adapted = get_peft_model(model, LoraConfig(r=2))
    for source, out in ((base, base), (tmp_path / "out", tmp_path / "out")):
        save_result(adapted, out, source=source_of(source))
        assert {"config.json", "model.safetensors", "adapter_model.safetensors"} < set(os.listdir(out))
    save_result(adapted, tmp_path / "out", source=source_of(base))
    assert not {"config.json", "model.safetensors"} & set(os.listdir(tmp_path / "out"))


def test_new_pixel_limits_reach_older_readers(tmp_path):
    base = save_vision_model(tmp_path / "base")
    processor = transformers.AutoProcessor.from_pretrained(base)
    # As Qwen2-VL's own files have them.
    old = processor.image_processor.to_dict() | {"min_pixels": 3136, "max_pixels": 12845056}
    (base / "preprocessor_config.json").write_text(json.dumps({key: old[key] for key in old if key != "size"}))
    (base / "processor_config.json").unlink()
    processor = transformers.AutoProcessor.from_pretrained(base)
    model = class_of(base).from_pretrained(base)
    save_result(model, tmp_path / "out", source=source_of(base), processor=processor)
    assert small_files(tmp_path / "out") == small_files(base)

    make_codec(model.config, processor, DataConfig(max_pixels=50176))
    save_result(model, tmp_path / "out", source=source_of(base), processor=processor)
    assert json.loads((tmp_path / "out" / "preprocessor_config.json").read_text())["max_pixels"] == 50176
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").image_processor.size["longest_edge"] == 50176
    assert small_files(tmp_path / "out")["tokenizer_config.json"] == small_files(base)["tokenizer_config.json"]
