"""Output that closes or fills up stops no save, and hides no failure."""

import os
import signal
import subprocess
import sys

import pytest
from tqdm import tqdm

from hf_fsdp2_trainer import cli
from hf_fsdp2_trainer.commands import plan, recipes, train
from hf_fsdp2_trainer.runtime import console
from tests.checkpoint.runs import At, checkpoints, make, metrics, signal_at, write_recipe
from tests.ranks import Ranks, run_ranks
from tests.runtime.test_early_signals import TRAIN, wait_until

BUFFERED = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
FAULTS = ["closed pipe", "full disk"]

WRITES_IN_EVERY_WAY = """
import logging, sys
from hf_fsdp2_trainer.runtime.signals import StopRequest
logging.basicConfig(stream=sys.stdout)
with StopRequest().listening():
    for stream in (sys.stdout, sys.stderr):
        print("a line", file=stream, flush=True)
        stream.writelines(["long " * 5000])
        stream.buffer.write(b"long " * 5000)
        print("left in the buffer", end="", file=stream)
    logging.error("logged")
    raise SystemExit(75)
"""


def unwritable(fault):
    if fault == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def python(fault, *arguments, both=False):
    with open(unwritable(fault), "w") as out:
        errors = out if both else subprocess.PIPE
        return subprocess.run([sys.executable, *arguments], stdout=out, stderr=errors, text=True, env=BUFFERED)


@pytest.mark.parametrize("fault", FAULTS)
def test_no_writer_fails_and_the_exit_code_stays(fault):
    assert python(fault, "-c", WRITES_IN_EVERY_WAY, both=True).returncode == 75


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_log(tmp_path):
    recipe = write_recipe(tmp_path)

    def work():
        reader, writer = os.pipe()
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
        bar = tqdm(mininterval=0)  # it holds the stream from before the run

        def talk():
            print("a callback's line", flush=True)
            list(tqdm(range(3)))

        ctrl_c = [At(2, lambda: os.close(reader)), At(2, talk), At(2, lambda: signal.raise_signal(signal.SIGINT))]
        make(recipe, tmp_path / "out", callbacks=[*ctrl_c, At(2, bar.update), signal_at(3)]).train()

    assert Ranks(2, work).exit_codes() == [75, 75]
    assert checkpoints(tmp_path / "out") == ["checkpoint-2"]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_on_train_piped_into_tee(tmp_path, count):
    command = [*TRAIN, write_recipe(tmp_path), "training.max_steps=100000", "training.save_steps=100000"]
    command += ["training.eval_strategy=no", f"--nproc={count}"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0)
    tee = subprocess.Popen(
        ["tee", tmp_path / "log"], stdin=job.stdout, stdout=subprocess.DEVNULL, process_group=job.pid
    )
    job.stdout.close()
    try:
        wait_until(lambda: (tmp_path / "log").exists() and "step 2/" in (tmp_path / "log").read_text())
        os.killpg(job.pid, signal.SIGINT)
        assert (tee.wait(60), job.wait(120)) == (-signal.SIGINT, 75)
    finally:
        job.kill()
    assert checkpoints(tmp_path / "out") == [f"checkpoint-{metrics(tmp_path / 'out')[-1]['step']}"]


@pytest.mark.parametrize("arguments", [["recipes"], ["--help"]])
def test_a_command_that_only_prints_ends_quietly_when_its_reader_has_gone(arguments):
    done = python("closed pipe", "-m", "hf_fsdp2_trainer.cli", *arguments)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
def test_inspect_into_head_ends_quietly_and_keeps_its_verdict(tmp_path, capfd, form):
    recipe = write_recipe(tmp_path)
    capfd.readouterr()

    def work():
        os.dup2(unwritable("closed pipe"), 1)
        sys.stdout = os.fdopen(1, "w")
        return cli.run(["inspect", str(recipe), *form])

    assert run_ranks(0, work) == [0]
    assert capfd.readouterr().err == ""
    with (tmp_path / "train.jsonl").open("a") as file:
        file.write("{oops\n")
    assert run_ranks(0, work) == [2]


def test_a_run_with_a_progress_bar_gives_the_streams_back(tmp_path):
    recipe = write_recipe(tmp_path)

    def work():
        console.console._force_terminal = console.console.is_interactive = True
        before = sys.stdout, sys.stderr
        make(recipe, tmp_path / "out", "training.disable_tqdm=false", "training.max_steps=1").train()
        assert (sys.stdout, sys.stderr) == before

    run_ranks(0, work)


def test_output_lost_to_a_full_disk_is_a_failure():
    done = python("full disk", "-m", "hf_fsdp2_trainer.cli", "recipes")
    assert (done.returncode, done.stderr) == (1, "error: standard output can't be written: No space left on device.\n")


def test_no_other_broken_pipe_is_a_success():
    def work():
        def loses_a_socket(*_, **__):
            raise BrokenPipeError

        train.run = recipes.run = loses_a_socket
        codes = [cli.run(["train", "quickstart"]), cli.run(["recipes"])]
        sys.stdout = os.fdopen(unwritable("closed pipe"), "w")
        plan.run = lambda *_, **__: print("it does not fit", flush=True) or 1
        return [*codes, cli.run(["plan", "quickstart"])]

    assert run_ranks(0, work) == [[1, 1, 1]]
