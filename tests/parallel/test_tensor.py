"""`sharding.tensor_parallel` on four ranks, against the unsharded model."""

import os
import random
import socket

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_fsdp2_trainer import FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.models.packable import PACKED_TYPES
from hf_fsdp2_trainer.parallel.layout import Layout
from hf_fsdp2_trainer.parallel.sharded_model import ShardedModel
from hf_fsdp2_trainer.runtime import devices
from tests import architectures, sweep, tiny, tiny_vision
from tests.parallel.layouts import assert_as_unsharded, build
from tests.parallel.test_context import MODES, tokens
from tests.ranks import run_ranks
from tests.trainer.test_vision import arguments

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "intermediate_size": 44},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
}
# As in the larger Gemma 4s, layers of full attention have fewer key and value heads than the others.
UNLIKE_LAYERS = HEADS | {"attention_k_eq_v": True, "num_global_key_value_heads": 2}


def lora(**changes):
    """Neither half starts at zero, so both have a gradient."""
    return LoraConfig(r=3, init_lora_weights=False, **changes)


def save(folder, family="llama", **changes):
    """Biases start at zero, where one that is added twice would not show."""
    tiny.save_model(folder, family, **HEADS | FAMILIES.get(family, {}) | changes)
    weights = load_file(folder / "model.safetensors")
    drawn = {name: each + 0.1 * torch.randn_like(each) for name, each in weights.items() if each.ndim == 1}
    save_file(weights | drawn, folder / "model.safetensors", {"format": "pt"})
    return folder


def draw_steps(seed):
    """The first takes several micro-batches of 40 tokens, and has shared prefixes. The second is one short example."""
    draw = random.Random(seed)
    start = draw.choices(range(256), k=9)
    rows = [start * draw.randint(0, 1) + draw.choices(range(256), k=draw.randint(15, 30)) for _ in range(6)]
    return [[tokens(ids, draw.randint(1, len(ids) - 1)) for ids in rows], [tokens([5, 6, 7], 1)]]


def check(folder, seed=0, **settings):
    group = settings["tensor_parallel"] * settings.get("context_parallel", 1)
    return assert_as_unsharded(folder, draw_steps(seed), tokens=40 // group, passes=2, **settings)


def test_text_families_full_and_lora(tmp_path):
    folders = {family: save(tmp_path / family, family) for family in FAMILIES}

    def both(family, folder):
        model = check(folder, tensor_parallel=2).model
        attention = model.model.layers[0].self_attn
        assert [attention.get_submodule(name).weight.to_local().shape for name in ("q_proj", "o_proj")] == [
            (64 // 4, 32),
            (32 // 2, 64 // 2),
        ]
        check(folder, tensor_parallel=4, lora=lora(lora_bias=family == "llama"), activation_checkpointing="selective")

    run_ranks(4, lambda: [both(*each) for each in folders.items()])


def test_qwen2_vl_full_and_lora(tmp_path):
    folder = tiny_vision.save_vision_model(tmp_path / "model", text=HEADS | {"hidden_size": 128})
    rows = tiny_vision.mixed_rows(tmp_path)
    steps, longest = [list(rows.values()), [tiny_vision.row("?", answer="a")]], 200

    def work():
        assert_as_unsharded(folder, steps, tokens=longest // 4, passes=2, tensor_parallel=4)
        assert_as_unsharded(folder, steps, tokens=longest // 2, tensor_parallel=2, lora=lora())

    run_ranks(4, work)


@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 2, "context_parallel": 2, "activation_checkpointing": "none", "reshard_after_forward": False},
        pytest.param({"replicas": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"context_parallel": 2, "mlp_chunk_tokens": 4, "activation_offload": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"cpu_offload": True, "lora": lora(target_modules=["k_proj", "down_proj"])}, marks=pytest.mark.slow
        ),
    ],
    ids="-".join,
)
def test_beside_other_layouts_and_options(tmp_path, settings):
    folder = save(tmp_path, "qwen3")
    run_ranks(4, lambda: check(folder, tensor_parallel=2, **settings) and None)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 4, 6])
def test_any_layout(tmp_path, ranks):
    cases = []
    for seed in range(8):
        draw = random.Random(100 * ranks + seed)
        family, size = draw.choice(list(FAMILIES)), draw.choice([each for each in (2, 3, 4) if ranks % each == 0])
        keys = size * draw.choice([1, 2])
        shape = {"num_key_value_heads": keys, "num_attention_heads": keys * draw.choice([1, 3])}
        # Any of those counts divides this width. With larger weights, the stock model itself rounds by over 1e-5.
        shape |= {"hidden_size": 72, "initializer_range": 0.05}
        settings = {
            "tensor_parallel": size,
            "context_parallel": draw.choice([1, ranks // size]),
            "replicas": draw.choice([1, ranks // size]),
            "activation_checkpointing": draw.choice(MODES),
            "mlp_chunk_tokens": draw.choice([None, 5]),
            "lora": draw.choice([None, lora()]),
        }
        settings["tokens"] = -(-40 // size // settings["context_parallel"])
        cases.append((save(tmp_path / f"{family}-{seed}", family, intermediate_size=60, **shape), seed, settings))

    def work():
        for folder, seed, settings in cases:
            assert_as_unsharded(folder, draw_steps(seed), **settings)

    run_ranks(ranks, work)


@pytest.mark.slow
def test_other_families(tmp_path):
    latent = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    routed = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    families = {
        "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "mistral": {"sliding_window": 5},
        "mixtral": {"num_local_experts": 4},
        "qwen2": {},
        "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        "deepseek_v3": EXPERTS | latent | routed | {"num_key_value_heads": 8},
    }
    folders = [save(tmp_path / family, family, **changes) for family, changes in families.items()]
    keys = {"num_key_value_heads": 2}
    towers = [tiny_vision.save_vision_model(tmp_path / name, name, text=keys) for name in tiny_vision.FAMILIES[1:]]
    steps = [[row for name, row in tiny_vision.mixed_rows(tmp_path).items() if name not in ("video", "both")]]

    def work():
        for folder in folders:
            check(folder, tensor_parallel=2)
        for folder in towers:
            assert_as_unsharded(folder, steps, tensor_parallel=2)

    run_ranks(2, work)


@pytest.mark.slow
def test_every_packed_architecture_is_exact_or_refused(tmp_path):
    """A published plan is no proof: Gemma 3n's cuts through a mean."""
    outcomes = sweep.sweep(sorted(PACKED_TYPES.intersection(architectures.ALL)), tmp_path, tensor_parallel=2)
    assert not {name: outcome for name, outcome in outcomes.items() if outcome.status not in sweep.SOUND}
    assert {outcomes[name].status for name in ("llama", "cohere", "gemma4_text", "gpt_neox")} == {"packed"}


def test_heads_with_norms_of_their_own_and_layers_whose_heads_differ(tmp_path):
    folders = [
        architectures.save(tmp_path / "cohere", "cohere", use_qk_norm=True),
        architectures.save(tmp_path / "gemma", "gemma4_text", **UNLIKE_LAYERS),
    ]
    expected = {folder: sweep.stock_step(folder) for folder in folders}
    outcomes = run_ranks(2, lambda: [sweep.compare(*each, tensor_parallel=2) for each in expected.items()])[0]
    assert [outcome.status for outcome in outcomes] == ["packed"] * 2, outcomes


@pytest.mark.slow
def test_lora_on_experts(tmp_path):
    folders = [save(tmp_path / family, family) for family in ("qwen3_moe", "gpt_oss")]
    on_experts = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    run_ranks(2, lambda: [check(folder, tensor_parallel=2, lora=lora(**on_experts)) and None for folder in folders])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("aot_eager", {}),
        ("aot_eager", {"activation_checkpointing": "selective", "lora": lora()}),
        ("inductor", {}),
    ],
    ids=["full", "selective lora", "inductor"],
)
def test_compiled(tmp_path, backend, settings):
    folder = save(tmp_path)

    def work():
        check(folder, tensor_parallel=2, compile=True, training={"torch_compile_backend": backend}, **settings)
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"])

    # Under LoRA, the first block's input needs no gradient, which takes a graph of its own.
    assert run_ranks(2, work) == [(2 if "lora" in settings else 1, {})] * 2


def test_outside_the_step_a_group_computes_one_result(tmp_path):
    folder = save(tmp_path)

    def work():
        model, plain = (
            build(folder, draw_steps(0), tensor_parallel=2).model,
            AutoModelForCausalLM.from_pretrained(folder),
        )
        ids = torch.tensor([[3, 4, 5], [6, 7, 8]]) + dist.get_rank() // 2
        with torch.no_grad():
            torch.testing.assert_close(model(input_ids=ids).logits, plain(input_ids=ids).logits)
        assert model.generate(ids, max_new_tokens=5).equal(plain.generate(ids, max_new_tokens=5))
        with pytest.raises(ValueError, match="they were given different tokens"):
            model.generate(ids + dist.get_rank(), max_new_tokens=5)

    run_ranks(4, work)


def test_what_cannot_be_split_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedModel, "load", lambda *_: pytest.fail("the weights were read"))
    shapes = {
        "llama": ("llama", {}),
        "two keys": ("llama", {"num_key_value_heads": 2}),
        "odd": ("llama", {"intermediate_size": 30}),
        "gpt2": ("gpt2", {}),
        "phi3": ("phi3", {}),
    }
    for name, (family, changes) in shapes.items():
        save(tmp_path / name, family, **changes)
    architectures.save(tmp_path / "sparse", "gemma3n_text")
    architectures.save(tmp_path / "unlike", "gemma4_text", **UNLIKE_LAYERS)

    def on_two_hosts():
        del os.environ["LOCAL_WORLD_SIZE"]
        monkeypatch.setattr(socket, "gethostname", lambda: f"host-{dist.get_rank() // 2}")
        Layout.of(devices.start(), ShardingConfig(tensor_parallel=4))

    def attempt(name, size, **settings):
        return lambda: build(tmp_path / name, draw_steps(0), tensor_parallel=size, **settings)

    def work():
        llama, sharding = str(tmp_path / "llama"), ShardingConfig(tensor_parallel=2)
        for says, refused in {
            "=3 does not divide the number of ranks, 4.\n.* Set it to 1, 2 or 4,": attempt("llama", 3),
            "ranks in a replica, 2.\n.* Set it to 1 or 2,": attempt("llama", 4, replicas=2),
            "tensor groups, 2.\n.* Set it to 1 or 2,": attempt("llama", 2, context_parallel=4),
            "on a node, 2.\n.* Set it to 1 or 2": lambda: Layout.of(
                devices.start(), ShardingConfig(tensor_parallel=4), 2
            ),
            "the model's 2 key and value heads.\nSet it to 1 or 2": attempt("two keys", 4),
            "=4 does not divide the model's 2 key and value heads": attempt("unlike", 4),
            "layers.0.mlp keeps the largest activations of its whole width": attempt("sparse", 2),
            "layers.0.mlp is among lora.modules_to_save": attempt(
                "llama", 2, lora=LoraConfig(modules_to_save=["mlp"], target_modules=["q_proj"])
            ),
            "30 outputs of layers.0.mlp.gate_proj.\nSet it to 1 or 2": attempt("odd", 4),
            "this gpt2 model: transformers has no tensor plan": attempt("gpt2", 2),
            "this phi3 model: its plan has layers.0.self_attn.o_proj as rowwise_split_input": attempt("phi3", 2),
            "not plain LoRA": attempt("llama", 2, lora=LoraConfig(use_dora=True)),
            "k_proj is a ModulesToSaveWrapper": attempt(
                "llama", 2, lora=LoraConfig(modules_to_save=["k_proj"], target_modules=["q_proj"])
            ),
            "2 float8 tiles of 16 outputs in layers.0.self_attn.k_proj": attempt("llama", 4, fp8=True),
            "packs whole rows": attempt("llama", 2, lora=LoraConfig(), quantize="nf4"),
            "tensor_parallel cuts rows": lambda: FSDP2Trainer(
                llama, arguments(tmp_path), sharding=sharding, data_collator=list
            ),
            "tensor_parallel needs the trainer's step": lambda: shard_model(llama, sharding),
            "does not divide the number of ranks on a node, 2": on_two_hosts,
        }.items():
            with pytest.raises(ValueError, match=says):
                refused()

    run_ranks(4, work)
