"""The way that GPU ranks are started, tried on CPU."""

import os
import sys

import pytest
import torch
from peft import LoraConfig

from hf_fsdp2_trainer.runtime import ranks
from tests import tiny
from tests.checkpoint import test_resume
from tests.models import test_nf4
from tests.ranks import Ranks
from tests.trainer.test_gpu import trainer_for


@pytest.fixture(autouse=True)
def _on_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def test_gpu_ranks_are_new_processes_that_run_a_tests_closure(tmp_path, monkeypatch, capfd):
    folder, lora, weight = tiny.save_model(tmp_path / "model"), LoraConfig(r=4), torch.ones(2)
    monkeypatch.setattr(sys, "only_in_the_parent", True, raising=False)
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    monkeypatch.chdir(tmp_path)

    def work():
        assert not hasattr(sys, "only_in_the_parent")
        steps = trainer_for(folder, "out", lora).train().global_step
        print(f"rank {ranks.rank()} says {os.environ['SET_BY_THE_TEST']}")
        with pytest.raises(AssertionError, match="assert 2 == 3"):
            assert len(weight) == 3
        return weight * ranks.rank() + steps

    steps = Ranks(2, work, gpu=True).results()
    lines = tiny.read_jsonl(tmp_path / "out" / "metrics.jsonl")
    assert [each.tolist() for each in steps] == [[len(lines)] * 2, [len(lines) + 1] * 2]
    assert "rank 1 says yes" in capfd.readouterr().out


@pytest.mark.slow
def test_gpu_tests_that_name_no_device_pass_on_cpu(tmp_path):
    test_resume.test_resume_on_gpus(tmp_path / "resume", [])
    test_nf4.test_gathered_weights_are_the_packed_ones_bit_for_bit(tmp_path / "nf4", gpu=True)
