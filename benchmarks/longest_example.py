"""Rewrites the table of the longest example that fits, in docs/long-context.md. Every figure is simulated.

    python benchmarks/longest_example.py

Needs no GPU and no network, and takes about ten minutes.
"""

import functools
import math
from bisect import bisect_right

from plan_tables import ROOT, plan, rewrite, table

from hf_fsdp2_trainer.planning.planner import FRAGMENTATION
from hf_fsdp2_trainer.planning.timeline import ACTIVATIONS, peak
from hf_fsdp2_trainer.planning.wording import verdict

GPUS = (1, 8, 32)
LEAN = ["sharding.activation_offload=true", "hardware.host_memory=2TiB"]
MODELS = {
    "Llama 8B, full, CPU offload": ("llama-8b-full", "sharding.cpu_offload=true"),
    "Llama 70B, LoRA, CPU offload": ("llama-70b-lora-128k", "sharding.cpu_offload=true"),
    "Llama 70B, full, bf16 and 8-bit states": ("llama-70b-full-1node-128k",),
}
LENGTHS = [digits * 2**power for power in range(8, 17) for digits in range(16, 32)]
"""Tokens on one GPU, from 4,096 up. Each is at most a sixteenth more than the one before."""


def longest(gpus, recipe, *settings):
    @functools.cache
    def at(tokens):
        group = [f"hardware.gpus={gpus}", f"sharding.context_parallel={gpus}", f"data.max_length={tokens * gpus}"]
        found = plan(recipe, [*settings, *LEAN, *group, f"sharding.mlp_chunk_tokens={tokens // 8}"])
        print(f"{recipe} on {gpus}, {tokens * gpus:,} tokens: {verdict(found)}", flush=True)
        return found

    fits, too_long, place = -1, len(LENGTHS), LENGTHS.index(32768)
    while too_long - fits > 1:
        found = at(LENGTHS[place])
        fits, too_long = (place, too_long) if found.fits else (fits, place)
        # Long traces are slow, so each says where to look next.
        place = min(max(bisect_right(LENGTHS, extrapolated(found, LENGTHS[place])) - 1, fits + 1), too_long - 1)
    return (LENGTHS[fits] * gpus, at(LENGTHS[too_long]).spare_bytes >= 0) if fits >= 0 else None


def extrapolated(found, tokens):
    """The limit, if activations grow in proportion. Pinned memory on the host grows in powers of two."""
    hardware = found.job.hardware
    by_gpu = tokens * (1 + found.spare_bytes / ((1 + FRAGMENTATION) * found.breakdown[ACTIVATIONS]))
    offloaded = peak(found.trace.spans, on_host=True)[ACTIVATIONS] * hardware.ranks_per_node
    times = 1 + (hardware.host_memory_bytes - found.node_bytes) / max(offloaded, 1)
    return min(by_gpu, 2 ** (math.ceil(math.log2(tokens)) + math.floor(math.log2(max(times, 0.5)))))


def cell(gpus, settings):
    if (found := longest(gpus, *settings)) is None:
        return "does not fit"
    return f"{found[0]:,}" + " (host)" * found[1]


if __name__ == "__main__":
    rows = [[name, *(cell(gpus, settings) for gpus in GPUS)] for name, settings in MODELS.items()]
    header = ["Tokens, simulated", *(f"{gpus} GPU{'s' * (gpus > 1)}" for gpus in GPUS)]
    rewrite(ROOT / "docs" / "long-context.md", "longest", table(header, rows))
