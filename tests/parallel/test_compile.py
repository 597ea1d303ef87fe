"""`sharding.compile`: one graph for all blocks and all lengths, and the same numbers."""

import pytest
import torch
from peft import LoraConfig

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from tests import reference, tiny
from tests.ranks import run_ranks
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments


@pytest.mark.parametrize(
    ("checkpointing", "lora", "backend"),
    [
        ("full", False, "aot_eager"),
        ("selective", True, "aot_eager"),
        pytest.param("none", False, "aot_eager", marks=pytest.mark.slow),
        pytest.param("full", True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_blocks_compile_once(tmp_path, checkpointing, lora, backend):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=3)
    lora = LoraConfig(r=4, target_modules=LINEARS) if lora else None

    def work():
        FSDP2Trainer(
            str(folder),
            arguments(tmp_path, torch_compile_backend=backend),
            train_dataset=ROWS,
            data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=160),
            sharding=ShardingConfig(activation_checkpointing=checkpointing, compile=True),
            peft_config=lora,
        ).train()
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], counters["frames"]["total"], dict(counters["graph_break"])

    # Under LoRA the first block's input needs no gradient, which makes it a graph of its own.
    graphs = 2 if lora else 1
    assert run_ranks(2, work) == [(graphs, graphs, {})] * 2
    losses, norms, _ = reference.train(folder, ROWS, 6, RATE, lora=lora, eps=EPS)
    lines = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
