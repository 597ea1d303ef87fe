"""The trace, the verdict, the search and the estimate."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from transformers import AutoConfig

from hf_fsdp2_trainer.planning.fit import Search
from hf_fsdp2_trainer.planning.job import Job
from hf_fsdp2_trainer.planning.planner import Plan
from hf_fsdp2_trainer.planning.shrink import shrink
from hf_fsdp2_trainer.planning.speed import Batch, estimate
from hf_fsdp2_trainer.planning.timeline import Span, Transfer, Work
from hf_fsdp2_trainer.planning.trace import trace
from hf_fsdp2_trainer.recipe.hardware_config import Hardware, parse_size
from hf_fsdp2_trainer.recipe.loading import bundled, load_recipe
from hf_fsdp2_trainer.runtime.gpus import GPUS, peak_flops
from tests.planning.commands import plan, plan_json
from tests.ranks import run_ranks


def with_layers(folder, name, layers, depth=None):
    """A folder with nothing but the config.json of a real model, at its real width."""
    config = json.loads((bundled("configs") / "models" / name / "config.json").read_text())
    config["num_hidden_layers"] = layers
    if depth:
        config["vision_config"]["depth"] = depth
    (folder / "config.json").write_text(json.dumps(config))
    return f"model.name={folder}"


def assert_extension_is_exact(recipe, overrides):
    def work():
        job = Job.of(load_recipe(recipe, overrides))
        plans = [Plan(job, trace(job, whole=whole)) for whole in (False, True)]
        assert len(plans[0].trace.spans) < len(plans[1].trace.spans)
        return [
            {
                "peak": each.peak_bytes,
                "host": each.host_bytes,
                "seconds": each.speed().step_seconds,
                "parameters": each.trace.parameters,
                **each.breakdown,
                **each.traffic,
            }
            for each in plans
        ]

    [(few, whole)] = run_ranks(0, work)
    assert few == pytest.approx(whole, rel=0.01, abs=1)


@pytest.mark.parametrize(
    ("recipe", "name", "more"),
    [
        ("llama-70b-full-offload", "llama-70b", ["sharding.activation_offload=true"]),
        (
            "qwen2-vl-72b-full",
            "qwen2-vl-72b",
            ["sharding.activation_checkpointing=none", "sharding.replicas=2"],
        ),
    ],
)
def test_a_few_blocks_stand_for_all(tmp_path, recipe, name, more):
    assert_extension_is_exact(recipe, [with_layers(tmp_path, name, 10, depth=9 * ("qwen" in name)), *more])


@pytest.mark.parametrize(
    ("layers", "pattern", "checkpointed", "counts"),
    [
        (80, 1, None, [1, 1, 1, 75, 1, 1]),
        (80, 1, 0, [1, 1, 1, 75, 1, 1]),
        (80, 1, 70, [1, 1, 1, 66, 1, 1, 7, 1, 1]),
        (80, 1, 79, [1, 1, 1, 75, 1, 1]),
        (80, 1, 1, [1, 1, 1, 75, 1, 1]),
        (80, 1, 99, [1, 1, 1, 75, 1, 1]),
        (36, 2, None, [1, 1, 1, 15, 15, 1, 1, 1]),
        (36, 9, None, None),
    ],
)
def test_each_kind_of_block_is_traced_and_counted(tmp_path, layers, pattern, checkpointed, counts):
    kinds = ["sliding_attention" if place % pattern else "full_attention" for place in range(layers)]
    AutoConfig.for_model("qwen2", num_hidden_layers=layers, layer_types=kinds).save_pretrained(tmp_path)
    job = Job.of(load_recipe("llama-8b-full", [f"model.name={tmp_path}"]))
    small = shrink(job.changed({"sharding.checkpointed_blocks": checkpointed}))
    assert small.counts.get("language") == counts
    if counts:
        assert sum(counts[: small.checkpointed_blocks]) == len(range(layers)[:checkpointed])
        kept = zip(small.config.layer_types, counts, strict=True)
        assert sum(count for kind, count in kept if kind == "full_attention") == kinds.count("full_attention")


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["sharding.activation_offload=true"]])
def test_a_few_blocks_stand_for_two_kinds_on_both_sides_of_checkpointing(tmp_path, more):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 10, "use_sliding_window": True}
    AutoConfig.for_model("qwen2", num_hidden_layers=20, sliding_window=128, **kinds).save_pretrained(tmp_path)
    assert_extension_is_exact("llama-70b-full", [f"model.name={tmp_path}", "sharding.checkpointed_blocks=11", *more])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["llama-70b-full", "llama-70b-qlora", "qwen2-vl-72b-full-1node"])
def test_a_few_blocks_stand_for_eighty(recipe):
    assert_extension_is_exact(recipe, [])


NO_RECOMPUTATION = ["qwen2-vl-72b-full", "hardware.gpus=128", "sharding.activation_checkpointing=none"]


def test_more_gpus_do_not_cure_activations():
    code, out, _ = plan(*NO_RECOMPUTATION)
    assert code == 1
    assert "It does not fit" in out
    assert "The largest part is activations" in out


@pytest.mark.slow
def test_fit_cures_activations():
    code, out, _ = plan(*NO_RECOMPUTATION, "--fit", "--json")
    fixed = json.loads(out)
    assert (code, fixed["fits"], fixed["changes_numbers"]) == (0, True, [])
    # The batch has no work for 128 GPUs apart. The recipe for them was tuned to the same layout.
    assert {"sharding.tensor_parallel=8", "sharding.reshard_after_forward=false"} <= set(fixed["overrides"])
    busy = plan_json(*NO_RECOMPUTATION, "data.batch_tokens=500000", "--fit")
    assert {setting.split("=")[0] for setting in busy["overrides"]} == {
        "sharding.activation_checkpointing",
        "sharding.checkpointed_blocks",
    }


@pytest.fixture
def small(tmp_path):
    """Two blocks of Llama 8B: 1.5B parameters, or 22 GiB of weights, gradients and states."""
    return ["llama-8b-full", with_layers(tmp_path, "llama-8b", 2), "data.max_length=1024", "hardware.gpus=1"]


def test_fit_keeps_the_numbers_if_it_can_and_marks_it_if_not(small):
    code, out, _ = plan(*small, "data.batch_tokens=1024", "hardware.memory=24GiB", "--fit")
    chosen, other = out.split("That is with these overrides:")[1].split("Or, with no CPU offload")
    assert code == 0
    assert "sharding.cpu_offload=true" in chosen
    assert "changes the numbers" not in chosen
    assert "training.optim=adamw_torch_8bit  (changes the numbers" in other


@pytest.fixture
def narrow(tmp_path):
    """Small weights, and 128 MiB of activations to offload."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 256, "num_attention_heads": 8}
    AutoConfig.for_model("llama", num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    data = ["data.max_length=32768", "data.batch_tokens=32768"]
    return ["llama-8b-full", f"model.name={tmp_path}", *data, "hardware.gpus=1"]


@pytest.mark.slow
def test_fit_does_without_activation_offload_where_the_host_has_no_room(narrow):
    result = plan_json(*narrow, "hardware.host_memory=4.05GiB", "sharding.activation_checkpointing=none", "--fit")
    assert (result["fits"], result["overrides"], result["changes_numbers"]) == (True, [], [])


@pytest.mark.slow
def test_the_fewest_gpus_are_found_where_the_host_holds_only_two_processes(narrow):
    def work():
        job = Job.of(load_recipe(narrow[0], [*narrow[1:], "hardware.host_memory=8.05GiB"]))
        return Search(Plan.of(job)).fewest_gpus().overrides

    [overrides] = run_ranks(0, work)
    assert overrides["hardware.gpus"] == 2
    assert "sharding.activation_offload" not in overrides


@pytest.mark.slow
def test_fit_leaves_out_nf4_where_it_is_refused(tmp_path):
    AutoConfig.for_model("gpt2", n_layer=1, attn_pdrop=0.0).save_pretrained(tmp_path)  # all Conv1D
    lora = ["llama-8b-full", f"model.name={tmp_path}", "lora.r=4", "data.max_length=64", "hardware.gpus=1"]
    code, out, err = plan(*lora, "hardware.memory=1GiB", "--fit")
    assert code == 1, err
    assert "No settings fit" in out


def test_save_only_model_leaves_the_states_out_of_a_checkpoint(small):
    result = plan_json(*small, "training.save_only_model=true")
    assert result["checkpoint_bytes"] == 4 * result["parameters"]


def test_a_micro_batch_under_max_length_bounds_the_examples(small):
    by_count = [*small, "data.batch_tokens=null", "data.batch_size=4", "hardware.gpu=H100"]
    bounded, cut = plan_json(*by_count, "data.micro_batch_tokens=256"), plan_json(*by_count, "data.max_length=256")
    assert bounded | {"warnings": []} == cut
    [warning] = bounded["warnings"]
    assert "examples of up to 256 tokens" in warning
    assert "data.max_length (1,024)" in warning


@pytest.mark.slow
def test_fit_raises_the_micro_batch_where_the_step_waits(small):
    waits = ["hardware.gpus=2", "hardware.gpus_per_node=1", "hardware.network=10", "data.batch_tokens=8192"]
    assert "data.micro_batch_tokens=4096" in plan_json(*small, *waits, "--fit")["overrides"]  # one pass, not four


@pytest.mark.slow
def test_fit_names_the_fewest_gpus_and_never_lora(small):
    tight = ["hardware.memory=14GiB", "hardware.host_memory=8GiB", "hardware.gpus_per_node=1"]
    result = plan_json(*small, *tight, "--fit")
    assert (result["fits"], result["overrides"]) == (False, [])
    assert result["trainable_parameters"] == result["parameters"]
    leanest = [
        "sharding.precision=bf16",
        "training.optim=adamw_torch_8bit",
        "sharding.activation_offload=true",
    ]
    fits = [plan_json(*small, *tight, *leanest, f"hardware.gpus={result['fewest_gpus'] - n}")["fits"] for n in (0, 1)]
    assert fits == [True, False]


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("hardware.memory=80", "such as 79GiB"),
        ("hardware.memory=big", "is not a size"),
        ("hardware.gpu=V100", "A100"),
        ("sharding.replicas=3", "does not divide"),
        ("training.optim=adafactor", "sharded by FSDP2"),
    ],
)
def test_bad_input_gets_a_message_and_no_guess(override, says):
    code, out, err = plan("llama-70b-full", override)
    assert (code, out) == (2, "")
    assert says in err


def test_another_quantised_format_is_refused_by_name(tmp_path):
    AutoConfig.for_model("llama", quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    code, out, err = plan("llama-8b-full", f"model.name={tmp_path}")
    assert (code, out) == (2, "")
    assert "is quantised (awq)" in err


def test_a_model_whose_shapes_depend_on_values_is_refused(tmp_path):
    # It sends each expert as many tokens as the router picked for it.
    AutoConfig.for_model("jetmoe", num_hidden_layers=2).save_pretrained(tmp_path)
    code, out, err = plan("llama-8b-full", f"model.name={tmp_path}")
    assert (code, out) == (2, "")
    assert "can't be traced" in err
    assert "Traceback" not in err


def test_sizes_and_gpu_names():
    assert [parse_size(text) for text in ("80GB", "79.5 GiB", "2tb")] == [80 * 10**9, 159 * 2**29, 2 * 10**12]
    names = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA RTX A1000", "CPU")
    assert [peak_flops(name) for name in names] == [312e12, 989e12, 756e12, None, None]


def test_the_slower_of_arithmetic_and_network_sets_the_pace():
    gpu = replace(GPUS["H100"], flops=1e12, matmul_share=1, transfer_share=1)
    gather = Transfer("all_gather", ranks=16, stride=1)
    spans = [Span("last", True, 10, work=Work(matmul_flops=1e12, sent=Counter({gather: 200 * 10**9})))]

    def speed(network):
        return estimate(spans, Batch(1000, 1, 1.0), Hardware(16, network=network), gpu, compiled=False)

    # Eight cards of 400 Gbit/s move a node's 200 GB in half a second, and eight of 100 Gbit/s in two.
    assert (speed(400).step_seconds, speed(400).waiting_share) == (10, 0)
    assert (speed(100).step_seconds, speed(100).waiting_share, speed(100).tokens_per_second) == (20, 0.5, 50)
