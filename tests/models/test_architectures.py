"""Every causal architecture is packed, unpacked or refused, as docs/models.md says. None crashes and none is wrong."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.models.llama.modeling_llama import LlamaMLP

from hf_fsdp2_trainer.models.packable import PACKED_TYPES, why_not_packable
from tests import architectures, sweep
from tests.docs.pages import ROOT
from tests.ranks import run_ranks

USUAL = [
    *("bloom", "deepseek_v3", "gemma2", "gemma4_text", "gpt_oss", "lfm2", "llama4_text", "nemotron_h", "qwen2_moe"),
    *("qwen3_5_text", "qwen3_next", "inkling_text"),
]
OTHERS = [name for name in architectures.ALL if name not in USUAL]
PARTS = [OTHERS[start : start + 25] for start in range(0, len(OTHERS), 25)]


def documented():
    table = (ROOT / "docs" / "models.md").read_text().split("<!-- architectures:start -->")[1]
    rows = [row.split("|")[1:-1] for row in table.split("<!--")[0].splitlines() if "`" in row]
    return {name: row[0].strip() for row in rows for name in re.findall("`(.+?)`", row[-1])}


@pytest.mark.parametrize(
    "names", [USUAL, *(pytest.param(part, marks=pytest.mark.slow) for part in PARTS)], ids=lambda n: f"{n[0]}-{n[-1]}"
)
def test_loss_and_gradients_on_two_ranks(tmp_path, names):
    outcomes, listed = sweep.sweep(names, tmp_path), documented()
    assert {name: each for name, each in outcomes.items() if each.status not in sweep.SOUND} == {}
    built = {name: each.status for name, each in outcomes.items() if "not built" not in (each.status, listed[name])}
    assert built == {name: listed[name] for name in built}


def test_no_type_is_packed_that_the_sweep_has_not_shown():
    listed = documented()
    assert sorted(listed) == architectures.ALL
    configs = [architectures.tiny_config(name) for name, status in listed.items() if status == "packed"]
    assert {each.model_type for config in configs for each in (config, config.get_text_config())} == PACKED_TYPES
    assert len(configs) >= 120


class RunningSum(LlamaMLP):
    def forward(self, hidden):
        return super().forward(hidden.cumsum(1))


def test_what_has_not_been_shown_is_not_packed():
    def why(name, **changes):
        return why_not_packable(architectures.tiny_model(name, **changes))

    assert "ALiBi" in why("falcon", alibi=True)
    assert "not causal" in why("bert", is_decoder=False)
    assert "not causal" in why("gemma3_text", use_bidirectional_attention=True)
    assert "not causal" in why("llama", is_causal=False)
    assert "dropout" in why("gpt_oss", attention_dropout=0.1)
    assert "dropout" in why("gemma2", attention_dropout=0.1)
    assert "indexer" in why("minimax_m3_vl_text", layer_types=["indexed_attention"] * 2)
    assert "not been shown" in why("roberta")
    model = architectures.tiny_model("llama")
    assert why_not_packable(get_peft_model(model, LoraConfig(target_modules="all-linear"))) is None
    model.model.layers[1].mlp = RunningSum(model.config)
    assert "RunningSum is not from transformers" in why_not_packable(model)


COMPILED = {"compile": True, "args": {"torch_compile_backend": "aot_eager"}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"context_parallel": 2}),
        ("qwen3_5_text", {"activation_checkpointing": "selective"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("qwen3_5_text", COMPILED),
                ("gemma2", COMPILED),
                ("granite_swa", COMPILED | {"context_parallel": 2}),
                ("gemma2", {"context_parallel": 2, "activation_checkpointing": "selective"}),
                ("gpt_oss", {"activation_checkpointing": "selective"}),
                ("qwen3_next", {"activation_checkpointing": "none"}),
                ("qwen3_5_text", {"activation_offload": True, "mlp_chunk_tokens": 32}),
                ("lfm2", COMPILED | {"activation_checkpointing": "selective"}),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_beside_other_options(tmp_path, name, options):
    folder = architectures.save(tmp_path / name, name)
    expected = sweep.stock_step(folder)

    def work():
        counters = torch._dynamo.utils.counters
        return sweep.compare(folder, expected, **options), counters["stats"]["unique_graphs"], counters["graph_break"]

    for outcome, graphs, breaks in run_ranks(2, work):
        assert outcome.status == "packed", outcome
        assert (bool(graphs), breaks) == ("compile" in options, {})
