"""Rewrites what is simulated: each recipe's header, its row in README.md, and the memory options in docs/memory.md.

    python benchmarks/plan_tables.py                       # everything, in about half an hour
    python benchmarks/plan_tables.py llama-70b-lora        # only these recipes
    python benchmarks/plan_tables.py options               # only the memory options

Needs no GPU and no network.
"""

import re
import sys
import textwrap
from pathlib import Path

from hf_fsdp2_trainer.planning import wording
from hf_fsdp2_trainer.planning.fit import Search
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
    "qwen2-vl-72b-full-128gpu": "the same batch, tensor parallelism",
    "qwen2-vl-72b-full-1node": "bf16 with stochastic rounding, 8-bit states",
    "qwen2-vl-72b-lora": "LoRA, bf16 base",
    "qwen2-vl-72b-lora-32k": "LoRA, 32,768 tokens of video an example",
    "qwen3-30b-a3b-full": "mixture of experts, mixed precision, AdamW",
    "qwen3-235b-a22b-full": "expert parallelism, bf16 with stochastic rounding, 8-bit states",
    "qwen3-235b-a22b-lora": "LoRA on attention and experts",
    "gpt-oss-120b-lora": "LoRA on attention and experts",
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
    ("+ `micro_batch_tokens: 16384`, the whole step", ["data.micro_batch_tokens=16384"], False),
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
    print(f"Rewrote {name} in {path.relative_to(ROOT)}.", flush=True)


def per_gpu(one):
    return f"{one.speed().tokens_per_second / one.job.hardware.gpus:,.0f}"


def write_header(name, shipped, fastest, in_fp8):
    """The estimates are the last lines of the comment at the top."""
    lines = [f"Estimated on H100, not measured: {per_gpu(shipped)} tokens/s a GPU."]
    if fastest.overrides:
        lines.append(f"At this length, `plan --fit` finds {per_gpu(fastest)} with:")
        lines += textwrap.wrap(
            " ".join(wording.spelled(fastest.overrides)), 116, initial_indent="  ", subsequent_indent="  "
        )
    else:
        lines.append("`plan --fit` finds nothing faster.")
    if in_fp8 is None:
        lines.append("sharding.fp8 can't be used with a 4-bit base.")
    else:
        room = "" if in_fp8.fits else f", but is {size(-in_fp8.spare_bytes)} short of memory"
        lines.append(f"sharding.fp8=true, which changes the numbers, gives {per_gpu(in_fp8)}{room}.")
    path = ROOT / "recipes" / f"{name}.yaml"
    header, rest = re.fullmatch(r"((?:#[^\n]*\n)*)(.*)", path.read_text(), re.DOTALL).groups()
    path.write_text(header.partition("# Estimated")[0] + "".join(f"# {line}\n" for line in lines) + rest)


def recipe_row(name):
    """Also writes the recipe's header."""
    one, how = plan(name), RECIPES[name]
    print(name, flush=True)
    fastest = Search(one, report=lambda tried: print(wording.trial(tried), flush=True)).best()
    in_fp8 = None if one.job.sharding.quantize else plan(name, ["sharding.fp8=true"])
    write_header(name, one, fastest, in_fp8)
    if one.job.sharding.cpu_offload:
        how += f" ({size(one.node_bytes)} of host memory)"
    memory = f"{gib(one.peak_bytes)} / {gib(one.peak_bytes + one.reserve_bytes)}" + " (over)" * (not one.fits)
    speeds = [(per_gpu(each) if each.fits else "no room") if each else "refused" for each in (one, fastest, in_fp8)]
    return [f"[`{name}`](recipes/{name}.yaml)", one.job.hardware.gpus, how, memory, *speeds]


def update_recipe(name):
    """The table's other rows stay as they are."""
    row, page = recipe_row(name), ROOT / "README.md"
    found = re.findall(r"^\| (\[`([\w-]+)`\]\(recipes/.*) \|$", page.read_text(), re.MULTILINE)
    rows = {key: cells.split(" | ") for cells, key in found} | {name: row}
    header = ["Recipe", "80 GB GPUs", "How", "Simulated GiB: peak / with reserve"]
    header += ["Estimated tokens/s an H100", "With `--fit`", "With `fp8`"]
    rewrite(page, "recipes", table(header, [rows[key] for key in RECIPES if key in rows]))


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
    names = sys.argv[1:] or ["options", *RECIPES]
    if unknown := set(names) - {"options", *RECIPES}:
        raise SystemExit(f"There is no {', '.join(sorted(unknown))}. Name any of: options, {', '.join(RECIPES)}.")
    for name in names:
        if name == "options":
            rewrite(ROOT / "docs" / "memory.md", "options", option_table())
        else:
            update_recipe(name)
