"""The table of cards, and what a plan says where its question may not be the user's."""

from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_fsdp2_trainer.planning import wording
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.planner import Plan
from hf_fsdp2_trainer.planning.trace import heaviest_batch
from hf_fsdp2_trainer.recipe.hardware_config import Hardware
from hf_fsdp2_trainer.recipe.loading import load_recipe
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.runtime.gpus import GPUS, card_name, peak_flops

DRIVERS_NAMES = {
    "NVIDIA A100-SXM4-80GB": "A100",
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA A100 80GB PCIe": "A100-PCIE",
    "NVIDIA A100-PCIE-40GB": "A100-PCIE-40GB",
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA H100 PCIe": "H100-PCIE",
    "NVIDIA H100 NVL": "H100-NVL",
    "NVIDIA H200": "H200",
    "NVIDIA H200 NVL": "H200-NVL",
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA B200": "B200",
    "NVIDIA L40S": "L40S",
    "NVIDIA GeForce RTX 4090": "RTX-4090",
    "NVIDIA GeForce RTX 5090": "RTX-5090",
}
RATES = "hardware.gpu={tflops: 121, memory_bandwidth: 300}"


def hardware(*overrides):
    return load_recipe("llama-70b-full", overrides).hardware


def untraced(*overrides):
    """A plan with only what its batch and its warnings read."""
    job = Job.of(load_recipe("llama-70b-full", overrides))
    return Plan(job, SimpleNamespace(tokens=job.budget, splittable=True))


def test_plan_and_mfu_share_one_table():
    assert set(DRIVERS_NAMES.values()) == set(GPUS)
    for name, key in DRIVERS_NAMES.items():
        assert Hardware(gpu=name).gpu == Hardware(gpu=key.lower()).gpu == key
        assert peak_flops(name) == Hardware(gpu=key).card.flops
    assert hardware("hardware.gpu=4090").gpu == hardware("hardware.gpu=rtx4090").gpu == "RTX-4090"
    others = ("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA L40", "NVIDIA GB200")
    assert [card_name(name) for name in others] == [None] * 4


def test_the_page_lists_every_card_as_it_is():
    page = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()
    for name, card in GPUS.items():
        assert f"| `{name}` | {card.memory // 2**30} | {card.flops / 1e12:,g} |" in page


def test_an_unknown_card_is_given_by_its_rates(tmp_path):
    recipe = load_recipe("llama-70b-full", [RATES, "hardware.memory=22GiB"])
    card = recipe.hardware.card
    assert (card.flops, card.memory_rate, card.link_rate, card.fp8_flops) == (121e12, 300e9, 32e9, None)
    assert untraced(RATES, "hardware.memory=22GiB").job.changed({"hardware.gpus": 2}).hardware.card == card
    recipe.write(tmp_path / "again.yaml", make_dataclass("NoArguments", [])())
    assert load_recipe(tmp_path / "again.yaml", ["training.output_dir=out"]).hardware == recipe.hardware


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("V100", "RTX-5090, or give its rates"),
        ("true", "give its rates"),
        ("{tflops: 121}", "memory_bandwidth: Field required"),
        ("{tflops: 0, memory_bandwidth: 1}", "tflops: Input should be greater than 0"),
        ("{tflops: 1, memory_bandwidth: 1, speed: 2}", "speed: "),
    ],
)
def test_a_bad_card_gets_one_message(value, says):
    with pytest.raises(UserError, match=f"hardware.gpu: .*{says}"):
        hardware(f"hardware.gpu={value}")


def test_another_card_brings_its_own_memory_unless_that_is_given_too(tmp_path):
    assert hardware("hardware.gpu=L40S").memory == "44GiB"
    assert hardware("hardware.gpu=A100").memory == "79GiB"
    assert hardware("hardware.memory=40GiB", "hardware.gpu=L40S").memory == "40GiB"
    for section, memory in [("{gpu: B200}", "178GiB"), ("{gpu: H100}", "80GiB"), ("{gpu: H100, memory: 9GB}", "9GB")]:
        path = tmp_path / "recipe.yaml"
        path.write_text(f"model: {{name: a}}\ndata: {{train: b}}\ntraining: {{output_dir: c}}\nhardware: {section}")
        assert load_recipe(path).hardware.memory == memory


def test_a_plan_for_24_gib_does_not_pass_for_an_h100():
    assert wording.warnings(untraced()) == wording.warnings(untraced("hardware.gpu=RTX-4090")) == []
    [warning] = wording.warnings(untraced("hardware.memory=24GiB"))
    assert "(H100), which has 79.0 GiB" in warning
    assert "such as RTX-4090" in warning


@pytest.mark.parametrize("card", ["hardware.gpu=A100", RATES])
def test_float8_is_refused_on_a_card_without_it(card):
    with pytest.raises(UserError, match="has no float8"):
        Plan.of(untraced(card, "sharding.fp8=true").job)


def test_gpus_that_the_batch_leaves_idle_do_not_shorten_the_step():
    as_shipped, more, most = (untraced(f"hardware.gpus={gpus}") for gpus in (32, 128, 1024))
    assert as_shipped.batch.fill * 4096 == pytest.approx(115000 / 32, abs=1)
    assert more.batch == most.batch
    assert (more.batch.passes, more.batch.fill) == (1, 0.75)
    assert "idle for 71% of a step" in wording.warnings(more)[0]
    assert wording.warnings(untraced("hardware.gpus=128", "sharding.context_parallel=4")) == []
    assert "leaves 28 of the 32 GPUs idle" in wording.warnings(untraced("data.batch_size=4"))[0]


@pytest.mark.parametrize(
    ("more", "pixels"),
    [
        ([], "pixel_values"),
        (["data.max_frames=8"], "pixel_values_videos"),
        (["data.columns={videos: clips}"], "pixel_values_videos"),
    ],
)
def test_video_is_planned_as_video(more, pixels):
    job = Job.of(load_recipe("qwen2-vl-7b-lora", ["data.max_length=256", *more]))
    assert [key for key in heaviest_batch(job, packed=True).inputs if key.startswith("pixel")] == [pixels]
