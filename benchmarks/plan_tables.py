"""Rewrites the simulated tables: the recipes in README.md, and the memory options in docs/memory.md.

    python benchmarks/plan_tables.py

Needs no GPU and no network, and takes about two minutes.
"""

import re
from pathlib import Path

from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.planner import Plan
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.console import size

ROOT = Path(__file__).parents[1]

RECIPES = {
    "llama-70b-full": "mixed precision, AdamW",
    "llama-70b-full-1node": "bf16 with stochastic rounding, 8-bit states",
    "llama-70b-full-offload": "mixed precision, CPU offload",
    "llama-70b-lora": "LoRA, bf16 base",
    "llama-70b-qlora": "LoRA, 4-bit base",
    "llama-70b-dpo-1node": "DPO, bf16 with stochastic rounding, 8-bit states",
    "llama-70b-dpo-lora": "DPO, LoRA, bf16 base",
    "llama-70b-full-1node-128k": "131,072 tokens an example, context parallelism",
    "llama-70b-lora-128k": "LoRA, 131,072 tokens an example",
    "qwen2-vl-72b-full": "mixed precision, AdamW",
    "qwen2-vl-72b-full-1node": "bf16 with stochastic rounding, 8-bit states",
    "qwen2-vl-72b-lora": "LoRA, bf16 base",
    "qwen2-vl-72b-lora-32k": "LoRA, 32,768 tokens of video an example",
    "llama-8b-full": "mixed precision, AdamW",
    "qwen2-vl-7b-lora": "LoRA, bf16 base",
}

# Each row is the one before it and one more option, unless it starts afresh.
START = ["hardware.gpus=8", "sharding.activation_checkpointing=none"]
OPTIONS = [
    ("Mixed precision, AdamW, no activation checkpointing", [], False),
    ("+ `activation_checkpointing: selective`", ["sharding.activation_checkpointing=selective"], False),
    ("+ `activation_checkpointing: full` (the default)", ["sharding.activation_checkpointing=full"], False),
    ("+ `optim: adamw_torch_8bit`", ["training.optim=adamw_torch_8bit"], False),
    ("+ `precision: bf16`", ["sharding.precision=bf16"], False),
    ("+ `activation_offload: true`", ["sharding.activation_offload=true"], False),
    ("The default + `cpu_offload: true`", ["sharding.cpu_offload=true"], True),
    ("The default + `lora: {r: 16}`", ["lora={r: 16}"], True),
    ("+ `quantize: nf4`", ["sharding.quantize=nf4"], False),
]


def plan(recipe, overrides=()):
    return Plan.of(Job.of(load_recipe(recipe, list(overrides))))


def gib(count):
    return f"{count / 2**30:.1f}"


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def rewrite(path, name, text):
    """Replace what stands between the two markers called `name`."""
    marked = re.compile(rf"(<!-- {name}:start -->).*?(<!-- {name}:end -->)", re.DOTALL)
    page, found = marked.subn(lambda match: f"{match[1]}\n{text}\n{match[2]}", path.read_text())
    if found != 1:
        raise SystemExit(f"{path} needs one pair of <!-- {name}:start --> and <!-- {name}:end -->")
    path.write_text(page)
    print(f"{path.relative_to(ROOT)}\n{text}\n")


def recipe_table():
    rows = []
    for name, how in RECIPES.items():
        one = plan(name)
        if one.job.sharding.cpu_offload:
            how += f" ({size(one.node_bytes)} of host memory)"
        peak, needed = gib(one.peak_bytes), gib(one.peak_bytes + one.reserve_bytes)
        link = f"[`{name}`](recipes/{name}.yaml)"
        rows.append([link, one.job.hardware.gpus, how, f"{peak} GiB", f"{needed} GiB" + " (over)" * (not one.fits)])
    header = ["Recipe", "80 GB GPUs", "How", "Simulated peak", "With reserve, of 79 GiB"]
    return table(header, rows)


def option_table():
    rows, overrides = [], START
    for label, more, afresh in OPTIONS:
        overrides = (START[:1] if afresh else overrides) + more
        one = plan("llama-70b-full", overrides)
        parts = [gib(count) for count in one.breakdown.values()]
        speed = f"{one.speed().tokens_per_second:,.0f}"
        rows.append([label, *parts, f"**{gib(one.peak_bytes)}**", "yes" if one.fits else "no", speed])
    kinds = ["Weights", "Gradients", "Optimizer", "Gathered", "Activations"]
    return table(["Settings", *kinds, "Peak", "Fits", "Tokens/s"], rows)


if __name__ == "__main__":
    rewrite(ROOT / "docs" / "memory.md", "options", option_table())
    rewrite(ROOT / "README.md", "recipes", recipe_table())
