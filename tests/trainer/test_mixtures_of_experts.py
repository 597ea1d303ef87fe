"""Mixtures of experts on the packed path: the balancing loss, the load, adapters, resuming and export."""

import gc
import json
import weakref

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ObjectiveConfig, ShardingConfig
from hf_fsdp2_trainer.commands import export
from hf_fsdp2_trainer.parallel.assembly import assemble
from hf_fsdp2_trainer.parallel.layout import Layout
from hf_fsdp2_trainer.runtime import devices
from hf_fsdp2_trainer.runtime.errors import UserError
from hf_fsdp2_trainer.step.costs import costs_of
from tests import expert_reference, pair_reference, reference, tiny
from tests.checkpoint import runs
from tests.expert_reference import LORA, plain, save_model
from tests.ranks import run_ranks

ROWS = tiny.chats(6)  # steps of 5 and 1: the last leaves ranks with nothing to do. All share their first tokens.
PAIRS = pair_reference.pairs(4)
IDS = torch.arange(40, 80)[None]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    return {family: save_model(root / family, family) for family in ("qwen3_moe", "gpt_oss")}


class Snapshots(TrainerCallback):
    """The whole weights and gradients before each update."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        grads = {name: each.grad.full_tensor().clone() for name, each in model.named_parameters() if each.requires_grad}
        self.steps.append((reference.whole_weights(model), grads))


def trainer_for(folder, out, *, lora=None, rows=ROWS, batch=5, tokens=160, objective=None, training=None, **sharding):
    gc.freeze()  # each train() collects garbage, which takes longer than these runs do
    settings = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 1, "logging_steps": 1}
    return FSDP2Trainer(
        str(folder),
        TrainingArguments(str(out), save_strategy="no", disable_tqdm=True, **settings | (training or {})),
        train_dataset=rows,
        data=DataConfig(batch_size=batch, shuffle=False, micro_batch_tokens=tokens),
        sharding=ShardingConfig(**sharding),
        objective=ObjectiveConfig(**objective or {}),
        peft_config=lora and LoraConfig(**lora),
    )


def check(folder, out, *, wanted=expert_reference.step, tolerance=1e-5, **options):
    """Every step's log line and gradients are the plain model's at the same weights. Collective."""
    trainer, snapshots = trainer_for(folder, out, **options), Snapshots()
    trainer.add_callback(snapshots)
    trainer.train()
    model, rows, size = plain(folder, options.get("lora")), options.get("rows", ROWS), options.get("batch", 5)
    lines = [line for line in trainer.state.log_history if "loss" in line]
    for start, line, (weights, grads) in zip(range(0, len(rows), size), lines, snapshots.steps, strict=True):
        model.load_state_dict(weights, strict=False)
        expected = wanted(model, rows[start : start + size])
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=tolerance, abs=1e-6), options
        assert ("balancing_loss" in line) == ("balancing_loss" in expected)
        for name, grad in grads.items():
            theirs = model.get_parameter(name).grad
            assert (grad - theirs).norm() <= tolerance * theirs.norm() + 1e-8, (name, options)
    return trainer


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_gradients_are_those_of_each_example_alone(models, tmp_path, ranks):
    def work():
        for family in ("qwen3_moe", "gpt_oss"):
            for lora in (None, LORA):
                check(models[family], tmp_path / f"{family}-{bool(lora)}", lora=lora)

    run_ranks(ranks, work)


def test_other_options_change_no_number(models, tmp_path):
    cases = [
        {"context_parallel": 2, "activation_checkpointing": "selective"},
        {"mlp_chunk_tokens": 16, "activation_offload": True, "lora": LORA},
        {"replicas": 2, "activation_checkpointing": "none", "tokens": 4096},
        {"lora": LORA | {"target_modules": "all-linear", "target_parameters": None}},  # the router too
    ]

    def work():
        for number, options in enumerate(cases):
            check(models["qwen3_moe"], tmp_path / str(number), **options)

    run_ranks(2, work)


def test_what_checkpointing_computes_again_is_not_kept(tmp_path):
    folder = save_model(tmp_path / "base", "qwen3_moe", num_hidden_layers=4)

    def work():
        trainer, again, alive = trainer_for(folder, tmp_path / "out", rows=ROWS[:1]), [], []

        def note(router, args, output):
            if torch._C._current_graph_task_id() >= 0:  # in the backward pass
                alive.append(sum(each() is not None for each in again))
                again.append(weakref.ref(output[0]))

        for block in trainer.model.model.layers:
            block.mlp.gate.register_forward_hook(note)
        trainer.train()
        return alive

    assert run_ranks(1, work) == [[0] * 4]


def test_without_router_logits_only_the_load_is_logged(tmp_path):
    folder = save_model(tmp_path / "base", "qwen3_moe", output_router_logits=False, num_experts=64)
    run_ranks(1, lambda: check(folder, tmp_path / "out") and None)
    assert tiny.read_jsonl(tmp_path / "out" / "metrics.jsonl")[1]["experts/unused_share"] > 0


@pytest.mark.parametrize("packed", [True, False])
def test_a_pair_counts_as_the_mean_of_its_two_sequences(tmp_path, packed):
    # With these rotary frequencies a pair runs as two padded rows.
    rope = {} if packed else {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    folder, tokenizer = save_model(tmp_path / "base", "qwen3_moe", **rope), tiny.byte_tokenizer()
    dpo = {"name": "dpo", "beta": 0.1}

    def wanted(model, rows):
        loss = pair_reference.step(model, plain(folder), tokenizer, rows, **dpo)["loss"]
        # A pair's sequences end with their last label.
        sides = [reference.tokenise(tokenizer, {"messages": chat})[0][:-1] for row in rows for chat in row.values()]
        return {"loss": loss} | expert_reference.routing(model, sides)

    options = {"rows": PAIRS, "batch": 3, "tokens": 400, "objective": dpo, "lora": LORA, "tolerance": 1e-4}
    run_ranks(2, lambda: check(folder, tmp_path / "out", wanted=wanted, **options) and None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("qwen3_moe", "aot_eager", {}),
        ("qwen3_moe", "aot_eager", {"activation_checkpointing": "selective", "mlp_chunk_tokens": 128}),
        ("qwen3_5_moe_text", "aot_eager", {}),  # compiled in parts, which checkpointing calls again
        ("granitemoe", "inductor", {"lora": LORA}),
    ],
    ids=str,
)
def test_compiled_blocks_give_the_same_in_one_graph(tmp_path, family, backend, options):
    folder = save_model(tmp_path / "base", family)
    if family == "qwen3_5_moe_text":  # its decays are summed in another order, and the stock layer rounds as much
        options = options | {"tolerance": 1e-4}

    def work():
        check(folder, tmp_path / "out", compile=True, training={"torch_compile_backend": backend}, **options)
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    ((graphs, breaks),) = run_ranks(1, work)
    assert breaks == {}
    most = 5 if family == "qwen3_5_moe_text" else 1 + bool(options)
    assert 1 <= graphs <= most  # with options: a first block whose input needs no gradient, or two counts of chunks


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("qwen3_moe", True),
        ("gpt_oss", False),
        pytest.param("qwen3_moe", False, marks=pytest.mark.slow),
        pytest.param("gpt_oss", True, marks=pytest.mark.slow),
        pytest.param("granitemoe", True, marks=pytest.mark.slow),
    ],
)
def test_one_curve_on_any_ranks_across_a_resume_and_the_export_is_what_was_trained(tmp_path, family, lora):
    recipe = runs.write_recipe(tmp_path, family=family, **expert_reference.BALANCED | expert_reference.FAMILIES[family])
    settings = ["training.adam_epsilon=1e-4", "training.learning_rate=1e-2", "training.logging_steps=2"]
    settings += [f"lora={json.dumps(LORA)}"] * lora

    def to_the_end(out):
        trainer = runs.make(recipe, tmp_path / out, *settings)
        runs.finish(trainer)
        with torch.no_grad():
            return trainer.model.eval()(input_ids=IDS).logits

    run_ranks(1, lambda: to_the_end("alone"))
    run_ranks(2, lambda: runs.run(recipe, tmp_path / "moved", *settings, stop_at=3))
    trained = run_ranks(3, lambda: to_the_end("moved"))[0]
    runs.assert_close_run(tmp_path / "moved", tmp_path / "alone")
    assert sum({"balancing_loss", "experts/max_load"} <= line.keys() for line in runs.metrics(tmp_path / "moved")) >= 3

    def saved_logits():
        result, found = tmp_path / "moved", []
        if lora:
            found.append(PeftModel.from_pretrained(plain(tmp_path / "base"), result))
            export.run(tmp_path / "moved", result := tmp_path / "merged", merge=True)
        published = {key: value.shape for key, value in runs.result(tmp_path / "base").items()}
        assert {key: value.shape for key, value in runs.result(result).items()} == published
        found += [AutoModelForCausalLM.from_pretrained(each) for each in (result, tmp_path / "base")]
        assert found[-2].config.output_router_logits
        return [model(input_ids=IDS).logits.detach() for model in found]

    *saved, untrained = run_ranks(0, saved_logits)[0]
    torch.testing.assert_close(saved, [trained] * len(saved), atol=2e-5, rtol=1e-4)
    assert (trained - untrained).abs().max() > 0.05


def test_in_bf16_adapters_learn_as_in_fp32(tmp_path):
    """Every token goes to every expert here, so that rounding can't send one elsewhere."""
    folder = save_model(tmp_path / "base", "gpt_oss", num_experts_per_tok=5, dtype=torch.bfloat16)

    def gradients(precision):
        trainer = trainer_for(
            folder, tmp_path / precision, lora=LORA | {"init_lora_weights": False}, precision=precision
        )
        trainer.add_callback(snapshots := Snapshots())
        trainer.train()
        return snapshots.steps[0][1]

    narrow, wide = run_ranks(1, lambda: [gradients("mixed"), gradients("fp32")])[0]
    assert 0 < max((narrow[name] - grad).norm() / grad.norm() for name, grad in wide.items()) < 0.04


def test_costs_count_the_experts_that_a_token_uses(models, tmp_path):
    dense = tiny.save_model(tmp_path, "qwen3", intermediate_size=2 * 16)

    def flops(folder):
        return costs_of(assemble(str(folder), ShardingConfig(), Layout.of(devices.start()), packed=True)).flops

    sparse, alike = run_ranks(0, lambda: [flops(models["qwen3_moe"]), flops(dense)])[0]
    assert sparse == pytest.approx(alike + 6 * 2 * 5 * 32)  # and two routers


def test_refusals(models, tmp_path):
    llama4 = save_model(tmp_path / "llama4", "llama4_text", num_local_experts=2, intermediate_size_mlp=16)
    cases = [
        (llama4, {}, "no router with transformers' usual one"),
        (models["gpt_oss"], {"lora": LORA | {"lora_dropout": 0.1}}, "lora_dropout"),
        (models["gpt_oss"], {"lora": LORA, "quantize": "nf4"}, "fused experts"),
        (models["gpt_oss"], {"lora": LORA, "blocks": ["GptOssExperts"]}, "apart from its adapters"),
    ]

    def work():
        for folder, options, says in cases:
            with pytest.raises(UserError, match=says):
                trainer_for(folder, tmp_path / "out", **options)

    run_ranks(0, work)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_on_a_gpu_the_grouped_kernel_gives_the_fp32_gradients(tmp_path, family, lora):
    folder = save_model(tmp_path / "base", family, num_experts_per_tok=5)

    def gradients(precision):
        trainer = trainer_for(folder, tmp_path / precision, lora=lora, precision=precision)
        trainer.add_callback(snapshots := Snapshots())
        trainer.train()
        return torch.cat([grad.flatten() for grad in snapshots.steps[0][1].values()]).cpu()

    narrow, wide = run_ranks(1, lambda: [gradients("mixed"), gradients("fp32")], gpu=True)[0]
    assert (narrow - wide).norm() < 0.04 * wide.norm()
