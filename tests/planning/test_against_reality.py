"""The planned peak against the peak that an allocator really reached."""

import shutil
import sys

import pytest
import torch

from hf_fsdp2_trainer import FSDP2Trainer
from hf_fsdp2_trainer.planning.job import Job
from tests.planning.reality import CASES, compare, planned, write_recipe
from tests.ranks import run_ranks


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="the counter needs glibc and cc")
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([CASES[1], CASES[8], CASES[13]], id="three"),
        pytest.param(CASES, id="all", marks=pytest.mark.slow),
    ],
)
def test_within_five_percent_on_cpu(cases):
    errors = {str(case): plan / real - 1 for case, (plan, real) in compare(cases).items()}
    assert max(map(abs, errors.values())) < 0.05, errors


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in CASES if case.precision != "fp32"], ids=str)
def test_within_five_percent_on_cuda(tmp_path, case):
    [gpus] = run_ranks(0, torch.cuda.device_count, gpu=True)
    if gpus < case.ranks:
        pytest.skip(f"needs {case.ranks} GPUs")
    recipe = write_recipe(tmp_path, case, scale=16)  # so that cuBLAS's workspaces are a small part

    def work():
        FSDP2Trainer.from_recipe(recipe).train()
        return torch.cuda.max_memory_allocated()

    assert planned(recipe, gpu=True) == pytest.approx(max(run_ranks(case.ranks, work, gpu=True)), rel=0.05)


def test_a_scaled_model_has_more_heads_of_the_same_width(tmp_path):
    config = Job.of(write_recipe(tmp_path, CASES[0], scale=2)).config
    assert (config.num_attention_heads, config.head_dim) == (8, 32)
