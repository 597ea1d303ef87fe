"""Real runs whose batches are the worst that their recipes allow, and what their allocator reached.

python -m tests.planning.reality      # prints the table in docs/planning.md
"""

import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from hf_fsdp2_trainer import FSDP2Trainer
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.timeline import peak
from hf_fsdp2_trainer.planning.trace import trace
from hf_fsdp2_trainer.recipe.loading import load_recipe
from tests.ranks import run_ranks
from tests.tiny import save_model, write_jsonl
from tests.tiny_vision import picture, row, save_vision_model

# Eight blocks, so that one of the planner's six stands for three.
BODY = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
# Of 16 experts on four ranks. Every token goes to every rank, and the first gets twice its share.
WORST_ROUTING = [0, 1, 2, 3, 4, 8, 12, 13]
CHOICES = {"experts": 4, "crowded": len(WORST_ROUTING)}
SIDES = (15 * 28, 5 * 28)  # pictures of 225 and 25 tokens, as in the planner's worst case for 256
# With no role headers, which would take tokens that the worst case gives to pictures.
BARE_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)


@dataclass(frozen=True)
class Case:
    model: str
    ranks: int
    checkpointing: str
    precision: str
    lora: bool = False
    more: tuple[str, ...] = ()
    scale: int = 1

    def __str__(self):
        words = [self.model, "lora" if self.lora else "full", self.ranks, self.checkpointing, self.precision]
        return "-".join(map(str, [*words, *(setting.split(".")[1] for setting in self.more)]))


CASES = [
    Case("text", 1, "none", "fp32"),
    Case("text", 2, "selective", "fp32"),
    Case("text", 4, "full", "mixed"),
    Case("text", 4, "full", "mixed", more=("sharding.replicas=2",)),
    Case("text", 2, "none", "mixed", lora=True, more=("sharding.quantize=nf4",)),
    Case("vocabulary", 2, "full", "bf16", more=("training.optim=adamw_torch_8bit",)),
    Case("vocabulary", 1, "selective", "bf16", lora=True),
    Case("vision", 1, "none", "fp32"),
    Case("vision", 2, "full", "mixed"),
    Case("vision", 1, "none", "mixed", lora=True),
    Case("vocabulary", 4, "none", "fp32", more=("data.max_length=16",)),  # the peak is in a collective
    Case("text", 2, "full", "mixed", more=("sharding.context_parallel=2", "sharding.mlp_chunk_tokens=32")),
    Case("text", 2, "full", "mixed", more=("sharding.checkpointed_blocks=5",)),
    Case("experts", 2, "full", "mixed"),
    Case("experts", 1, "none", "fp32"),
    Case("experts", 2, "none", "mixed", lora=True),
    Case("text", 4, "full", "mixed", more=("sharding.tensor_parallel=2",)),
    Case("text", 2, "none", "fp32", lora=True, more=("sharding.tensor_parallel=2",)),
    # Each rank of a group decodes the whole step's pictures. Beside a narrower model, that would be the peak.
    Case("vision", 2, "selective", "mixed", more=("sharding.tensor_parallel=2",), scale=3),
    Case("crowded", 4, "full", "mixed", more=("sharding.expert_parallel=4",)),
    Case("crowded", 4, "none", "fp32", lora=True, more=("sharding.expert_parallel=4",)),
    Case("crowded", 8, "full", "mixed", more=("sharding.expert_parallel=4", "sharding.mlp_chunk_tokens=256")),
]


def write_recipe(folder, case, scale=1):
    """Two steps of two micro-batches, in which every example is as long as it may be.

    `scale` adds heads and keeps their width, since flash attention takes none over 256.
    """
    body = {**BODY, "hidden_size": 128 * scale, "intermediate_size": 384 * scale}
    data = {"max_length": 256, "batch_size": 2 * case.ranks, "train_on": "all"}
    model = {"name": str(folder / "model")}
    if case.model == "vision":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
        text = body | {"num_attention_heads": 2 * scale, "rope_parameters": rope}
        text["num_key_value_heads"] = 2 if "sharding.tensor_parallel=2" in case.more else 1
        save_vision_model(
            folder / "model", text=text, vision={"depth": 7, "embed_dim": 128 * scale, "num_heads": 2 * scale}
        )
        (folder / "bare.jinja").write_text(BARE_TEMPLATE)
        model["chat_template"] = str(folder / "bare.jinja")
        for side in SIDES:
            picture(side, side).save(folder / f"{side}.png")
        example = row(*(("image", f"{side}.png") for side in SIDES), answer="ox")
        data["max_pixels"] = SIDES[0] ** 2
    else:
        vocabulary = {"vocab_size": 128256} if case.model == "vocabulary" else {}
        heads = {"num_attention_heads": 4 * scale, "num_key_value_heads": 2 * scale, "head_dim": 32}
        if case.model in CHOICES:
            body |= {"num_experts": 16, "num_experts_per_tok": CHOICES[case.model], "moe_intermediate_size": 96 * scale}
            save_model(folder / "model", "qwen3_moe", **body, **heads, output_router_logits=True)
            if case.model == "crowded":
                route_to(folder / "model", WORST_ROUTING)
        else:
            save_model(folder / "model", **body, **vocabulary, **heads)
        example = {"prompt": "Where?", "completion": "a red fox ran up " * 250}
    data["train"] = str(write_jsonl(folder / "train.jsonl", [example] * 4 * case.ranks))
    recipe = {
        "model": model,
        "lora": {"r": 8, **(ON_EXPERTS if case.model in CHOICES else {})} if case.lora else None,
        "data": data,
        "sharding": {"activation_checkpointing": case.checkpointing, "precision": case.precision},
        "training": {"output_dir": str(folder / "out"), "save_strategy": "no", "dataloader_num_workers": 0},
        "hardware": {"gpus": case.ranks},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "recipe.yaml", case.more)


def route_to(folder, experts):
    """Through a feature that every token has, and that the routers take for a bias."""
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 1000
    for name in [name for name in weights if name.endswith("mlp.gate.weight")]:
        weights[name][:, 0] = 0
        weights[name][experts, 0] = 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def planned(recipe, gpu=False):
    return run_ranks(0, lambda: sum(peak(trace(Job.of(recipe), gpu=gpu).spans, on_host=False).values()))[0]


def measured(recipe):
    """The most that any rank's allocator held, from before the model is built to after the last step."""

    def work():
        counter = ctypes.CDLL(os.environ["LD_PRELOAD"])
        counter.allocations_peak.restype = ctypes.c_long
        gc.collect()
        counter.allocations_start()
        FSDP2Trainer.from_recipe(recipe).train()
        return counter.allocations_peak()

    return max(run_ranks(recipe.hardware.gpus, work))


def compare(cases):
    """`{case: (planned, measured)}`, from a process that has the counter preloaded."""
    with tempfile.TemporaryDirectory() as folder:
        library, results = Path(folder, "allocations.so"), Path(folder, "results.json")
        source = Path(__file__).with_name("allocations.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        subprocess.run(
            [sys.executable, "-m", __spec__.name, results, json.dumps(list(map(astuple, cases)))],
            env={**os.environ, "LD_PRELOAD": str(library), "OMP_NUM_THREADS": "1", "HF_ASSETS_CACHE": folder},
            cwd=Path(__file__).parents[2],
            check=True,
        )
        return dict(zip(cases, json.loads(results.read_text()), strict=True))


def _one(case):
    with tempfile.TemporaryDirectory() as folder:
        recipe = write_recipe(Path(folder), case, case.scale)
        return planned(recipe), measured(recipe)


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[1]).write_text(json.dumps([_one(Case(*fields)) for fields in json.loads(sys.argv[2])]))
    else:
        rows = [
            f"| {case} | {plan / 2**20:.1f} MiB | {real / 2**20:.1f} MiB | {plan / real - 1:+.1%} |"
            for case, (plan, real) in compare(CASES).items()
        ]
        print("| Run | Planned | Measured | Error |", "| --- | --- | --- | --- |", *rows, sep="\n")
