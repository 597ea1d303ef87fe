"""What is kept in output_dir, what is refused, and what happens when the disk or a file fails."""

import errno
import json
import os
import shutil
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from transformers import TrainerCallback

from hf_fsdp2_trainer.checkpoint import folder as folder_module
from hf_fsdp2_trainer.checkpoint import format as format_module
from hf_fsdp2_trainer.checkpoint import lock, writer
from hf_fsdp2_trainer.checkpoint.format import WEIGHTS, Checkpoint
from hf_fsdp2_trainer.models import source as source_module
from hf_fsdp2_trainer.runtime import host_memory, ranks
from hf_fsdp2_trainer.runtime.errors import Failure, UserError
from hf_fsdp2_trainer.trainer.core import FSDP2Trainer
from hf_fsdp2_trainer.weights import pretrained as weights_module
from tests.checkpoint.runs import (
    At,
    assert_same_run,
    checkpoints,
    finish,
    make,
    metrics,
    numbered_chats,
    run,
    write_recipe,
)
from tests.ranks import run_ranks
from tests.tiny import save_model, write_jsonl
from tests.weights.sharded import assert_same, gathered

EVERY_TWO = ("training.save_steps=2", "training.save_total_limit=3")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A finished run with checkpoints 2, 4 and 6, and two that stopped after step 4."""
    root = tmp_path_factory.mktemp("done")
    recipe = write_recipe(root)

    def work():
        run(recipe, root / "finished", *EVERY_TWO)
        run(recipe, root / "stopped", *EVERY_TWO, stop_at=4)
        run(recipe, root / "lora", "lora.r=2", stop_at=4)

    run_ranks(2, work)
    return SimpleNamespace(recipe=recipe, **{name: root / name for name in ("finished", "stopped", "lora", "base")})


def test_a_checkpoint_is_safetensors_and_json_that_torch_reads_too(done):
    folder = done.finished / "checkpoint-6"
    manifest = json.loads((folder / "manifest.json").read_text())
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    assert manifest["format_version"] == 1
    assert {name: entry["size"] for name, entry in manifest["files"].items()} == {
        name: path.stat().st_size for name, path in files.items() if name != "manifest.json"
    }
    assert {path.suffix for path in done.finished.rglob("*.*")} <= {
        ".json",
        ".jsonl",
        ".safetensors",
        ".jinja",
        ".yaml",
    }
    expected = transformers.AutoModelForCausalLM.from_pretrained(done.finished).state_dict()
    read = {WEIGHTS + name: torch.empty_like(tensor) for name, tensor in expected.items()}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    assert_same({name.removeprefix(WEIGHTS): tensor for name, tensor in read.items()}, expected)
    assert all("lora_" in name for name in Checkpoint(done.lora / "checkpoint-4").tensors(WEIGHTS))


def test_a_finished_run_says_so_and_changes_nothing(done, tmp_path, capfd):
    out = shutil.copytree(done.finished, tmp_path / "out")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert run_ranks(1, lambda: run(done.recipe, out)) == [False]
    assert "This run is finished" in capfd.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_another_run_is_refused_and_the_difference_named(done, tmp_path):
    other = save_model(tmp_path / "other", initializer_range=0.2)
    rows = write_jsonl(tmp_path / "rows.jsonl", numbered_chats()[::-1])
    edited = save_model(tmp_path / "edited", rms_norm_eps=0.5)
    fixed = {
        f"model.name={edited}": "the model's rms_norm_eps was 1e-06 and is now 0.5",
        f"model.name={other}": "model.name was .*base and is now .*other",
        f"data.train={rows}": "data.train was 11 examples",
        "data.train_on=all": "data.train_on was assistant and is now all",
        "data.batch_size=2": "data.batch_size was 4 and is now 2",
        "training.seed=1": "training.seed was 42 and is now 1",
        "lora.r=2": "lora was none and is now used",
        "model.freeze=[embeddings]": "the trained weights",
    }
    adjustable = {
        "training.learning_rate=0.5": "training.learning_rate was 0.001 and is now 0.5",
        "training.lr_scheduler_type=cosine": "training.lr_scheduler_type was linear and is now cosine",
        "training.max_steps=100": "training.max_steps was -1 and is now 100",
        "training.num_train_epochs=9": "training.num_train_epochs was 2",
        "model.learning_rates.embeddings=0.1": "model.learning_rates",
    }
    out, finished, lora = (
        shutil.copytree(each, tmp_path / each.name) for each in (done.stopped, done.finished, done.lora)
    )
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def refused(message, folder, *overrides):
        with pytest.raises(UserError, match=f"(?s){message}"):
            run(done.recipe, folder, *overrides)

    def work():
        for override, message in fixed.items():
            refused(message, out, override, f"training.resume_from_checkpoint={out}/checkpoint-2")
        for override, message in adjustable.items():
            refused(f"{message}.*resume_from_checkpoint={out}/checkpoint-4", out, override)
        refused("data.batch_size", out, "data.batch_size=2")
        refused("training.max_steps", finished, "training.max_steps=100")
        refused("lora.r was 2 and is now 4", lora, "lora.r=4")
        refused("lora.lora_alpha", lora, "lora.r=2", "lora.lora_alpha=99")
        refused("lora.target_modules", lora, "lora.r=2", "lora.target_modules=[q_proj]")
        refused(
            "no folder checkpoint-9.*checkpoint-2, checkpoint-4",
            out,
            "training.resume_from_checkpoint=checkpoint-9",
        )

    run_ranks(1, work)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_a_named_checkpoint_takes_new_values_and_a_requeue_does_not_roll_back_again(done, tmp_path):
    out = shutil.copytree(done.finished, tmp_path / "out")
    new = ["training.learning_rate=0.01", "training.max_steps=8", "training.save_total_limit=1"]
    command = [*new, "training.resume_from_checkpoint=checkpoint-2", f"model.name={tmp_path / 'moved'}"]
    shutil.copytree(done.base, tmp_path / "moved")

    def work():
        run(done.recipe, tmp_path / "from the start", *new)
        run(done.recipe, out, *command, stop_at=5)
        assert checkpoints(out) == ["_superseded-checkpoint-4", "_superseded-checkpoint-6", "checkpoint-5"]
        assert run(done.recipe, out, *command, callbacks=[At(5, pytest.fail)])
        assert not run(done.recipe, out, *command)

    run_ranks(1, work)
    rates = [
        [line["learning_rate"] for line in metrics(each) if "loss" in line]
        for each in (out, tmp_path / "from the start")
    ]
    assert metrics(out)[:2] == metrics(done.finished)[:2]
    assert rates[0][2:] == rates[1][2:]
    assert len(rates[0]) == 8


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


def test_a_damaged_checkpoint_is_named_passed_over_and_kept(done, tmp_path, capfd):
    harms = {
        "shard-00001.safetensors does not match its checksum": lambda at: flip_last_byte(
            at / "shard-00001.safetensors"
        ),
        "state.json has 0 bytes": lambda at: (at / "state.json").write_bytes(b""),
        "shard-00000.safetensors is missing": lambda at: (at / "shard-00000.safetensors").unlink(),
        "manifest.json can't be read": lambda at: (at / "manifest.json").write_text("{"),
    }
    folders = [shutil.copytree(done.stopped, tmp_path / str(index)) for index in range(len(harms) + 1)]
    *folders, hopeless = folders
    for out, harm in zip(folders, harms.values(), strict=True):
        harm(out / "checkpoint-4")
    for each in hopeless.glob("checkpoint-*"):
        (each / "manifest.json").unlink()

    def work():
        with pytest.raises(UserError, match="checkpoint-4 is damaged"):
            run(done.recipe, folders[0], "training.resume_from_checkpoint=checkpoint-4")
        with pytest.raises(UserError, match="every checkpoint"):
            run(done.recipe, hopeless)
        for out in folders:
            run(done.recipe, out, *EVERY_TWO)

    run_ranks(2, work)
    said = capfd.readouterr().err
    for out, message in zip(folders, harms, strict=True):
        assert said.count(f"{out}/checkpoint-4 is damaged: {message}") == 1
        assert checkpoints(out) == ["_damaged-checkpoint-4", "checkpoint-2", "checkpoint-4", "checkpoint-6"]
        assert_same_run(out, done.finished)


def test_a_checkpoint_that_the_disk_cannot_read_is_passed_over(done, tmp_path, capfd):
    out = shutil.copytree(done.stopped, tmp_path / "out")

    def work():
        def checksum(path, plain=format_module.checksum):
            if path.parts[-2:] == ("checkpoint-4", "shard-00001.safetensors"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return plain(path)

        format_module.checksum = checksum
        run(done.recipe, out)

    run_ranks(2, work)
    assert "checkpoint-4 is damaged: reading it fails" in capfd.readouterr().err
    assert_same_run(out, done.finished)


def test_a_hub_model_that_is_not_downloaded_yet_and_then_gets_a_new_commit(done, tmp_path):
    head = ["aaa"]

    def snapshot(name, revision=None, **_):
        folder = tmp_path / "snapshots" / (revision or head[0])
        return shutil.copytree(done.base, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)

    def download(name, file, revision):
        return shutil.copy(done.base / file, tmp_path / "snapshots" / revision)

    def start(*more):
        overrides = [f"training.output_dir={tmp_path}/out", "model.name=some/model", "lora.r=2", *more]
        return FSDP2Trainer.from_recipe(done.recipe, overrides, _load_late=True)  # as the command does

    def work():
        source_module.snapshot_download, weights_module.hf_hub_download = snapshot, download
        finish(start(), stop_at=2)
        head[0] = "bbb"
        with pytest.raises(UserError, match="revision was aaa and is now bbb"):
            finish(start("model.revision=bbb"))
        assert finish(start())
        assert not finish(start())

    run_ranks(1, work)
    for step in (2, 6):
        saved = Checkpoint(tmp_path / "out" / f"checkpoint-{step}")
        assert all("lora_" in name for name in saved.tensors(WEIGHTS))
        assert saved.run["model"]["revision"] == "aaa"
        assert saved.run["model"]["fingerprint"] == Checkpoint(done.lora / "checkpoint-4").run["model"]["fingerprint"]


def test_refused_at_the_start(done, tmp_path):
    newer = shutil.copytree(done.stopped, tmp_path / "newer")
    (newer / "checkpoint-4" / "manifest.json").write_text('{"format_version": 3}')
    theirs = shutil.copytree(done.base, tmp_path / "theirs")
    (tmp_path / "stock" / "checkpoint-5").mkdir(parents=True)
    (tmp_path / "stock" / "checkpoint-5" / "optimizer.pt").touch()
    (tmp_path / "busy").mkdir()
    holder = lock.acquire(tmp_path / "busy" / "_lock")
    cases = {
        "format version 3": newer,
        "holds a model that no run of this trainer wrote": theirs,
        "stock holds a model": tmp_path / "stock",
        rf"another job is writing to .*process {os.getpid()}": tmp_path / "busy",
    }

    def work():
        never = [At(1, pytest.fail)]
        for message, out in cases.items():
            with pytest.raises(UserError, match=message):
                run(done.recipe, out, callbacks=never)

        folder_module.VISIBLE_SECONDS = 0.3
        (own := tmp_path / f"node-{ranks.rank()}").mkdir()
        os.chdir(own)
        with pytest.raises(UserError, match="rank 1 does not see"):
            run(done.recipe, "out", callbacks=never)

        one = sum(path.stat().st_size for path in (done.finished / "checkpoint-6").rglob("*.*"))
        shutil.disk_usage = lambda path: SimpleNamespace(free=2.5 * one)
        with pytest.raises(UserError, match="up to 3 checkpoints"):
            run(done.recipe, tmp_path / "small", callbacks=never)
        assert run(done.recipe, tmp_path / "small", "training.save_total_limit=1")

    try:
        run_ranks(2, work)
    finally:
        holder.release()
    assert sorted(os.listdir(theirs)) == sorted(os.listdir(done.base))


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(done, tmp_path):
    def work():
        write = writer.write_safetensors

        def fill_up(path, *rest):
            if "_saving-4" in str(path) and ranks.rank() == 1:
                path.write_bytes(b"half")
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(path, *rest)

        writer.write_safetensors = fill_up
        with pytest.raises(Failure, match=r"(?s)checkpoint-4 could not .*disk is full.*whole: checkpoint-2\."):
            run(done.recipe, tmp_path, "training.save_steps=2", "training.save_total_limit=1")
        ranks.barrier()
        assert [path.name for path in tmp_path.glob("*/")] == ["checkpoint-2"]
        writer.write_safetensors = write
        run(done.recipe, tmp_path)

    run_ranks(2, work)
    assert_same_run(tmp_path, done.finished)


def test_training_goes_on_during_a_save_unless_the_host_has_no_room(done, tmp_path, capfd):
    def work():
        write, go, weights = writer.write_safetensors, threading.Event(), {}
        writer.write_safetensors = lambda *given: go.wait(60) and write(*given)

        def two_steps_later():
            assert not (tmp_path / "a" / "checkpoint-2").exists()
            ranks.barrier()
            go.set()

        trainer = make(done.recipe, tmp_path / "a", *EVERY_TWO)
        trainer.add_callback(At(2, lambda: weights.update(gathered(trainer.model))))
        trainer.add_callback(At(4, two_steps_later))
        finish(trainer)
        saved = Checkpoint(tmp_path / "a" / "checkpoint-2").tensors(WEIGHTS)
        assert_same({name: tensor.whole() for name, tensor in saved.items()}, weights)

        writer.available_bytes = lambda: 1000
        writer.write_safetensors = lambda *given: time.sleep(0.3) or write(*given)
        there = At(3, (tmp_path / "b" / "checkpoint-2" / "manifest.json").stat)
        run(done.recipe, tmp_path / "b", *EVERY_TWO, callbacks=[there])

    run_ranks(2, work)
    assert capfd.readouterr().err.count("training waits for each save") == 1
    assert_same_run(tmp_path / "b", done.finished)


def test_a_jobs_memory_limit_counts(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    for name, limit in (("job", "5000"), ("job/step", "max")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(limit)
        (tmp_path / name / "memory.stat").write_text("anon 1000\nfile 3000\nshmem 500\n")
    assert host_memory.available_bytes(tmp_path / "cgroup", tmp_path) == 3500


class Reader(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        Checkpoint(f"{args.output_dir}/checkpoint-{state.global_step}").verify()


def test_when_it_saves(done, tmp_path, capfd):
    cases = {
        "default": ([], [6]),
        "epoch": (["training.save_strategy=epoch"], [3, 6]),
        "limit": (["training.save_steps=1"], [5, 6]),
        "no": (["training.save_strategy=no", "save_every_minutes=1e-9"], []),
        "clock": (["save_every_minutes=1e-9", "training.save_total_limit=4"], [3, 4, 5, 6]),
        "best": (
            [
                "training.save_strategy=best",
                "training.metric_for_best_model=loss",
                "training.greater_is_better=true",
            ],
            [3],
        ),
        "weights": (["training.save_only_model=true", "training.save_steps=4"], [4, 6]),
    }

    def work():
        for name, (overrides, steps) in cases.items():
            run(done.recipe, tmp_path / name, *overrides, callbacks=[Reader()])
            assert checkpoints(tmp_path / name) == [f"checkpoint-{step}" for step in steps], name
        assert not Checkpoint(tmp_path / "weights" / "checkpoint-4").tensors("optimizer/")
        with pytest.raises(UserError, match="holds only weights"):
            make(done.recipe, tmp_path / "weights").train(resume_from_checkpoint=True)
        run(done.recipe, tmp_path / "weights", "training.resume_from_checkpoint=checkpoint-4")

    run_ranks(1, work)
    assert "starts afresh" in capfd.readouterr().err


def test_trackers_go_on_under_their_ids(done, tmp_path):
    def work():
        info = SimpleNamespace(info=SimpleNamespace(run_id="m1"))
        fakes = {
            "wandb": SimpleNamespace(run=SimpleNamespace(id="w1")),
            "mlflow": SimpleNamespace(active_run=lambda: info),
        }
        trainer, seen = make(done.recipe, tmp_path), {}
        trainer.add_callback(At(1, lambda: sys.modules.update(fakes)))
        finish(trainer, stop_at=2)
        for name in fakes:
            del sys.modules[name]

        class Tracker(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                seen.update(os.environ)

        run(done.recipe, tmp_path, callbacks=[Tracker()])
        assert [seen[name] for name in ("WANDB_RUN_ID", "WANDB_RESUME", "MLFLOW_RUN_ID")] == [
            "w1",
            "allow",
            "m1",
        ]
        assert "WANDB_RUN_ID" not in os.environ

    run_ranks(1, work)


def test_pushes_hold_a_model_that_loads_and_a_checkpoint_that_resumes(done, tmp_path):
    hub = tmp_path / "hub"

    class FakeHub:
        def create_repo(self, name, **_):
            return SimpleNamespace(repo_id=name)

        def upload_folder(self, folder_path, commit_message, path_in_repo="", ignore_patterns=(), **_):
            to = hub / commit_message.removesuffix(", checkpoint") / path_in_repo
            shutil.copytree(folder_path, to, ignore=shutil.ignore_patterns(*ignore_patterns), dirs_exist_ok=True)
            return SimpleNamespace(done=lambda: True)

    def work():
        transformers.utils.hf_api = transformers.trainer.hf_api = FakeHub
        pushing = ["training.push_to_hub=true", "training.hub_strategy=checkpoint", "training.save_steps=4"]
        make(done.recipe, tmp_path / "out", *pushing).train()
        pushed = hub / "Training in progress, step 4"
        run(done.recipe, tmp_path / "resumed", f"training.resume_from_checkpoint={pushed}/last-checkpoint")

    run_ranks(2, work)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub / "Training in progress, step 4")
    saved = Checkpoint(done.finished / "checkpoint-4").tensors(WEIGHTS)
    assert_same(model.state_dict(), {name: tensor.whole() for name, tensor in saved.items()})
    assert metrics(tmp_path / "resumed")[-3:] == metrics(done.finished)[-3:]
    assert not list(hub.rglob("_lock"))
