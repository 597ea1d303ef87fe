"""A signal before the first step exits 75, so that Slurm runs the job again."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.data.cache import workers
from hf_fsdp2_trainer.parallel.sharded_model import ShardedModel
from hf_fsdp2_trainer.runtime import signals
from tests.checkpoint.runs import write_recipe
from tests.checkpoint.test_stopping import ROOT, script
from tests.ranks import Ranks, free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
TRAIN = [sys.executable, "-m", "hf_fsdp2_trainer.train"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("early"))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def is_importing_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def first_rank(job):
    """Between fork and exec, a child is still a copy of the launcher."""
    with contextlib.suppress(psutil.Error):
        return next((each for each in psutil.Process(job.pid).children() if cli.__name__ in each.cmdline()), None)


def ended(job):
    try:
        return job.communicate(timeout=60)[0], job.returncode
    finally:
        job.kill()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_during_the_imports(recipe, number):
    job = subprocess.Popen([*TRAIN, recipe], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    wait_until(lambda: is_importing_torch(job))
    job.send_signal(number)
    assert ended(job) == (signals.stopped_early(number) + "\n", 75)


@pytest.mark.parametrize("to", ["the launcher, as its first rank starts", "one rank"])
def test_under_nproc(recipe, to):
    job = subprocess.Popen([*TRAIN, recipe, "--nproc=2"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    rank = wait_until(lambda: first_rank(job))
    if to == "one rank":
        wait_until(lambda: is_importing_torch(rank))
    (rank if to == "one rank" else job).send_signal(signal.SIGUSR1)
    assert ended(job) == (signals.stopped_early(signal.SIGUSR1) + "\n", 75)


@pytest.mark.parametrize("moment", ["as Python starts", "in the imports"])
def test_under_slurm_the_job_is_requeued(recipe, tmp_path, moment):
    """With stand-ins for Slurm's commands."""
    script(tmp_path / "scontrol", '[ "$1" = show ] && echo 127.0.0.1 || echo "scontrol $*"')
    script(tmp_path / "srun", 'echo "cores: $SRUN_CPUS_PER_TASK"; shift; SLURM_PROCID=0 SLURM_LOCALID=0 exec "$@"')
    first = "kill -USR1 $$;" * (moment == "as Python starts")
    script(tmp_path / "python", f'{first} exec "{sys.executable}" "$@"')
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "node1", "NTASKS": "1", "NNODES": "1", "CPUS_PER_TASK": "2"}
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | {f"SLURM_{k}": slurm[k] for k in slurm}
    command = ["bash", ROOT / "configs" / "slurm.sbatch", recipe]
    job = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
    if not first:
        shell = psutil.Process(job.pid)

        def importing():
            try:
                return [each for each in shell.children() if is_importing_torch(each)]
            except OSError:  # one of the script's short commands
                return []

        wait_until(importing)[0].send_signal(signal.SIGUSR1)
    assert ended(job) == ("cores: 2\nscontrol requeue 7\n", 75)


def test_while_one_rank_tokenises_and_the_other_waits(recipe, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(workers, "in_order", lambda *_: ((tmp_path / "busy").touch(), time.sleep(600)))
    job = Ranks(2, lambda: cli.main(["train", str(recipe), "data.system=not in any cache"]))
    wait_until((tmp_path / "busy").exists)
    job.kill(signal.SIGUSR1)
    assert job.exit_codes(60) == [75, 75]
    assert capfd.readouterr().err.count("Stopped by SIGUSR1") == 1


def test_while_the_weights_load(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedModel, "load", lambda *_, **__: ((tmp_path / "busy").touch(), time.sleep(600)))
    command = ["train", str(recipe), f"training.output_dir={tmp_path / 'out'}"]
    job = Ranks(1, lambda: cli.main(command))
    wait_until((tmp_path / "busy").exists)
    job.kill(signal.SIGUSR1)
    assert job.exit_codes(60) == [75]

    monkeypatch.undo()
    assert Ranks(1, lambda: cli.main(command)).exit_codes() == [0]


def test_while_waiting_for_a_rank_that_has_gone(recipe):
    port = free_port()

    def work():
        os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(port))
        cli.main(["train", str(recipe)])

    job = Ranks(1, work)
    wait_until(lambda: any(each.laddr.port == port for each in psutil.Process(job.pids[0]).net_connections()))
    job.kill(signal.SIGUSR1)
    assert job.exit_codes(60) == [75]


def test_once_training_has_begun_a_signal_is_left_to_the_run():
    def work():
        signals.exit_on_signal()
        stop = signals.StopRequest()
        with stop.listening():
            if not (child := os.fork()):  # such as a worker that its pool ends
                signal.raise_signal(signal.SIGTERM)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM
            stop.take_over()
            signal.raise_signal(signal.SIGUSR1)
            time.sleep(0.2)
            return stop.signal

    assert Ranks(0, work).results() == [signal.SIGUSR1]


def test_accelerate_under_slurm_gets_its_cores_time_to_save_and_clean_restarts(tmp_path):
    script(tmp_path / "scontrol", "echo node1")
    shown = "$SRUN_CPUS_PER_TASK $TORCH_ELASTIC_SHUTDOWN_TIMEOUT $TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
    script(tmp_path / "srun", f"echo {shown}")
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "n1", "SLURM_CPUS_ON_NODE": "96"}
    command = ["bash", ROOT / "configs" / "accelerate" / "slurm.sbatch", "script.py"]
    assert subprocess.check_output(command, env=environment, text=True) == "96 900 1\n"
