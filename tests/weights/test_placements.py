"""Loading, checkpoints, export, the optimizer and the norm on every kind of placement, against `full_tensor`."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from hf_fsdp2_trainer.checkpoint import state
from hf_fsdp2_trainer.checkpoint.format import RUN, STATE, TRAINER_STATE, Checkpoint
from hf_fsdp2_trainer.checkpoint.writer import CheckpointWriter, own_pieces
from hf_fsdp2_trainer.optim import LeanAdamW
from hf_fsdp2_trainer.parallel import gradients
from hf_fsdp2_trainer.parallel.layout import Layout
from hf_fsdp2_trainer.runtime.region import Region, local
from hf_fsdp2_trainer.weights.exporter import save_result
from hf_fsdp2_trainer.weights.load import Targets, load_from_rank0
from hf_fsdp2_trainer.weights.stored import held
from tests.ranks import run_ranks

SHAPES = {
    "wide": (9, 2048),
    "cut": (7, 768),
    "uneven": (7, 13),
    "short": (1, 3),
    "experts": (3, 6, 10),
    "bias": (5,),
    "scalar": (),
}
STRIDED = _StridedShard(0, split_factor=2)
PLACEMENTS = [
    (None, []),
    ((), [Replicate(), Shard(0)]),
    ((), [Shard(0), Shard(1)]),
    ((), [STRIDED, Shard(0)]),
    ((), [STRIDED, _StridedShard(1, split_factor=2)]),
    (("data",), [Shard(0)]),
    ((), [Shard(1), Shard(1)]),
    (("tensor",), [Shard(2)]),
]


def values(seed):
    draw = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=draw).bfloat16() for name, shape in SHAPES.items()}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same(ours, expected):
    assert ours.keys() == expected.keys()
    for name, tensor in ours.items():
        assert whole(tensor).equal(expected[name]), name


class Placed:
    def __init__(self, mesh, axes, placements):
        self.mesh, self.placements = None if axes is None else mesh[axes] if axes else mesh, placements
        self.model = nn.ParameterDict({name: self.place(each) for name, each in values(99).items()})
        self.weights = dict(self.model.named_parameters())
        self.optimizer = LeanAdamW(self.model.parameters(), lr=0.01, eight_bit=True, piece=3000)

    def place(self, tensor):
        if self.mesh is None:
            return tensor.clone()
        fitting = [each if getattr(each, "dim", 9) < tensor.ndim else Replicate() for each in self.placements]
        return distribute_tensor(tensor, self.mesh, fitting, src_data_rank=None)

    def step(self, seed):
        for name, grad in values(seed).items():
            self.weights[name].grad = self.place(grad)
        self.optimizer.step()


def test_every_placement_gives_the_numbers_of_whole_tensors(tmp_path):
    def work():
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        writer, layout = CheckpointWriter(60), Layout.of(torch.device("cpu"))
        reference, expected = Placed(mesh, None, []), []
        reference.model.load_state_dict(values(0))
        for seed in (1, 2):
            reference.step(seed)
            expected.append({name: whole(each).clone() for name, each in reference.weights.items()})
        norm = torch.cat([each.double().flatten() for each in values(1).values()]).norm().item()

        for number, placement in enumerate(PLACEMENTS):
            first, second = Placed(mesh, *placement), Placed(mesh, *PLACEMENTS[number - 1])
            load_from_rank0(first.model, values(0))
            assert_same(first.weights, values(0))
            first.step(1)
            assert_same(first.weights, expected[0])
            assert gradients.norm_and_loss(first.model, layout, torch.zeros(()))[0].item() == pytest.approx(norm)

            save_result(first.model, tmp_path / f"model-{number}", source=None)
            assert_same(load_file(tmp_path / f"model-{number}" / "model.safetensors"), expected[0])

            folder = tmp_path / f"checkpoint-{number}"
            moments, entries = state.optimizer_state(first.model, first.optimizer)
            files = dict.fromkeys((RUN, STATE, TRAINER_STATE), b"{}")
            writer.start(folder, own_pieces(first.weights | moments), files.copy, lambda: None, copy=number % 2)
            assert writer.wait() is None
            saved = Checkpoint(folder).tensors("")
            Targets(second.model).read_own_rows(saved)
            state.restore_optimizer(second.model, second.optimizer, entries, saved, saved)
            second.step(2)
            assert_same(second.weights, expected[1])

            by_torch = {name: each for name, each in values(98).items() if each.ndim}
            dcp.load(by_torch, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
            assert_same(by_torch, {name: expected[0][name] for name in by_torch})

        # What FSDP makes of tensor parallelism, with a norm that stays on the data axis.
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 6), nn.LayerNorm(6))
        before = {name: each.detach().clone() for name, each in block.named_parameters()}
        parallelize_module(block, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        for name, weight in fully_shard(block, mesh=mesh["data"]).named_parameters():
            assert held(before[name]).part(Region.of(weight)).equal(local(weight)), name
        assert Region.of(block[2].weight).replica == mesh.get_local_rank("tensor")

    run_ranks(4, work)
