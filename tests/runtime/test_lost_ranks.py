"""A rank that dies or freezes ends the job with a sentence. One that is only busy does not."""

import os
import re
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from transformers import TrainingArguments

from hf_fsdp2_trainer import FSDP2Trainer, cli
from hf_fsdp2_trainer.runtime import activity, devices, ranks
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.runtime.watchdog import Watchdog
from hf_fsdp2_trainer.step.runner import StepRunner
from hf_fsdp2_trainer.weights import shards
from tests.checkpoint.runs import assert_same_run, run, write_recipe
from tests.ranks import Ranks, free_port, run_ranks
from tests.runtime.test_early_signals import wait_until


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("lost"))


WAITS = {
    "a collective": ranks.barrier,
    "the first collective": ranks.barrier,  # which makes the group
    "a gather": lambda: ranks.on_main(dict),
    "rows": lambda: shards.receive((2,), torch.float32, 1 - ranks.rank()),
}


@pytest.mark.parametrize(("frozen", "wait"), [(0, "a collective"), *((1, wait) for wait in list(WAITS)[1:])])
def test_a_rank_that_freezes_in_the_start_up_ends_the_wait(capfd, frozen, wait):
    def work():
        devices.start()
        if wait != "the first collective":
            ranks.barrier()
        devices.start(timeout=2)
        if ranks.rank() == frozen:
            time.sleep(0.3)
            signal.raise_signal(signal.SIGSTOP)
        WAITS[wait]()

    job = Ranks(2, work)
    victim = job.pids.pop(frozen)
    try:
        assert job.exit_codes(timeout=60) == [1]
    finally:
        os.kill(victim, signal.SIGKILL)
        os.waitpid(victim, 0)
    named = "rank 1" if frozen else "the first node"
    assert f"error: rank {1 - frozen} has heard nothing from {named} for 2 s" in capfd.readouterr().err


def test_a_long_download_and_another_ranks_slow_read_are_waited_for():
    def read_slowly():
        for _ in range(40):
            time.sleep(0.1)
            activity.note()

    def work():
        devices.start()
        ranks.barrier()
        devices.start(timeout=3)
        ranks.on_main(lambda: time.sleep(5))
        with Watchdog(3).watching(lambda: "while reading a checkpoint"):
            ranks.on_main(read_slowly)

    run_ranks(2, work)


class Stream(torch.utils.data.IterableDataset):
    seconds_a_row = 0

    def __iter__(self):
        while True:
            time.sleep(self.seconds_a_row)
            yield {"input_ids": [1, 2], "labels": [1, 2]}


def test_a_resume_that_reads_far_into_a_stream_is_no_stall(recipe, tmp_path):
    def work():
        args = TrainingArguments(tmp_path, per_device_train_batch_size=1, max_steps=1)
        loader = FSDP2Trainer(str(recipe.parent / "base"), args, train_dataset=Stream()).get_train_dataloader()
        Stream.seconds_a_row = 0.1
        with Watchdog(2).watching(lambda: "in step 31"):
            next(iter(loader.skipping(30)))

    run_ranks(0, work)


def test_a_dead_rank_is_one_sentence(recipe, tmp_path, capfd, monkeypatch):
    def train(*given, own=StepRunner.train):
        return signal.raise_signal(signal.SIGKILL) if dist.get_rank() == 0 else own(*given)

    monkeypatch.setattr(StepRunner, "train", train)
    job = Ranks(2, lambda: cli.main(["train", str(recipe), f"training.output_dir={tmp_path}"]))
    assert job.exit_codes(120) == [-signal.SIGKILL, 1]
    said = capfd.readouterr().err
    assert said.splitlines()[-1].startswith("error: rank 1 has lost another rank (")
    assert ".cc" not in said
    assert "Traceback" not in said


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts_is_one_sentence(recipe, capfd, rank):
    def work():
        os.environ.update(WORLD_SIZE="2", RANK=str(rank))
        return cli.run(["train", str(recipe), "training.ddp_timeout=1"])

    assert run_ranks(1, work) == [1]
    said = capfd.readouterr().err
    assert f"error: rank {rank} has lost another rank" in said
    assert "Traceback" not in said


def test_one_rank_alone_is_ended_when_it_hangs_and_not_while_it_computes(capfd):
    def work():
        with Watchdog(2).watching(lambda: "in step 1"):
            until = time.monotonic() + 4
            while time.monotonic() < until:
                pass
            with activity.paused():
                time.sleep(2.5)
        with Watchdog(1).watching(lambda: "in step 2"):
            time.sleep(600)

    assert Ranks(0, work).exit_codes(timeout=60) == [1]
    said = capfd.readouterr().err
    assert said.count("warning: no progress in step 1") == 1
    assert "error: stalled in step 2" in said


def test_the_time_to_arrive_can_be_set():
    def work():
        devices.start()
        ranks.barrier()
        os.environ["HF_FSDP2_ARRIVAL_TIMEOUT"] = "0.5"
        if ranks.rank() == 0:
            with pytest.raises(UserError, match=r"(?s)0\.5 s later.*HF_FSDP2_ARRIVAL_TIMEOUT"):
                ranks.expect_everyone("save_model()")
        ranks.barrier()
        for wrong in ("soon", "0", "-1", "nan", "inf"):
            os.environ["HF_FSDP2_ARRIVAL_TIMEOUT"] = wrong
            with pytest.raises(UserError, match=f"HF_FSDP2_ARRIVAL_TIMEOUT is '{wrong}'"):
                devices.start()

    run_ranks(2, work)


def test_a_timeout_that_cannot_be_is_refused(recipe, tmp_path, capfd):
    commands = [["train"], ["train", "training.ddp_backend=gloo"], ["inspect"]]
    cases = [
        [name, str(recipe), *more, f"training.ddp_timeout={each}"]
        for name, *more in commands
        for each in (-1, 0, 10**20)
    ]
    assert run_ranks(1, lambda: [cli.run(case) for case in cases]) == [[2] * len(cases)]
    said = capfd.readouterr().err
    assert said.count("error:") == said.count("training.ddp_timeout") == len(cases)

    def in_python():
        with pytest.raises(UserError, match="ddp_timeout is 0"):
            FSDP2Trainer(str(recipe.parent / "base"), TrainingArguments(tmp_path, ddp_timeout=0))

    run_ranks(0, in_python)


def test_the_limit_on_open_files_is_raised_for_the_sockets():
    def work():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        os.environ["WORLD_SIZE"] = "512"
        devices.start()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(3 * 512 + 256, hard)

    run_ranks(0, work)


DIES_ONCE = """
import os, signal, sys
from transformers import TrainerCallback
from hf_fsdp2_trainer import FSDP2Trainer

class Dies(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if (state.global_step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, "1", "0"):
            signal.raise_signal(signal.SIGKILL)

trainer = FSDP2Trainer.from_recipe(sys.argv[1], sys.argv[2:])
trainer.add_callback(Dies)
trainer.run_to_end()
"""


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["0", "1"])
def test_torchrun_restarts_a_run_that_lost_a_rank(recipe, tmp_path, setting):
    """With the setting that several nodes need, and without it on one."""
    (tmp_path / "script.py").write_text(DIES_ONCE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = [tmp_path / "script.py", recipe, f"training.output_dir={tmp_path / 'out'}", "training.save_steps=1"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": setting}
    done = subprocess.run([*torchrun, *command], env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "Resuming from" in done.stderr
    run_ranks(2, lambda: run(recipe, tmp_path / "straight"))
    assert_same_run(tmp_path / "out", tmp_path / "straight")


@pytest.mark.slow
def test_a_node_that_joins_an_elastic_run_is_taken_in_with_no_step_lost(recipe, tmp_path):
    """Two agents on one machine stand for two nodes."""
    out, log = tmp_path / "out", tmp_path / "log"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-conf=last_call_timeout=1", "-m", "hf_fsdp2_trainer.train", recipe]
    command += [f"training.output_dir={out}", "training.max_steps=100000", "training.eval_strategy=no"]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    agents = []
    try:
        for count in (1, 2):
            with log.open("a") as file:
                agents.append(subprocess.Popen(command, env=environment, stderr=file))
            wait_until(lambda count=count: "tokens/s" in log.read_text().partition(f"mesh shard {count}")[2])
    finally:
        for agent in agents:
            agent.terminate()
        for agent in agents:
            agent.wait(120)
    steps = [int(step) for step in re.findall(r"^step (\d+)/", log.read_text(), re.MULTILINE)]
    assert "Resuming from" in log.read_text()
    assert steps == list(range(1, len(steps) + 1))
