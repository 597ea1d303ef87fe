"""Signals, stalls, steps that are not finite, and the launchers in between."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from hf_fsdp2_trainer.runtime import activity, ranks, signals
from hf_fsdp2_trainer.runtime.errors import Failure
from hf_fsdp2_trainer.weights import stored
from tests.checkpoint.runs import At, checkpoints, finish, make, metrics, result, run, signal_at, write_recipe
from tests.parts import part
from tests.ranks import Ranks, free_port, run_ranks
from tests.weights.sharded import assert_same

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("stopping"))


def test_each_signal_finishes_the_step_saves_and_exits_75(recipe, tmp_path, capfd):
    def work():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        finish(make(recipe, tmp_path, "training.save_strategy=no"), 1, signal.SIGUSR1)
        finish(make(recipe, tmp_path, "training.save_only_model=true"), 2, signal.SIGINT)
        assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == handlers
        run(recipe, tmp_path, callbacks=[signal_at(4)])

    assert Ranks(2, work).exit_codes() == [75, 75]
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    said = capfd.readouterr().err
    assert said.count("Stopped by SIGTERM after step 4") == 1
    assert said.count("run the same command again") == 3


def test_a_second_ctrl_c_quits_at_once(recipe, tmp_path):
    def work():
        signals._ECHO_SECONDS = 0
        with pytest.raises(KeyboardInterrupt):
            run(recipe, tmp_path, callbacks=[signal_at(2, signal.SIGINT), signal_at(2, signal.SIGINT)])

    run_ranks(1, work)
    assert not checkpoints(tmp_path)


def test_a_signal_to_the_whole_job_spares_the_loader_workers(recipe, tmp_path):
    def work():
        os.setpgid(0, 0)  # a group of this rank and its workers alone
        everyone = At(1, lambda: (time.sleep(0.5), os.killpg(os.getpid(), signal.SIGTERM), time.sleep(0.5)))
        run(recipe, tmp_path, "training.dataloader_num_workers=1", callbacks=[everyone])

    assert Ranks(1, work).exit_codes() == [75]
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_a_stall_ends_with_the_steps_number(recipe, tmp_path, capfd):
    def work():
        trainer = make(recipe, tmp_path)

        def hang():
            part(trainer, "checkpointer").watchdog._limit = 1 + ranks.rank()
            trainer.model.register_forward_pre_hook(lambda *_: time.sleep(600 * ranks.rank()))

        trainer.add_callback(At(1, hang))
        trainer.run_to_end()

    assert Ranks(2, work).exit_codes(timeout=120) == [1, 1]
    assert "error: stalled in step 2" in capfd.readouterr().err


@pytest.mark.slow
def test_a_stall_in_the_export_ends_too_but_a_slow_export_does_not(recipe, tmp_path, capfd):
    def work():
        trainer = make(recipe, tmp_path, "sharding.replicas=2")  # rank 1 is never asked for rows
        part(trainer, "checkpointer").watchdog._limit = 4 + ranks.rank()
        plain = stored.as_bytes
        stored.as_bytes = lambda rows: time.sleep(0.3) or plain(rows)
        trainer.save_model()
        print("the slow export is done", flush=True)
        part(trainer, "checkpointer").watchdog._limit = 1 + ranks.rank()
        stored.as_bytes = lambda rows: time.sleep(600)
        trainer.save_model()

    assert Ranks(2, work).exit_codes(timeout=120) == [1, 1]
    said = capfd.readouterr()
    assert said.out.count("the slow export is done") == 2
    assert "error: stalled while writing the model" in said.err


def test_generating_with_an_adapter_counts_as_progress(recipe, tmp_path):
    def work():
        trainer = make(recipe, tmp_path, "lora.r=2", "training.max_steps=1")

        def generate():
            activity._last = -1e9
            trainer.model.generate(input_ids=torch.tensor([[1, 2]]), max_new_tokens=1)
            assert activity.idle_seconds() < 1e6

        trainer.add_callback(At(1, generate))
        trainer.train()

    run_ranks(1, work)


def poisoned(recipe, out, steps, *overrides):
    """The last rank's gradient is NaN in `steps`."""
    trainer = make(recipe, out, *overrides)

    def poison(module, inputs, output):
        if trainer.state.global_step + 1 in steps and ranks.rank() == 1 and output.requires_grad:
            output.register_hook(lambda grad: grad * torch.nan)

    trainer.model.model.norm.register_forward_hook(poison)
    return trainer


def test_steps_that_are_not_finite_are_skipped_and_several_end_the_run(recipe, tmp_path, capfd):
    def work():
        finish(poisoned(recipe, tmp_path / "straight", {2}))
        finish(poisoned(recipe, tmp_path / "stopped", {2}), stop_at=2)
        finish(poisoned(recipe, tmp_path / "stopped", {2}))
        with pytest.raises(Failure) as caught:
            finish(poisoned(recipe, tmp_path / "lost", range(1, 7)))
        assert caught.value.exit_code == 1

    run_ranks(2, work)
    assert all(tensor.isfinite().all() for tensor in result(tmp_path / "straight").values())
    assert_same(result(tmp_path / "stopped"), result(tmp_path / "straight"))
    assert "train.jsonl, line" in capfd.readouterr().err


def script(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(("code", "cancelled", "requeued"), [(75, 0, 1), (75, 1, 0), (0, 0, 0), (1, 0, 0), (2, 0, 0)])
def test_the_slurm_file_requeues_only_a_run_that_stopped(tmp_path, code, cancelled, requeued):
    """With stand-ins for Slurm's commands."""
    script(tmp_path / "scontrol", '[ "$1" = show ] && printf "node1\\nnode2\\n" || echo "scontrol $*"')
    cancel = "kill -TERM $PPID;" * cancelled
    script(tmp_path / "srun", f'{cancel} shift; SLURM_PROCID=9 SLURM_LOCALID=1 exec "$@"')
    script(
        tmp_path / "python",
        f'echo "$MASTER_ADDR $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $# $*"; exit {code}',
    )
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "node[1-2]", "NTASKS": "16", "NNODES": "2"}
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | {f"SLURM_{key}": slurm[key] for key in slurm}
    command = ["bash", ROOT / "configs" / "slurm.sbatch", "r.yaml", "data.system=be brief"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == code
    started = "node1 9/16 1/8 4 -m hf_fsdp2_trainer.train r.yaml data.system=be brief"
    assert ran.stdout.splitlines() == [started] + ["scontrol requeue 7"] * requeued


TRAIN = ["-m", "hf_fsdp2_trainer.train"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("nproc", signal.SIGUSR1),
        pytest.param("accelerate", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("nproc", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("nproc", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("torchrun", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("torchrun", signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_the_launcher_reaches_the_ranks(recipe, tmp_path, launcher, number):
    out = tmp_path / "out"
    settings = ["training.max_steps=100000", "training.eval_strategy=no"]
    command = [*TRAIN, str(recipe), f"training.output_dir={out}", *settings]
    if launcher == "nproc":
        command += ["--nproc", "2"]
    elif launcher == "accelerate":
        command = [*ACCELERATE, f"--main_process_port={free_port()}", *command]
    else:
        command = [*TORCHRUN, f"--master-port={free_port()}", "--signals-to-handle=SIGTERM,SIGUSR1", *command]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(
            [sys.executable, *command], stderr=log, env=environment, cwd=ROOT, start_new_session=True
        )
    try:
        while job.poll() is None and not ((out / "metrics.jsonl").exists() and (out / "metrics.jsonl").read_text()):
            time.sleep(0.1)
        # A terminal sends Ctrl-C to the whole group.
        os.killpg(job.pid, number) if number == signal.SIGINT else job.send_signal(number)
        code = job.wait(120)
    finally:
        job.terminate()
    said = (tmp_path / "log").read_text()
    assert said.count(f"Stopped by {number.name}") == 1, said
    assert (code == 75 and "Traceback" not in said) or launcher != "nproc", said
    step = metrics(out)[-1]["step"]
    assert checkpoints(out)[-1] == f"checkpoint-{step}"

    def work():
        run(recipe, out, *settings, stop_at=step + 2)
        run(recipe, tmp_path / "straight", *settings, stop_at=step + 2)

    run_ranks(2, work)
    assert metrics(out) == metrics(tmp_path / "straight")
