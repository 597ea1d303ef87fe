"""Holds the planner's speed estimate against published runs, and charts it from 8 to 1,024 GPUs.

    python benchmarks/scale_on_paper.py

Rewrites two tables in docs/planning.md, and docs/scale.svg. Needs no GPU, and takes about five minutes.
"""

from dataclasses import replace

import matplotlib.pyplot as plt
from plan_tables import ROOT, plan, rewrite, table

from hf_fsdp2_trainer.runtime.gpus import GPUS

TUNE = [
    *("hardware.gpus=8", "data.batch_size=16", "data.max_length=2048", "data.micro_batch_tokens=4096"),
    *("lora.target_modules=[q_proj, k_proj, v_proj]", "lora.lora_dropout=0"),
]
EAGER, FLOAT8 = "sharding.compile=false", "sharding.fp8=true"
# torchtitan's cards had HBM2e memory of 2.4 TB/s. Their 500 W limit is not modelled.
TITAN_H100 = replace(GPUS["H100"], memory_rate=2.4e12)


def titan(gpus, *more):
    """Two examples of 8,192 tokens on each GPU."""
    sizes = [f"hardware.gpus={gpus}", f"data.batch_size={2 * gpus}", "data.max_length=8192"]
    settings = [*sizes, "data.micro_batch_tokens=16384", "sharding.activation_checkpointing=selective", *more]
    return "llama-8b-full", settings, TITAN_H100


def titan_70b(*more):
    """Sixteen examples of 8,192 tokens in each tensor group."""
    sizes = ["hardware.gpus=256", "data.batch_size=512", "data.max_length=8192", "data.micro_batch_tokens=16384"]
    return "llama-70b-full", [*sizes, "sharding.tensor_parallel=8", *more], TITAN_H100


# Tokens/s a GPU. The recipes compile.
PUBLISHED = [
    ("torchtune, Llama 3.1 70B LoRA, 8 A100, compiled", 3497 / 8, "llama-70b-lora", TUNE, GPUS["A100"]),
    ("torchtitan, Llama 3.1 8B, 8 H100", 5762, *titan(8, EAGER)),
    ("The same, compiled", 6667, *titan(8)),
    ("The same, compiled, float8", 8532, *titan(8, FLOAT8)),
    ("torchtitan, Llama 3.1 8B, 128 H100, compiled", 6514, *titan(128)),
    ("The same, float8", 8380, *titan(128, FLOAT8)),
    ("torchtitan, Llama 3.1 70B, 256 H100, tensor groups of 8, compiled", 597.3, *titan_70b()),
    ("The same, float8", 809.8, *titan_70b(FLOAT8)),
]

COUNTS = [8, 16, 32, 64, 128, 256, 512, 1024]
# The recipe, and the GPUs that HSDP shards one replica over.
MODELS = {"Llama 70B": ("llama-70b-full", 32), "Llama 8B": ("llama-8b-full", 8)}
NETWORKS = (400, 100)


def published_table():
    rows = []
    for label, theirs, recipe, overrides, gpu in PUBLISHED:
        one = plan(recipe, overrides)
        ours = one.speed(gpu).tokens_per_second / one.job.hardware.gpus
        rows.append([label, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs - 1:+.0%}"])
    return table(["Run", "Published tokens/s a GPU", "Estimate", "Error"], rows)


def scale(recipe, shards):
    """Tokens/s for each GPU, by layout and network, with one full micro-batch on each GPU."""
    lines = {}
    for gpus in COUNTS:
        for layout, replicas in [("FSDP", 1), *[("HSDP", gpus // shards)] * (gpus > shards)]:
            sizes = [f"hardware.gpus={gpus}", f"data.batch_size={gpus}", f"sharding.replicas={replicas}"]
            one = plan(recipe if gpus >= shards else f"{recipe}-1node", sizes)
            assert one.fits
            for network in NETWORKS:
                on_it = replace(one, job=one.job.changed({"hardware.network": network}))
                lines.setdefault((layout, network), {})[gpus] = on_it.speed().tokens_per_second / gpus
    return dict(sorted(lines.items(), key=lambda line: (-line[0][1], line[0][0])))


def draw(models, path):
    plt.rcParams.update({"svg.hashsalt": "scale", "svg.fonttype": "none"})
    figure, panels = plt.subplots(1, len(models), figsize=(10, 3.8), layout="constrained")
    for axes, (model, lines) in zip(panels, models.items(), strict=True):
        for (layout, network), speeds in lines.items():
            style = f"C{NETWORKS.index(network)}o" + ("-" if layout == "FSDP" else "--")
            axes.plot(list(speeds), list(speeds.values()), style, label=f"{layout}, {network} Gbit/s")
        axes.set_xscale("log", base=2)
        axes.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS])
        axes.set(title=model, xlabel="H100 GPUs", ylabel="tokens/s for each GPU")
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    panels[0].legend()
    figure.suptitle("Full fine-tune: an estimate, not a measurement")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    page = ROOT / "docs" / "planning.md"
    rewrite(page, "published", published_table())
    models = {model: scale(*settings) for model, settings in MODELS.items()}
    rows = [
        [
            f"{model}, {layout}, {network} Gbit/s",
            *(f"{speeds[n]:,.0f}" if n in speeds else "" for n in COUNTS),
        ]
        for model, lines in models.items()
        for (layout, network), speeds in lines.items()
    ]
    rewrite(page, "scale", table(["Tokens/s for each GPU", *(f"{count:,}" for count in COUNTS)], rows))
    draw(models, page.with_name("scale.svg"))
