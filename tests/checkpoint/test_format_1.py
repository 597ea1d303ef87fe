"""Every release must resume from, and export, the checkpoints in format_1/. Never write them again.

Each is step 2 of a six-step run on two ranks. `NAME.jsonl` is that run's metrics.
"""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer.commands import export
from tests.checkpoint.runs import At, metrics, run
from tests.ranks import run_ranks
from tests.tiny import read_jsonl

FIXTURE = Path(__file__).parent / "format_1"
RUNS = {"full": [], "lora": ["lora.r=2", "lora.lora_alpha=4", "lora.target_modules=[q_proj,v_proj]"]}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "format_1"))


def test_format_1_resumes(here):
    not_again = [At(2, pytest.fail)]
    run_ranks(1, lambda: [run("recipe.yaml", name, *RUNS[name], callbacks=not_again) for name in RUNS])
    for name in RUNS:
        expected = read_jsonl(FIXTURE / f"{name}.jsonl")
        for ours, theirs in zip(metrics(Path(name)), expected, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_format_1_exports(here, name):
    export.run(f"{name}/checkpoint-2", "out", merge=name == "lora")
    trained, base = (AutoModelForCausalLM.from_pretrained(each).model.layers[0].self_attn for each in ("out", "base"))
    assert 0 < (trained.q_proj.weight - base.q_proj.weight).abs().max() < 0.1
    assert trained.k_proj.weight.equal(base.k_proj.weight) == (name == "lora")
