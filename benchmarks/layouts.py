"""Rewrites the table in docs/scaling.md: the same jobs in several layouts of the GPUs.

    python benchmarks/layouts.py            # every row
    python benchmarks/layouts.py 235B       # rows whose job or layout has that text, and those that the page lacks

Needs no GPU and no network, and takes about ten seconds a row.
"""

import sys

from plan_tables import ROOT, gib, plan, rewrite, table

from hf_fsdp2_trainer.planning.timeline import GATHERED

PAGE = ROOT / "docs" / "scaling.md"
HEADER = ["Job", "Layout", "Gathered, GiB", "Peak, GiB", "Step, s", "Idle", "Waiting", "Tokens/s a GPU"]

WIDE = ["hardware.gpus=128"]
TENSOR = ["sharding.tensor_parallel=8"]
MIXTURE, WHOLE = "qwen3-235b-a22b-full", "sharding.expert_parallel=1"
SMALL_BATCH = ["data.batch_tokens=115000", "data.micro_batch_tokens=4096"]

# For each job, its layouts: what to call one, its recipe, and overrides.
JOBS = {
    "Qwen2-VL 72B, 115,000 tokens a step, 128 GPUs": [
        ("plain FSDP", "qwen2-vl-72b-full", WIDE),
        ("context 4", "qwen2-vl-72b-full", [*WIDE, "sharding.context_parallel=4"]),
        ("tensor 8", "qwen2-vl-72b-full-128gpu", ["sharding.reshard_after_forward=true"]),
        ("tensor 8, kept gathered (the recipe)", "qwen2-vl-72b-full-128gpu", []),
    ],
    "The same, 32 GPUs": [
        ("plain FSDP (the recipe)", "qwen2-vl-72b-full", []),
        ("tensor 8", "qwen2-vl-72b-full", [*TENSOR, "data.micro_batch_tokens=4096"]),
    ],
    "Llama 70B LoRA, examples of 131,072 tokens, 8 GPUs": [
        ("context 8 (the recipe)", "llama-70b-lora-128k", []),
        ("tensor 8", "llama-70b-lora-128k", [*TENSOR, "sharding.context_parallel=1"]),
    ],
    "Qwen3-235B, 460,000 tokens a step, 32 GPUs": [
        ("plain FSDP", MIXTURE, [WHOLE]),
        ("plain FSDP, micro-batches of 4,096", MIXTURE, [WHOLE, "data.micro_batch_tokens=4096"]),
        ("plain FSDP, activations offloaded", MIXTURE, [WHOLE, "sharding.activation_offload=true"]),
        ("expert 4 (the recipe)", MIXTURE, []),
        ("expert 8", MIXTURE, ["sharding.expert_parallel=8"]),
        ("expert 32, across nodes", MIXTURE, ["sharding.expert_parallel=32"]),
    ],
    "Qwen3-235B, 115,000 tokens a step, 32 GPUs": [
        ("plain FSDP", MIXTURE, [WHOLE, *SMALL_BATCH]),
        ("expert 8", MIXTURE, ["sharding.expert_parallel=8", *SMALL_BATCH]),
    ],
}


def figures(one):
    speed, idle = one.speed(), max(0, 1 - one.busy_groups / one.groups)
    memory = gib(one.breakdown[GATHERED]), gib(one.peak_bytes) + " (over)" * (not one.fits)
    rate = speed.tokens_per_second / one.job.hardware.gpus
    return [*memory, f"{speed.step_seconds:.2f}", f"{idle:.0%}", f"{speed.waiting_share:.0%}", f"{rate:,.0f}"]


def on_the_page():
    """The figures by job and layout. A job is named in its first row only."""
    lines = PAGE.read_text().split("<!-- layouts:")[1].splitlines()[3:]
    found, job = {}, ""
    for named, layout, *cells in ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines):
        job = named or job
        found[job, layout] = cells
    return found


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    kept = {key: cells for key, cells in on_the_page().items() if not any(word in " ".join(key) for word in words)}
    rows = [
        ["" if number else job, layout, *(kept.get((job, layout)) or figures(plan(recipe, overrides)))]
        for job, layouts in JOBS.items()
        for number, (layout, recipe, overrides) in enumerate(layouts)
    ]
    rewrite(PAGE, "layouts", table(HEADER, rows))
