"""What a rank does at a save and a resume must not grow with the other ranks."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from hf_fsdp2_trainer.checkpoint import shard_index
from hf_fsdp2_trainer.checkpoint.format import RUN, STATE, TRAINER_STATE, Checkpoint
from hf_fsdp2_trainer.checkpoint.writer import CheckpointWriter, own_pieces
from hf_fsdp2_trainer.runtime import devices, ranks
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from hf_fsdp2_trainer.runtime.region import Region, local
from tests.ranks import run_ranks

RANKS = 8


def sockets():
    return sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections())


def test_a_rank_opens_few_sockets_and_few_files(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_MANY_RANKS", RANKS)
    opened, own_open = [], shard_index.open_safetensors
    monkeypatch.setattr(shard_index, "open_safetensors", lambda path: (opened.append(path.name), own_open(path))[1])

    def fail_on(*some):
        if ranks.rank() in some:
            raise UserError(f"rank {ranks.rank()}")

    def work():
        devices.start()
        assert os.environ["TORCH_GLOO_LAZY_INIT"] == "1"
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        whole = {f"weight-{n}": torch.arange(48.0).view(16, 3) + n for n in range(20)}
        tensors = {name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for name, each in whole.items()}
        tensors |= {f"step-{n}": torch.tensor(n) for n in range(20)}
        writer, files = CheckpointWriter(60), dict.fromkeys((RUN, STATE, TRAINER_STATE), b"{}")
        writer.start(tmp_path, own_pieces(tensors), files.copy, lambda: None, copy=False)
        assert writer.wait() is None
        (checkpoint := Checkpoint(tmp_path)).verify()
        saved = checkpoint.tensors("")
        assert all(saved[name].part(Region.of(each)).equal(local(each)) for name, each in tensors.items())
        read, count = sorted(opened), sockets()
        assert all(saved[name].whole().equal(each) for name, each in whole.items())

        assert ranks.on_main(ranks.rank) == 0
        with pytest.raises(UserError, match=f"rank {6 if ranks.rank() == 6 else 3}"):
            ranks.together(lambda: fail_on(3, 6))
        return read, count

    for rank, (read, count) in enumerate(run_ranks(RANKS, work)):
        assert read == sorted({shard_index.shard_name(each, 0) for each in (0, rank)})
        assert rank == 0 or count < 2 * (RANKS - 1)  # all pairs of three groups would be 21


def groups(count, tensors, missing=()):
    def region(rank):
        return Region(((range(2 * rank, 2 * rank + 2),), (range(8),)), (count, 1), 0, 1)

    def of(rank):
        names = [f"layers.{n}.weight" for n in range(tensors) if (rank, n) not in missing]
        return shard_index.groups_of(dict.fromkeys(names, ((2 * count, 8), torch.float32, region(rank))), rank)

    return [group for rank in range(count) for group in of(rank)]


def test_the_index_grows_with_ranks_plus_tensors_and_not_with_their_product():
    assert len(shard_index.merged(groups(1024, 100))) < 60 * 1024 + 30 * 100


def test_a_tensor_that_one_rank_lacks_is_refused():
    with pytest.raises(Failure, match=r"disagree on layers\.1\.weight: they hold 48 of its 64"):
        shard_index.merged(groups(4, 3, missing=[(2, 1)]))
