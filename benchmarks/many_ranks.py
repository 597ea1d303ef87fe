"""What one rank pays for the others, at 32 and 1,024 simulated ranks. Prints the table in docs/cluster.md.

    python benchmarks/many_ranks.py

One process stands for all ranks. Takes about a minute, and needs 20,000 open files.
"""

import json
import os
import pickle
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from hf_fsdp2_trainer.checkpoint import shard_index
from hf_fsdp2_trainer.data.batch.packing import deal
from hf_fsdp2_trainer.runtime.region import Region
from hf_fsdp2_trainer.weights.stored import held, write_safetensors

COUNTS = (32, 1024)
SOCKET_COUNTS = (32, 256, 1024)  # each is a real gloo rank, with several threads
# The rows of Llama 70B's tensors. Each is given one column, since only the bookkeeping is timed.
BLOCK = {"q_proj": 8192, "k_proj": 1024, "v_proj": 1024, "o_proj": 8192, "gate_proj": 28672, "up_proj": 28672}
BLOCK |= {"down_proj": 8192, "input_layernorm": 8192, "post_attention_layernorm": 8192}
WEIGHTS = {f"model.layers.{layer}.{name}.weight": rows for layer in range(80) for name, rows in BLOCK.items()}
WEIGHTS |= {"model.embed_tokens.weight": 128256, "model.norm.weight": 8192, "lm_head.weight": 128256}
FORMS = ("weights/{}", "optimizer/{}/exp_avg", "optimizer/{}/exp_avg_sq")
TENSORS = {form.format(name): rows for name, rows in WEIGHTS.items() for form in FORMS}


def timed(work):
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def sockets(count):
    """Real gloo ranks, as threads, in one group. They use the collectives of a step, of `on_main` and of a save."""
    store, ports = dist.HashStore(), psutil.Process().net_connections

    def be_rank(rank):
        group = dist.ProcessGroupGloo(store, rank, count, timedelta(seconds=300))
        own = torch.ones(1, dtype=torch.float64)
        group.allreduce([own]).wait()
        group.broadcast([own]).wait()
        group.gather([[own.clone() for _ in range(count)]] if rank == 0 else [], [own]).wait()
        assert own.item() == count
        return group

    with ThreadPoolExecutor(count) as threads:
        groups = list(threads.map(be_rank, range(count)))
    return sum(each.status == "ESTABLISHED" for each in ports()) / len(groups)


def pieces(rank, count):
    def piece(rows):
        each = -(-rows // count)
        own = range(min(rank * each, rows), min((rank + 1) * each, rows))
        return (rows, 1), torch.float32, Region(((own,) if own else (), (range(1),)), (count, 1), 0, 1)

    kinds = {rows: piece(rows) for rows in set(TENSORS.values())}
    return {name: kinds[rows] for name, rows in TENSORS.items()}


def save_and_resume(count):
    sent = [pickle.dumps(shard_index.groups_of(pieces(rank, count), rank)) for rank in range(count)]
    index, merging = timed(lambda: shard_index.merged([group for each in sent for group in pickle.loads(each)]))
    with tempfile.TemporaryDirectory() as name:
        # Only this rank's file exists, so reading any other would fail.
        folder, own = Path(name), pieces(1, count)
        values = {key: held(torch.ones(region.shape)) for key, (_, _, region) in own.items()}
        write_safetensors(folder / shard_index.shard_name(1, 0), values)
        (folder / shard_index.INDEX).write_bytes(index)

        def resume():
            saved = shard_index.indexed_tensors(folder)
            return all(saved[key].part(region).all() for key, (_, _, region) in own.items())

        whole, reading = timed(resume)
    assert whole
    assert len(json.loads(index)) < 10
    return {
        "What a rank sends rank 0 at a save": f"{len(sent[1]) / 1024:.0f} KiB",
        "Rank 0 checks it all, and makes the index": f"{merging:.2f} s",
        "The index": f"{len(index) / 1024:.0f} KiB",
        "A rank finds and reads its tensors at a resume": f"{reading:.2f} s",
    }


def packing(count):
    """The slowest of three spreads of length, with costs that do not quite follow the lengths."""
    draw, size, seconds = np.random.RandomState(0), 16 * count, []
    for lengths in (draw.randint(50, 4096, size), draw.randint(50, 1000, size), draw.lognormal(6.8, 0.7, size)):
        lengths = lengths.clip(2, 4096).astype(int)
        costs = (lengths * (1 + lengths / 1e5 + 0.2 * draw.rand(size))).tolist()
        seconds.append(timed(lambda lengths=lengths, costs=costs: deal(lengths.tolist(), costs, count, 4096))[1])
    return {"Packing a step of 16 examples a rank": f"{max(seconds):.2f} s"}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    columns = [save_and_resume(count) | packing(count) for count in COUNTS]
    print("| |", " | ".join(f"{count:,} ranks" for count in COUNTS), "|\n|---|--:|--:|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(column[row] for column in columns), "|", flush=True)
    os.environ |= {"TORCH_GLOO_LAZY_INIT": "1", "GLOO_SOCKET_IFNAME": "lo"}  # the trainer sets the first from 64 ranks
    for count in SOCKET_COUNTS:
        print(f"In a gloo group of {count} ranks, the mean rank has {sockets(count):.1f} sockets.", flush=True)
