"""Memory and time of loading, saving, resuming, exporting and merging, on 4 CPU ranks. Linux only.

    python -m benchmarks.checkpoints [--smoke] [--folder DIR]

The model has the shape of Llama-3.2-1B, with random bf16 weights. The full size needs 16 GiB of memory and
20 GiB of disk. The trainer is the real one, but its steps compute nothing; optimizer states are filled in.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig

from hf_fsdp2_trainer import FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.commands import export
from hf_fsdp2_trainer.models.source import Source
from hf_fsdp2_trainer.runtime import devices, ranks
from hf_fsdp2_trainer.weights import stored
from hf_fsdp2_trainer.weights.exporter import save_result
from hf_fsdp2_trainer.weights.load import load_pretrained
from hf_fsdp2_trainer.weights.shards import local
from tests.ranks import Ranks
from tests.tiny import byte_tokenizer

RANKS, MIB = 4, 2**20
BF16 = ShardingConfig(precision="bf16")


def write_model(folder, smoke):
    width, layers, vocabulary = (256, 2, 4096) if smoke else (2048, 16, 128256)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    noise = (0.02 * torch.randn(max(each.numel() for each in model.parameters()))).bfloat16()
    weights = {name: stored.held(noise[: each.numel()].view(each.shape)) for name, each in model.named_parameters()}
    stored.write_safetensors(folder / "model.safetensors", weights)
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.num_parameters()


def status(key):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(f"{key}:"))
    return int(line.split()[1]) * 1024


@contextlib.contextmanager
def measured(figures, name):
    """Seconds, and the kernel's own high-water mark of memory, less mapped files, above the start."""
    ranks.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS") - status("RssFile"), time.perf_counter()
    yield
    figures[f"{name} s"] = time.perf_counter() - start
    figures[f"{name} bytes"] = status("VmHWM") - status("RssFile") - before


def shard_bytes(model):
    return sum(local(each).nbytes for each in model.parameters())


def load_and_export(root):
    figures, base = {}, root / "base"
    dist.init_process_group("gloo")
    source = Source(str(base), None, base)
    with measured(figures, "load"):
        model = shard_model(str(base), BF16)
    figures["load bytes"] -= shard_bytes(model)
    with measured(figures, "load from rank 0"):
        load_pretrained(model, Source(str(base), None, root / "unseen" if ranks.rank() else base))
    with measured(figures, "export"):
        save_result(model, root / "exported", source=source)
    del model
    model = shard_model(str(base), BF16, peft_config=LoraConfig(r=16, target_modules="all-linear"))
    save_result(model, root / "adapter", source=source)
    return figures


def on_one_process(name, *arguments, **options):
    figures = {}
    with measured(figures, name):
        export.run(*arguments, **options)
    return figures


class Idle(FSDP2Trainer):
    """Times its save beside a copy and a plain write of the same tensors."""

    def training_step(self, *args, **kwargs):
        return torch.zeros(())

    def _save_checkpoint(self, model, trial):
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        weights = list(self.model.parameters())
        moments = [value for each in weights for value in optimizer.state_of(each).values() if value.ndim]
        shards = [local(each) for each in weights] + [local(each).fill_(0.5) for each in moments]
        self.figures = figures = {"saved bytes": sum(each.nbytes for each in shards)}
        copies = []
        for _ in range(3):
            with measured(figures, "copy"):
                copy = [each.clone() for each in shards]
            copies.append(ranks.largest([figures["copy s"]])[0])
            del copy
            devices.release_memory()  # so that each copy, and the save's, takes new pages
        figures["copy s"] = statistics.median(copies)

        with measured(figures, "save"):
            start = time.perf_counter()
            super()._save_checkpoint(model, trial)
            figures["pause s"] = time.perf_counter() - start
            assert self._saver._thread is not None, "the save ran in the foreground: too little memory is free"
            self._finish_save()

        with (
            measured(figures, "write"),
            open(f"{self.args.output_dir}/../plain-{ranks.rank()}", "wb") as file,
        ):
            for each in shards:
                file.write(stored.as_bytes(each))
            file.flush()
            os.fsync(file.fileno())


def trainer_for(root, **options):
    args = transformers.TrainingArguments(root / "run", max_steps=9, save_strategy="no", disable_tqdm=True)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 64
    return Idle(
        model=str(root / "base"),
        args=args,
        train_dataset=rows,
        data_collator=transformers.default_data_collator,
        sharding=BF16,
        **options,
    )


class SaveOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 1


def save(root):
    trainer = trainer_for(root, callbacks=[SaveOnce()])
    trainer.train()
    return trainer.figures


def forget(paths):
    """Drop files from the page cache, as after a restart on other nodes."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resume(root):
    figures, trainer = {}, trainer_for(root)
    plain = root / f"plain-{ranks.rank()}"
    forget([plain, *(root / "run").glob("checkpoint-*/*.safetensors")])
    with measured(figures, "read"), plain.open("rb", buffering=0) as file:
        memory = torch.empty(plain.stat().st_size, dtype=torch.uint8)
        for part in memory.split(2**28):
            file.readinto(stored.as_bytes(part))
    del memory, part
    plain.unlink()

    class Ready(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            figures["resume s"] = time.perf_counter() - start

    trainer.add_callback(Ready())
    ranks.barrier()
    start = time.perf_counter()
    trainer.train(resume_from_checkpoint=True)
    return figures


def report(parameters, worst):
    model = 2 * parameters
    print(f"{parameters / 1e9:.2f}B parameters, {model / MIB:.0f} MiB, on {os.cpu_count()} cores.\n")
    print("| | Peak above own shards | Of the model | Time |\n|---|--:|--:|--:|")
    names = ("load", "load from rank 0", "export", "export a checkpoint", "merge")
    for name in names:
        peak, seconds = worst[f"{name} bytes"], worst[f"{name} s"]
        print(f"| {name.capitalize()} | {peak / MIB:.0f} MiB | {peak / model:.1%} | {seconds:.1f} s |")
    print(f"\n| Checkpoint of {RANKS * worst['saved bytes'] / 2**30:.1f} GiB | Time | Beside | Time | Ratio |")
    print("|---|--:|---|--:|--:|")
    for label, ours, beside, plain in (
        ("Pause for a save", worst["pause s"], "a copy in memory", worst["copy s"]),
        ("Whole save", worst["save s"], "a plain write and fsync", worst["write s"]),
        ("Resume, with checksums", worst["resume s"], "a plain read", worst["read s"]),
    ):
        print(f"| {label} | {ours:.2f} s | {beside} | {plain:.2f} s | {ours / plain:.2f} |")
    print(f"\nUnder a quarter of the model: {all(worst[f'{name} bytes'] < model / 4 for name in names)}.")
    print(f"Pause within 1.5 copies: {worst['pause s'] <= 1.5 * worst['copy s']}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="a small model, to see that the script runs")
    parser.add_argument("--folder", help="on the disk to measure; the default is the temporary folder")
    options = parser.parse_args()
    worst = {}

    def phase(count, work):
        for figures in Ranks(count, work).results(timeout=1800):
            worst.update({key: max(value, worst.get(key, 0)) for key, value in figures.items()})

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        root = Path(folder)
        (parameters,) = Ranks(0, lambda: write_model(root / "base", options.smoke)).results()
        phase(RANKS, lambda: load_and_export(root))
        shutil.rmtree(root / "exported")
        phase(0, lambda: on_one_process("merge", root / "adapter", root / "merged", merge=True))
        shutil.rmtree(root / "merged")
        phase(RANKS, lambda: save(root))
        phase(RANKS, lambda: resume(root))
        phase(0, lambda: on_one_process("export a checkpoint", root / "run" / "checkpoint-1", root / "exported"))
    report(parameters, worst)


if __name__ == "__main__":
    main()
