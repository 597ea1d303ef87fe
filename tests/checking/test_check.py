"""`hf-fsdp2 check` passes on a sound machine, and names each fault that is put in its way."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.checking import machines, rates, real_blocks, storage
from hf_fsdp2_trainer.checking.checklist import Checklist
from hf_fsdp2_trainer.checking.findings import Cluster
from hf_fsdp2_trainer.checking.forecast import Forecast
from hf_fsdp2_trainer.checking.miniature import with_few_blocks
from hf_fsdp2_trainer.checkpoint import folder, state
from hf_fsdp2_trainer.runtime import devices, host_memory, ranks
from hf_fsdp2_trainer.step.objective import CrossEntropy
from tests import tiny
from tests.checkpoint.runs import write_recipe
from tests.ranks import Ranks, free_port, run_ranks
from tests.runtime.test_early_signals import script

ROOT = Path(__file__).parents[2]
GIB = 2**30


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


class Clock:
    """A rank's time, which only its work moves on, so that the load on this machine decides nothing.

    A message carries its time of arrival, and the rank that gets it has waited until then.
    """

    def __init__(self, monkeypatch):
        self.now, self.product, self.message = 0.0, 0.1, 0.001
        self._exchange = rates.dist.batch_isend_irecv
        monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=self.read))
        monkeypatch.setattr(torch, "mm", self.multiply)
        monkeypatch.setattr(rates.dist, "batch_isend_irecv", self.exchange)

    def read(self):
        self.now += 1e-4
        return self.now

    def multiply(self, *matrices, own=torch.mm, **options):
        self.now += self.product
        return own(*matrices, **options)

    def exchange(self, both):
        sent, received = (each.tensor for each in both)
        sent[0] = self.now = self.now + self.message
        for request in self._exchange(both):
            request.wait()
        self.now = max(self.now, float(received[0]))
        return []


@pytest.fixture(autouse=True)
def clock(request, monkeypatch):
    """The slow tests and those on GPUs have real time."""
    return None if any(map(request.node.get_closest_marker, ("slow", "gpu"))) else Clock(monkeypatch)


def lines_of(text):
    report = json.loads(text)
    assert report.keys() == {"passed", "checks"}
    assert all(each.keys() == {"name", "status", "detail"} and each["detail"] for each in report["checks"])
    assert report["passed"] == all(each["status"] != "failed" for each in report["checks"])
    return {each["name"]: f"{each['status']}: {each['detail']}" for each in report["checks"]}


def checked(capfd, *words, count=2, fault=lambda rank: None, code=0, gpu=False):
    """Each check's line, by its name."""

    def work():
        fault(int(os.environ.get("RANK", 0)))
        cli.main(["check", *map(str, words), "--json", *["training.use_cpu=true"] * (not gpu)])

    capfd.readouterr()
    codes, said = Ranks(count, work, gpu=gpu).exit_codes(), capfd.readouterr()
    assert codes == [code] * max(count, 1), said.err
    assert "Traceback" not in said.err
    return lines_of(said.out)


def having(status, lines):
    return [name for name, line in lines.items() if line.startswith(status)]


def test_it_passes_on_two_ranks_and_leaves_nothing(capfd):
    options = ["lora.target_parameters=[experts.gate_up_proj]", "model.config.output_router_logits=true"]
    lines = checked(capfd, "training.output_dir=new/out", *options, "lora.target_modules=[q_proj]")
    assert "tiny qwen3_moe (precision=fp32, lora on experts, balancing loss)" in lines["numbers"]
    assert having("skipped", lines) == ["disk_space", "fit", "memory"]
    assert having("warning", lines) in ([], ["shared_memory"])
    assert "GFLOP/s" in lines["matrix_rate"]
    assert "all-gather" in lines["collectives"]
    assert os.listdir() == []


@pytest.mark.slow
def test_a_recipe_gives_its_options_its_size_on_disk_and_its_memory(capfd, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
    recipe = write_recipe(tmp_path, family="qwen3", **sizes)
    (tmp_path / "out" / "checkpoint-7").mkdir(parents=True)
    options = ["lora.r=4", "lora.lora_dropout=0.1", "sharding.quantize=nf4", "sharding.activation_checkpointing=none"]
    lines = checked(capfd, recipe, *options)
    assert "tiny qwen3 (precision=fp32, quantize=nf4, activation_checkpointing=none, lora)" in lines["numbers"]
    assert having("skipped", lines) == ["fit"]
    assert lines["memory"].startswith("passed: 3 blocks at real size")
    measured, planned = (float(word) for word in lines["memory"].split() if "." in word)
    assert 0.8 * planned < measured < 2 * planned
    assert lines["disk_space"].startswith("passed")
    assert os.listdir(tmp_path / "out") == ["checkpoint-7"]


def test_faults_of_one_machine_are_each_named(capfd, tmp_path, monkeypatch, clock):
    def fault(rank):
        monkeypatch.setattr(folder, "VISIBLE_SECONDS", 0.3)
        monkeypatch.setattr(host_memory, "free_shared_bytes", lambda: 2**26)
        if rank == 1:
            os.chdir(tmp_path)
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            clock.product *= 4
            monkeypatch.setattr(machines.platform, "python_version", lambda: "3.0")

    lines = checked(capfd, "training.output_dir=out", fault=fault, code=1)
    assert having("failed", lines) == ["versions", "open_files", "output_dir", "matrix_rate"]
    named = {"versions": "(3.0)", "open_files": "(256)", "output_dir": "(can't see it)", "matrix_rate": "too slow"}
    for name, words in named.items():
        assert words in lines[name]
        assert "rank 1 on" in lines[name]
        assert "rank 0 on" not in lines[name]
    assert lines["shared_memory"].startswith("warning: /dev/shm has little room")
    assert lines["numbers"].startswith("skipped")


def test_wrong_gradients_under_a_right_loss(capfd, monkeypatch):
    def sums(*given, own=CrossEntropy.sums):
        loss = own(*given)["loss"]
        return {"loss": 1.02 * loss - 0.02 * loss.detach()}

    lines = checked(capfd, fault=lambda rank: rank and monkeypatch.setattr(CrossEntropy, "sums", sums), code=1)
    assert having("failed", lines) == ["numbers"]
    assert "do not give the unsharded numbers" in lines["numbers"]


def test_a_resume_that_loses_the_optimizer(capfd, monkeypatch):
    monkeypatch.setattr(state, "restore_optimizer", lambda *_: None)
    assert having("failed", checked(capfd, count=0, code=1)) == ["resume"]


@pytest.mark.parametrize(
    ("fault", "patience", "words"),
    [(lambda *_: 1 / 0, 120, "on rank 1: ZeroDivisionError"), (lambda *_: time.sleep(300), 1, "no answer")],
)
def test_a_rank_that_crashes_or_hangs_still_gives_one_report(capfd, monkeypatch, fault, patience, words):
    def run(checklist, name, check, seconds, own=Checklist.run, **options):
        return own(checklist, name, check, patience if name == "matrix_rate" else seconds, **options)

    def break_one(rank):
        monkeypatch.setattr(Checklist, "run", run)
        if rank == 1:
            monkeypatch.setattr(rates, "matrix_rate", fault)

    lines = checked(capfd, fault=break_one, code=1)
    assert having("failed", lines) == ["matrix_rate"]
    assert words in lines["matrix_rate"]
    assert lines["numbers"] == "skipped: an earlier check did not finish"
    assert os.listdir() == []


def test_a_killed_rank_0_is_named_by_the_next(capfd, monkeypatch):
    monkeypatch.setattr(rates, "matrix_rate", lambda _: ranks.barrier() if ranks.rank() else os._exit(9))
    assert Ranks(2, lambda: cli.main(["check", "training.use_cpu=true"])).exit_codes() == [9, 1]
    assert "failed   matrix_rate    on rank 1: rank 1 has lost another rank" in capfd.readouterr().err


def test_a_layout_that_the_ranks_cannot_have_and_a_model_that_is_not_at_hand(capfd):
    lines = checked(capfd, "model.name=nobody/nothing", "sharding.replicas=2", count=0, code=1)
    assert lines["numbers"].startswith("failed: sharding.replicas=2 does not divide")
    assert "`hf-fsdp2 prepare`" in lines["memory"] + lines["disk_space"]


def test_a_slow_link_is_laid_to_its_rank_and_not_to_the_neighbours(clock):
    def work():
        cluster = Cluster.of(devices.start())
        sound = rates.links(Cluster(cluster.device, ["a", "a", "b", "b"]))
        if os.environ["RANK"] == "2":
            clock.message *= 50
        return sound, rates.links(cluster)

    sound, slow = run_ranks(4, work)[0]
    assert sound.status == "passed"
    assert "between nodes" in sound.detail
    assert slow.status == "failed"
    assert slow.detail.count("rank ") == slow.detail.count("rank 2 on") == 1


def test_room_counts_the_checkpoints_that_are_there(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 25 * GIB))
    assert storage.room(tmp_path, 10 * GIB, GIB, 2).status == "failed"
    assert "2 fit" in storage.room(tmp_path, 10 * GIB, GIB, None).detail
    (tmp_path / "checkpoint-5").mkdir()
    assert storage.room(tmp_path, 10 * GIB, GIB, 2).status == "passed"


def test_the_plan_is_held_against_the_memory_that_a_gpu_has(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda _: (0, 40 * GIB))
    cluster = Cluster(torch.device("cuda"), ["a"])
    found = [real_blocks.fit(cluster, Forecast(peak * GIB, 4 * GIB, 0, 0, 0, 0, 0)).status for peak in (36, 37)]
    assert found == ["passed", "failed"]


def test_a_few_blocks_have_one_of_each_kind():
    assert with_few_blocks(AutoConfig.for_model("gemma3_text"), 3).layer_types[-2:] == [
        "sliding_attention",
        "full_attention",
    ]
    few = with_few_blocks(AutoConfig.for_model("qwen3_vl"), 3)
    assert (few.text_config.num_hidden_layers, few.vision_config.depth) == (3, 3)
    assert few.vision_config.deepstack_visual_indexes == [0, 1]


OPTIONS = {
    "lean": ["sharding.precision=bf16", "training.optim=adamw_torch_8bit", "sharding.checkpointed_blocks=1"],
    "offload": ["sharding.precision=mixed", "sharding.cpu_offload=true", "sharding.activation_offload=true"],
    "long": ["sharding.context_parallel=2", "sharding.mlp_chunk_tokens=4096", "objective=simpo"],
    "dpo": [
        "objective=dpo",
        "lora.r=4",
        "lora.target_modules=[nothing]",
        "sharding.replicas=2",
        "sharding.precision=mixed",
    ],
    "fp8": ["sharding.fp8=true", "sharding.precision=mixed"],
    "tensor": ["sharding.tensor_parallel=2", "training.optim=sgd"],
    "tensor fp8": ["sharding.tensor_parallel=2", "sharding.fp8=true", "lora.r=4"],
    "experts": ["model.config.output_router_logits=true", "sharding.precision=mixed"],
    "expert groups": ["sharding.expert_parallel=2", "lora.target_parameters=[experts.gate_up_proj]"],
    "compiled": ["sharding.compile=true"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_passes(capfd, name):
    lines = checked(capfd, *OPTIONS[name])
    assert {"numbers", "result", "resume"} <= set(having("passed", lines)), lines


@pytest.mark.slow
def test_a_rank_that_is_slow_by_the_real_clock(capfd, monkeypatch):
    def fault(rank):
        monkeypatch.setattr(torch, "mm", lambda *both: (time.sleep(0.2 * rank), torch.matmul(*both))[1])

    assert "too slow: rank 1 on" in checked(capfd, fault=fault, code=1)["matrix_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["--nproc", "torchrun", "slurm"])
def test_under_each_launcher(tmp_path, launcher):
    script(tmp_path / "scontrol", "echo 127.0.0.1")
    script(tmp_path / "srun", 'shift; SLURM_PROCID=0 SLURM_LOCALID=0 exec "$@"')
    script(tmp_path / "python", f'exec "{sys.executable}" "$@"')
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n", "SLURM_NTASKS": "1", "SLURM_NNODES": "1"}
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = {
        "--nproc": [sys.executable, "-m", "hf_fsdp2_trainer.cli", "check", "--nproc=2"],
        "torchrun": [sys.executable, "-m", *torchrun, "-m", "hf_fsdp2_trainer.check"],
        "slurm": ["bash", ROOT / "configs" / "slurm.sbatch", "--check"],
    }[launcher]
    environment |= {"PYTHONPATH": str(ROOT)}
    lines = lines_of(subprocess.check_output([*command, "--json"], env=environment, timeout=300))
    assert lines["resume"].startswith("passed")
    assert lines["devices"].startswith("warning")  # there is no GPU, and none was asked to be left alone


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [[], OPTIONS["lean"], OPTIONS["offload"], OPTIONS["fp8"], ["sharding.compile=auto"]], ids=str
)
def test_on_gpus(capfd, tmp_path, options):
    if options == OPTIONS["fp8"]:
        [problem] = run_ranks(0, lambda: devices.why_no_float8(devices.start()), gpu=True)
        if problem:
            pytest.skip(problem)
    recipe = write_recipe(tmp_path)
    tiny.save_model(tmp_path / "base", hidden_size=2048, intermediate_size=8192, num_hidden_layers=4, head_dim=128)
    count = torch.cuda.device_count()
    lines = checked(capfd, recipe, "sharding.precision=auto", "data.max_length=2048", *options, count=count, gpu=True)
    assert {"numbers", "result", "resume", "disk_space", "fit", "memory"} <= set(having("passed", lines)), lines
    assert "TFLOP/s in bfloat16" in lines["matrix_rate"]
    assert having("skipped", lines) == ["collectives", "links"] * (count == 1)
