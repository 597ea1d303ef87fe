"""What a step that is not logged waits for: values read back from the device, and collectives on the host."""

import contextlib
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback, TrainingArguments

import hf_fsdp2_trainer
from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.optim import adamw
from hf_fsdp2_trainer.runtime import ranks
from tests import tiny, tiny_vision
from tests.ranks import run_ranks

SOURCE = Path(hf_fsdp2_trainer.__file__).parent
aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten._unique2}
# A CPU rank has one kind of memory. On a GPU, the tensors that these read are on the host.
ON_THE_HOST = (
    "data/",
    "runtime/ranks.py",
    "trainer/meter.py:count_batch",
    "step/head.py:labelled",
    "step/routing.py:of",
    "step/pieces.py:piece",
)
ON_THE_HOST_LINES = (".on_host", "pairwise(bounds.tolist())", '["step"]')


class Reads(TorchDispatchMode):
    """Notes each operation whose result on a GPU the host would wait for."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is aten.index.Tensor and any(getattr(each, "dtype", None) == torch.bool for each in args[1])
        if masked or func.overloadpacket in READS:
            self.note()
        return func(*args, **(kwargs or {}))


class Counting(TrainerCallback):
    """Counts all that happens from the start of the second step to the start of the third."""

    def __init__(self):
        self.reads, self.collectives, self.watching = Counter(), 0, contextlib.ExitStack()

    def on_step_begin(self, args, state, control, **_):
        self.watching.close()
        if state.global_step == 1:
            self.watch()

    def watch(self):
        group, tolist = ranks.host_group, torch.Tensor.tolist

        def host_group():
            self.collectives += 1
            return group()

        self.watching.enter_context(mock.patch.object(ranks, "host_group", host_group))
        self.watching.enter_context(mock.patch.object(torch.Tensor, "tolist", lambda x: (self.note(), tolist(x))[1]))
        self.watching.enter_context(Reads(self.note))

    def note(self):
        for frame in reversed(traceback.extract_stack()):
            if frame.name == "__torch_function__":
                continue
            if frame.filename.endswith("torch/optim/adam.py"):
                return  # its count of steps, which is on the host unless the kernel is fused
            if frame.filename.startswith(str(SOURCE)):
                place = f"{Path(frame.filename).relative_to(SOURCE)}:{frame.name}"
                if not (place.startswith(ON_THE_HOST) or any(each in frame.line for each in ON_THE_HOST_LINES)):
                    self.reads[place] += 1
                return
            if "/transformers/" in frame.filename:
                self.reads[f"transformers:{frame.name}"] += 1
                return


class CountingOnGpu(Counting):
    def watch(self):
        torch.cuda.set_sync_debug_mode("warn")
        self.watching.callback(torch.cuda.set_sync_debug_mode, "default")
        self.warned = self.watching.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")


def counted(folder, out, counting, optim="adamw_torch_fused", **options):
    quiet = {"logging_strategy": "no", "save_strategy": "no", "logging_nan_inf_filter": False, "disable_tqdm": True}
    quiet |= {} if "data" in options else {"per_device_train_batch_size": 2}
    args = TrainingArguments(out, max_steps=3, optim=optim, **quiet)
    FSDP2Trainer(str(folder), args, callbacks=[counting], **options).train()
    return counting


def test_one_read_and_one_collective(tmp_path):
    text = tiny.save_model(tmp_path / "text", head_dim=16)
    vision = tiny_vision.save_vision_model(tmp_path / "vision", "smolvlm")
    tiny_vision.picture().save(tmp_path / "a.png")
    pictures = [tiny_vision.row(("image", str(tmp_path / "a.png")), f"What is {n}?") for n in range(12)]
    pairs = [{"prompt": f"What is {n}?", "chosen": "a fox", "rejected": "a hill"} for n in range(12)]
    tokens = [{"input_ids": [n, 2, 3], "labels": [-100, 2, 3]} for n in range(12)]
    data = {"data": DataConfig(batch_size=4, micro_batch_tokens=120), "train_dataset": tiny.chats(12)}
    lean = {"sharding": ShardingConfig(precision="bf16"), "optim": "adamw_torch_8bit"}
    experts = tiny.save_model(tmp_path / "experts", "mixtral", num_local_experts=4, output_router_logits=True)
    cases = {
        "packed": (text, data),
        "lean experts": (experts, data | lean),
        "tensor fp8": (text, data | {"sharding": ShardingConfig(tensor_parallel=2, fp8=True)}),
        "dpo": (text, data | {"train_dataset": pairs, "objective": "dpo", "peft_config": LoraConfig(r=2)}),
        "images": (vision, {"data": DataConfig(batch_size=4), "train_dataset": pictures}),
        "collated": (text, {"train_dataset": tokens}),
    }

    def work():
        found = {name: counted(folder, tmp_path / name, Counting(), **own) for name, (folder, own) in cases.items()}
        # The code around the compiled update. The kernel itself is one graph, which could not hold a read.
        with mock.patch.object(adamw.LeanAdamW, "why_eager", None), mock.patch.object(adamw, "fused_update") as kernel:
            found["fused update"] = counted(text, tmp_path / "fused", Counting(), **data, **lean)
        assert kernel.called
        return {name: (dict(each.reads), each.collectives) for name, each in found.items()}

    for found in run_ranks(2, work):
        for name, (reads, collectives) in found.items():
            # A model's own code counts its image tokens, and looks at masks that our attention does not make.
            theirs = {place for place in reads if place.startswith("transformers:") and name in ("images", "collated")}
            ours = {place: count for place, count in reads.items() if place not in theirs}
            assert (ours, collectives) == ({"trainer/gradient_check.py:checked_norm": 1}, 1), (name, reads)


@pytest.mark.gpu
def test_one_wait_for_a_gpu(tmp_path):
    folder = tiny.save_model(tmp_path / "model", head_dim=64)

    def work():
        data = DataConfig(batch_size=4, micro_batch_tokens=120)
        counting = counted(folder, tmp_path / "out", CountingOnGpu(), data=data, train_dataset=tiny.chats(12))
        return [Path(each.filename).name for each in counting.warned if "synchroniz" in str(each.message)]

    for waits in run_ranks(min(torch.cuda.device_count(), 2), work, gpu=True):
        assert waits == ["gradient_check.py"]
