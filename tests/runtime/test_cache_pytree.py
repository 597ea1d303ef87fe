import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import SUPPORTED_NODES
from transformers import AutoModelForCausalLM, DynamicCache, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import Trainer, register_cache_pytree
from hf_fsdp2_trainer.runtime import devices
from tests import tiny
from tests.ranks import run_ranks

SCRIPT = """
import sys
from hf_fsdp2_trainer import *
from torch.utils._pytree import SUPPORTED_NODES
from transformers import DynamicCache, TrainingArguments

assert DynamicCache not in SUPPORTED_NODES
made = []
DynamicCache.__new__ = lambda *args, **kwargs: made.append(1)
args = TrainingArguments(sys.argv[2], max_steps=1, use_cpu=True, save_strategy="no")
Trainer(sys.argv[1], args, train_dataset=[{"text": "one two"}], data=DataConfig()).train()
Trainer(sys.argv[1], args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}]).train()
assert DynamicCache not in SUPPORTED_NODES and not made
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


def assert_exports(folder):
    model, ids = AutoModelForCausalLM.from_pretrained(folder), torch.arange(6)[None]
    exported = torch.export.export(model, (), {"input_ids": ids, "use_cache": True}, strict=False)
    ours, theirs = (run(input_ids=ids, use_cache=True).cache for run in (exported.module(), model))
    torch.testing.assert_close(ours.layers[1].keys, theirs.layers[1].keys)


def test_import_and_training_register_nothing_and_build_no_cache(llama, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, llama, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_export_works_once_registered(llama):
    def work():
        assert DynamicCache not in SUPPORTED_NODES
        register_cache_pytree()
        register_cache_pytree()
        assert_exports(llama)

    run_ranks(0, work)


@pytest.mark.parametrize(
    ("device", "switch", "during"),
    [("cpu", "auto", True), ("xpu", "auto", False), ("xpu", "on", True), ("cpu", "off", False)],
)
def test_the_device_rule_and_the_switch(llama, tmp_path, monkeypatch, device, switch, during):
    monkeypatch.setenv("HF_FSDP2_CACHE_PYTREE", switch)
    seen = []

    class Look(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(DynamicCache in SUPPORTED_NODES)

    def work():
        from transformers.integrations.executorch import register_dynamic_cache_export_support

        register_dynamic_cache_export_support()
        args = TrainingArguments(tmp_path, max_steps=1, save_strategy="no")
        trainer = Trainer(str(llama), args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}], callbacks=[Look()])
        monkeypatch.setattr(devices, "device_type", lambda: device)
        trainer.train()
        if device == "xpu" and not during:
            assert_exports(llama)
        return seen, DynamicCache in SUPPORTED_NODES

    assert run_ranks(0, work) == [([during], True)]


def test_an_unknown_switch_is_refused(monkeypatch):
    monkeypatch.setenv("HF_FSDP2_CACHE_PYTREE", "maybe")
    with pytest.raises(ValueError, match="auto, on or off"):
        register_cache_pytree()
