"""A checkpoint from one layout of the ranks resumes in any other, on the same curve."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from hf_fsdp2_trainer.checkpoint import state
from hf_fsdp2_trainer.commands import export
from tests.checkpoint.runs import At, make, metrics, result, run, write_recipe
from tests.checkpoint.test_released import FIXTURE, here  # noqa: F401
from tests.ranks import run_ranks
from tests.tiny import read_jsonl

# Large enough for 8-bit states, whose blocks of 64 columns a tensor group cuts, and whose blocks of 256 it does not.
SHAPE = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
MODELS = {"llama": SHAPE | {"tie_word_embeddings": True}, "qwen3_moe": SHAPE | EXPERTS}
KEYS = {
    "llama": ("replicas", "context_parallel", "tensor_parallel"),
    "qwen3_moe": ("replicas", "context_parallel", "tensor_parallel", "expert_parallel"),
}
EIGHT_BIT = "training.optim=adamw_torch_8bit"
# With how closely two layouts agree. In bf16 they round their sums differently.
KINDS = {
    "8bit": ([EIGHT_BIT], 1e-4),
    "lora": (["lora.r=4"], 1e-5),
    "bf16": ([EIGHT_BIT, "sharding.precision=bf16"], 2e-2),
    "full": ([], 1e-5),
}


def layouts(ranks, keys):
    for sizes in itertools.product((1, 2, 4), repeat=len(keys)):
        layout = dict(zip(keys, sizes, strict=True))
        sharing = math.prod(layout.get(key, 1) for key in ("context_parallel", "tensor_parallel"))
        splitting = [size for key, size in layout.items() if key not in ("replicas", "context_parallel")]
        if not any(ranks % count for count in (sharing, *(size * layout["replicas"] for size in splitting))):
            yield layout


def splits_weights(layout):
    return any(size > 1 for key, size in layout.items() if key not in ("replicas", "context_parallel"))


def draw_case(seed):
    draw = random.Random(seed)
    family, ranks = draw.choice(list(MODELS)), draw.choice([2, 4])
    pairs = itertools.product(layouts(4, KEYS[family]), layouts(ranks, KEYS[family]))
    first, second = draw.choice([pair for pair in pairs if pair[0] != pair[1] and any(map(splits_weights, pair))])
    return family, list(KINDS)[seed % len(KINDS)], first, ranks, second


def settings(kind, layout):
    fixed = ["training.max_steps=4", "training.save_steps=2", "training.adam_epsilon=1e-4", "data.eval=null"]
    return [*fixed, *KINDS[kind][0], *(f"sharding.{key}={size}" for key, size in layout.items())]


class StateAtStep3(TrainerCallback):
    def on_step_begin(self, args, progress, control, model, optimizer, **_):
        if progress.global_step == 2:
            tensors = dict(model.named_parameters()) | state.optimizer_state(model, optimizer)[0]
            self.whole = {
                name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
                for name, each in sorted(tensors.items())
            }


def train(folder, out, kind, layout, checkpoint=None):
    seen = StateAtStep3()
    trainer = make(folder / "recipe.yaml", folder / out, *settings(kind, layout), callbacks=[seen])
    trainer.train(checkpoint and str(folder / checkpoint))
    trainer.save_model()
    if trainer.is_world_process_zero():
        torch.save(seen.whole, folder / f"{out}.pt")


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(1), id="one"), pytest.param([*range(1, 12), 34, 38], id="many", marks=pytest.mark.slow)],
)
def test_saved_in_one_layout_and_resumed_in_another(tmp_path, seeds):
    cases = {tmp_path / str(seed): draw_case(seed) for seed in seeds}
    for folder, (family, *_) in cases.items():
        write_recipe(folder, family=family, **MODELS[family])

    def resume(count):
        for folder, (_, kind, _, ranks, layout) in cases.items():
            if ranks == count:
                train(folder, "second", kind, layout, "first/checkpoint-2")

    def on_four():
        for folder, (_, kind, layout, *_) in cases.items():
            train(folder, "first", kind, layout)
        resume(4)

    run_ranks(4, on_four)
    run_ranks(2, lambda: resume(2))
    for folder, case in cases.items():
        kind, first, second = case[1], folder / "first", folder / "second"
        torch.testing.assert_close(*(torch.load(f"{each}.pt") for each in (first, second)), rtol=0, atol=0)
        for ours, theirs in zip(metrics(second)[-2:], metrics(first)[-2:], strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=KINDS[kind][1]), case
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=10 * KINDS[kind][1]), case
        for run_folder, layout in ((first, case[2]), (second, case[4])):
            files = [run_folder / "checkpoint-4" / name for name in ("manifest.json", "run.json")]
            versions = {json.loads(file.read_text()).get("format_version", 1) for file in files}
            assert layout["tensor_parallel"] == 1 or versions == {2}, case
            assert splits_weights(layout) or versions == {1}, case
        export.run(str(second / "checkpoint-4"), str(folder / "exported"))
        torch.testing.assert_close(result(folder / "exported"), result(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ["sharding.tensor_parallel=2"]),
        pytest.param(4, ["sharding.tensor_parallel=2", "sharding.context_parallel=2"], marks=pytest.mark.slow),
    ],
    ids=["tensor", "tensor and context"],
)
def test_released_checkpoints_resume_in_new_layouts(here, ranks, layout):  # noqa: F811
    runs = {"full": [], "8bit": [EIGHT_BIT]}
    not_again = [At(2, pytest.fail)]
    run_ranks(ranks, lambda: [run("recipe.yaml", name, *runs[name], *layout, callbacks=not_again) for name in runs])
    for name in runs:
        for ours, theirs in zip(metrics(Path(name)), read_jsonl(FIXTURE / f"{name}.jsonl"), strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-4), name
