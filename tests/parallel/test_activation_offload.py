"""Offloaded activations leave the device, and change no gradient."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_fsdp2_trainer.parallel import activation_offload
from hf_fsdp2_trainer.parallel.activation_offload import offloading
from tests.parallel import test_tensor
from tests.ranks import run_ranks


def run(device, recompute, offload):
    """The gradients, and how many blocks' inputs are still alive after the forward pass."""
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Linear(256, 512) for _ in range(8)).to(device)

    def block(linear, hidden):
        gate, value = linear(hidden).chunk(2, -1)  # two strided views of one storage
        return hidden + gate.tanh() * value

    hidden, inputs = torch.randn(512, 256, device=device), []
    with offloading() if offload else torch.enable_grad():
        for linear in blocks:
            inputs.append(weakref.ref(hidden.untyped_storage()))
            hidden = checkpoint(block, linear, hidden, use_reentrant=False) if recompute else block(linear, hidden)
    alive = sum(storage() is not None for storage in inputs)
    hidden.square().mean().backward()
    return [param.grad.cpu() for param in blocks.parameters()], alive


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_same_gradients_and_nothing_kept(device, recompute):
    def work():
        return [run(device, recompute, offload) for offload in (False, True)]

    [[(expected, kept), (gradients, kept_offloaded)]] = run_ranks(0, work, gpu=device == "cuda")
    assert (kept, kept_offloaded) == (8, 0)
    assert all(ours.equal(theirs) for ours, theirs in zip(gradients, expected, strict=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": "none"},
        pytest.param({"compile": True, "training": {"torch_compile_backend": "aot_eager"}}, marks=pytest.mark.slow),
    ],
    ids=["eager", "compiled"],
)
def test_a_ranks_part_of_a_split_weight_stays(tmp_path, monkeypatch, settings):
    """FSDP frees it after the block. On a GPU, a copy that is still on its way would read what comes in its place."""
    folder, moved = test_tensor.save(tmp_path, hidden_size=64, intermediate_size=2 * 101), []
    monkeypatch.setattr(activation_offload, "_SMALLEST", 1)
    monkeypatch.setattr(activation_offload, "host_buffer", lambda like: moved.append(len(like)) or like.clone())

    def work():
        test_tensor.check(folder, tensor_parallel=2, activation_offload=True, **settings)
        return bool(moved), moved.count(64 * 101)

    assert run_ranks(2, work) == [(True, 0)] * 2
