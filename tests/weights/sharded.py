"""Models sharded with plain `fully_shard`, to test loading and export apart from the trainer."""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from hf_fsdp2_trainer.models.source import Source


def source_of(folder):
    return Source(str(folder), None, folder)


def class_of(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def shard(model, replicas=1, offload=False):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if replicas == 1:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    else:
        shape = (replicas, dist.get_world_size() // replicas)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    policy = CPUOffloadPolicy(pin_memory=False) if offload else OffloadPolicy()
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh, offload_policy=policy)
    return fully_shard(model, mesh=mesh, offload_policy=policy)


def empty(folder, wrap=lambda model: model, **layout):
    """The folder's model, sharded, with NaN for weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = class_of(folder)._from_config(config, dtype=torch.float32)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model = shard(wrap(model), **layout)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor)
        parameter.detach().fill_(torch.nan)
    return model


def gathered(model):
    state = model.state_dict()
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert ours[name].dtype == theirs[name].dtype, name
        assert ours[name].equal(theirs[name]), name
