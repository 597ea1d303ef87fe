import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer.commands import export
from hf_fsdp2_trainer.runtime.errors import UserError
from tests.checkpoint.runs import result, run, write_recipe
from tests.ranks import run_ranks
from tests.tiny import save_model
from tests.tiny_vision import save_vision_model
from tests.weights.sharded import assert_same, class_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(3, 40)[None]


def assert_merged_as_by_peft(merged, adapter, base):
    theirs = PeftModel.from_pretrained(base, adapter).merge_and_unload().eval()
    ours, report = type(theirs).from_pretrained(merged, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same(ours.state_dict(), theirs.state_dict())
    assert ours(TOKENS).logits.equal(theirs(TOKENS).logits)


def gpt2(folder):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def tied(folder):
    save_model(folder, tie_word_embeddings=True)


def experts(folder):
    save_model(folder, "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)


CASES = {
    "bf16": (lambda folder: save_model(folder, dtype=torch.bfloat16), {"target_modules": "all-linear"}),
    "dora and patterns": (save_model, {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 3}}),
    "biases": (lambda folder: save_model(folder, "qwen2"), {"bias": "all", "lora_bias": True}),
    "both ends": (save_model, {"target_modules": ["embed_tokens", "lm_head"]}),
    "head trained apart": (tied, {"modules_to_save": ["lm_head"]}),
    "head trained tied": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": (tied, {"trainable_token_indices": [4, 5]}),
    "conv1d": (gpt2, {}),
    "experts": (
        experts,
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "qwen2_vl": (save_vision_model, {"target_modules": ["q_proj", "qkv"]}),
}


def save_adapter(model, folder, **settings):
    model = get_peft_model(model, LoraConfig(r=2, **settings))
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_merging_gives_what_peft_gives(tmp_path, case):
    write, settings = CASES[case]
    write(base := tmp_path / "base")
    save_adapter(class_of(base).from_pretrained(base), tmp_path / "adapter", **settings)
    assert export.run(tmp_path / "adapter", tmp_path / "out", merge=True) == 0
    assert_merged_as_by_peft(tmp_path / "out", tmp_path / "adapter", class_of(base).from_pretrained(base))
    if case != "head trained apart":
        assert result(tmp_path / "out").keys() == result(base).keys()
        assert (tmp_path / "out" / "config.json").read_bytes() == (base / "config.json").read_bytes()


def test_merging_with_more_tokens_or_another_head(tmp_path):
    base = save_model(tmp_path / "base")

    def resized():
        model = AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(264, mean_resizing=False)
        return model

    def classifier():
        return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)

    for build, settings in ((resized, {}), (classifier, {"task_type": "SEQ_CLS"})):
        save_adapter(build(), adapter := tmp_path / build.__name__, **settings)
        export.run(adapter, tmp_path / "out", merge=True)
        assert_merged_as_by_peft(tmp_path / "out", adapter, build())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    recipe = write_recipe(root, dtype=torch.bfloat16, tie_word_embeddings=True, hidden_size=64)
    cases = {
        "full": [],
        "frozen": ["model.freeze=[embeddings]"],
        "lora": ["lora.r=2", "lora.modules_to_save=[norm]"],
        "nf4": ["lora.r=2", "sharding.quantize=nf4"],
    }
    run_ranks(3, lambda: [run(recipe, root / name, "training.max_steps=3", *more) for name, more in cases.items()])
    return root


@pytest.mark.parametrize("name", ["full", "frozen", "lora", "nf4"])
def test_the_last_checkpoint_exports_to_the_runs_own_result(trained, tmp_path, name):
    export.run(trained / name / "checkpoint-3", tmp_path)
    for file in tmp_path.iterdir():
        assert file.read_bytes() == (trained / name / file.name).read_bytes(), file.name
    assert {"tokenizer.json", "chat_template.jinja"} < {file.name for file in tmp_path.iterdir()}


@pytest.mark.parametrize("name", ["lora", "nf4"])
def test_a_checkpoint_and_its_adapter_merge_alike(trained, tmp_path, name):
    for source, dtype in ((trained / name, None), (trained / name / "checkpoint-3", "float32")):
        export.run(source, tmp_path, merge=True, dtype=dtype)
        base = AutoModelForCausalLM.from_pretrained(trained / "base", dtype=dtype or "auto")
        assert_merged_as_by_peft(tmp_path, trained / name, base)


def test_a_full_checkpoint_needs_no_base_model(trained, tmp_path):
    (trained / "base").rename(trained / "away")
    try:
        export.run(trained / "full" / "checkpoint-3", tmp_path / "out")
        with pytest.raises(UserError, match="base"):
            export.run(trained / "frozen" / "checkpoint-3", tmp_path / "other")
    finally:
        (trained / "away").rename(trained / "base")
    assert_same(result(tmp_path / "out"), result(trained / "full"))


def test_bad_exports_are_refused(trained, tmp_path):
    last, out = trained / "full" / "checkpoint-3", tmp_path / "out"
    cut = shutil.copytree(last, tmp_path / "checkpoint-3")
    (cut / "shard-00002.safetensors").unlink()
    stranger = shutil.copytree(trained / "lora", tmp_path / "stranger")
    settings = json.loads((stranger / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(save_model(tmp_path / "narrow"))
    (stranger / "adapter_config.json").write_text(json.dumps(settings))
    (tmp_path / "file").touch()
    cases = {
        "no folder": (tmp_path / "nothing", out),
        "Its newest checkpoint is .*checkpoint-3": (trained / "full", out),
        "shard-00002.safetensors is missing": (cut, out),
        "nothing to merge": (last, out, True),
        "--dtype: int4": (last, out, False, "int4"),
        "would replace": (last, trained / "base"),
        "a run's output folder": (last, trained / "lora"),
        "is a file": (last, tmp_path / "file"),
        "has shape": (stranger, out, True),
    }
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            export.run(*arguments)
    assert not out.exists()
