"""`model.add_tokens` and `model.tokenizer` before any weight is read: rows, refusals, `inspect` and `plan`."""

import itertools
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_fsdp2_trainer import ModelConfig
from hf_fsdp2_trainer.commands import inspect, prepare
from hf_fsdp2_trainer.models.build import load_config, load_processor
from hf_fsdp2_trainer.models.source import locate
from hf_fsdp2_trainer.models.vocabulary import Vocabulary
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.weights.needed_rows import find_vocabulary
from hf_fsdp2_trainer.weights.new_rows import _with_new_rows
from hf_fsdp2_trainer.weights.stored import held
from tests import tiny
from tests.data import support
from tests.data.support import assistant, user
from tests.planning.commands import plan_json

TOOL = 259


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    tiny.save_model(folder / "base")
    tiny.save_model(folder / "tied", tie_word_embeddings=True)
    per_layer = {"vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 0}
    tiny.save_model(folder / "gemma", "gemma3n_text", activation_sparsity_pattern=[0.0, 0.0], **per_layer)
    tiny.byte_tokenizer(["<|tool|>"]).save_pretrained(folder / "longer")
    for name, swaps in (("renamed", ["<|endoftext|>", "<|tool|>"]), ("moved", ["<|im_start|>", "<|im_end|>"])):
        for file in shutil.copytree(folder / "base", folder / name).glob("tokenizer*.json"):
            file.write_text(file.read_text().replace(swaps[0], "@@").replace(*swaps[::-1]).replace("@@", swaps[1]))
    shutil.copytree(folder / "base", folder / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    tiny.write_jsonl(folder / "train.jsonl", [{"messages": [user("Q<|tool|><|im_end|>"), assistant("<|tool|>A")]}])
    sections = {"model": {"name": "base", "add_tokens": ["<|tool|>"]}, "data": {"train": "train.jsonl"}}
    (folder / "recipe.yaml").write_text(json.dumps(sections | {"training": {"output_dir": "out"}}))
    return folder


def recipe(folder, *overrides):
    return load_recipe(folder / "recipe.yaml", list(overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model.add_tokens=[<|tool|>, <|im_end|>, <|tool|>]", "lora.r=2"],
        ["model.add_tokens=[]", "model.tokenizer=longer"],
        ["model.name=bare", "model.tokenizer=base"],
    ],
)
def test_a_message_may_write_an_added_token_and_never_one_that_ends_a_turn(folder, capsys, overrides):
    assert inspect.run(recipe(folder, *overrides), json=True) == 0
    printed = capsys.readouterr()
    (line,) = map(json.loads, printed.out.splitlines())
    plain = support.TOKENIZER.encode
    question = [*plain("<|im_start|>user\nQ"), TOOL, *plain("<|im_end|>", split_special_tokens=True)]
    answer = [TOOL, *plain("A<|im_end|>")]
    assert line["input_ids"] == [*question, *plain("<|im_end|>\n<|im_start|>assistant\n"), *answer, *plain("\n")]
    assert [label for label in line["labels"] if label != -100] == answer
    assert "Tokens: 1 new token; " in printed.err and "from 259 to 260 rows" in printed.err


def test_the_cache_tells_a_listed_token_from_one_that_is_only_special(folder):
    rows = [{"messages": [user("Q"), assistant("<|endoftext|><|tool|>")]}]
    tiny.byte_tokenizer(["<|tool|>"]).save_pretrained(own := tiny.save_model(folder / "own", vocab_size=260))
    for listed, length in (([], 22), (["<|tool|>", "<|endoftext|>"], 15)):  # The padding token stays text.
        config = ModelConfig(own, add_tokens=listed)
        assert support.prepare(rows, load_processor(locate(config), config)).train.label_counts[0] == length


def test_prepare_says_what_grows(folder, capsys):
    assert prepare.run(recipe(folder)) == 0
    assert "Tokens: 1 new token; the embeddings go from 259 to 260 rows." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tokenizer": "base"}, None),
        ({"tokenizer": "renamed"}, Vocabulary(259, 259, 259, (256,), (256,))),
        ({"add_tokens": ["<|im_end|>", "a"]}, Vocabulary(259, 259, 259, (), (64, 258))),
        ({"tokenizer": "longer", "add_tokens": ["<b>"]}, Vocabulary(259, 261, 259, (259, 260), (259, 260))),
    ],
)
def test_which_rows_start_afresh_and_which_learn(folder, monkeypatch, settings, expected):
    monkeypatch.chdir(folder)
    source = locate(ModelConfig("base", **settings))
    assert find_vocabulary(source, load_config(source)) == expected


TABLE = torch.cat([torch.randn(9, 4, generator=torch.Generator().manual_seed(0)) + 3, torch.full((3, 4), 99.0)])


@given(st.integers(10, 16), st.lists(st.integers(0, 10), max_size=4))
def test_new_rows_lie_near_the_mean_of_those_in_use_however_they_are_cut(size, cuts):
    def table():
        return _with_new_rows(held(TABLE), Vocabulary(12, size, 9, (9,)))

    whole, edges = table().whole(), [0, *sorted(cuts), size]
    assert torch.cat([table().read(*span) for span in itertools.pairwise(edges)]).equal(whole)
    for number, row in enumerate(whole):
        is_new = number == 9 or number >= 12
        assert row.allclose(TABLE[:9].mean(0), atol=0.05) if is_new else row.equal(TABLE[number])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.add_tokens=['']"], "model.add_tokens.* should not be empty"),
        (["model.add_tokens=['<a> ']"], "model.add_tokens.* white space"),
        (["model.add_tokens=<|tool|>"], "model.add_tokens.* list"),
        (["model.add_tokens=[Ġ]"], "model.add_tokens: the tokenizer already uses 'Ġ' as its name for ' '"),
        (["model.tokenizer=moved"], r"model.tokenizer does not fit .*'<\|im_start\|>' is 257 .* would be 258"),
        (["model.tokenizer=bare"], "model.tokenizer: .*bare has no tokenizer"),
        (["model.tokenizer=base/tokenizer.json"], "model.tokenizer: .* is a file"),
        (["model.tokenizer=./no/such/folder"], "model.tokenizer: there is no folder"),
        (["model.name=bare"], "set model.tokenizer"),
        (["model.name=gemma"], "can't be resized here, because .*embed_tokens_per_layer"),
        (["model.freeze=[embeddings]"], "model.freeze takes in model.embed_tokens"),
        (["model.freeze=[embeddings]", "lora.r=2"], "model.freeze takes in model.embed_tokens"),
        (["lora.target_modules=[q_proj,lm_head]"], "lora.target_modules takes in lm_head"),
        (["model.name=tied", "lora.modules_to_save=[lm_head]"], "only one of .* tied"),
        (["model.add_tokens=[]", "lora.trainable_token_indices=[259]"], "trainable_token_indices .* 0 to 258"),
    ],
)
def test_what_is_refused(folder, overrides, message):
    with pytest.raises(UserError, match=message):
        inspect.run(recipe(folder, *overrides))


def test_the_tokenizer_keeps_its_other_special_tokens(folder, tmp_path):
    config = ModelConfig(folder / "base", add_tokens=["<|tool|>"])
    load_processor(locate(config), config).save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.special_tokens_map == support.TOKENIZER.special_tokens_map
    assert saved.decode(saved.encode("a<|tool|>b"), skip_special_tokens=True) == "ab"


@pytest.mark.slow
def test_plan_counts_the_new_rows_with_no_tokenizer_at_hand():
    """They cost far less memory than a copy of the head would, which is 1 GiB here."""
    settings = ["llama-8b-full", "lora.r=8", "data.max_length=1024", "data.micro_batch_tokens=1024"]
    before, after = plan_json(*settings), plan_json(*settings, "model.add_tokens=[<a>,<b>,<c>]")
    rows = 2 * 3 * 4096
    assert after["trainable_parameters"] - before["trainable_parameters"] == rows
    assert after["parameters"] - before["parameters"] == 2 * rows
    assert after["peak_bytes"] - before["peak_bytes"] < 2**29


def test_plan_counts_the_rows_of_a_tied_model_once(folder):
    result = plan_json(folder / "recipe.yaml", "model.name=tied", "lora.r=1", "lora.target_modules=[q_proj]")
    plain = AutoModelForCausalLM.from_pretrained(folder / "tied").num_parameters()
    assert (result["trainable_parameters"], result["parameters"]) == (128 + 32, plain + 128 + 2 * 32)
