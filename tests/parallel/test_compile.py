"""`sharding.compile`: one graph for all blocks and all lengths, and the same numbers."""

from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig
from hf_fsdp2_trainer.models import nf4, tower_attention
from hf_fsdp2_trainer.parallel import compilation
from hf_fsdp2_trainer.parallel.activation_checkpointing import apply_activation_checkpointing
from hf_fsdp2_trainer.parallel.fp8_linear import convert
from hf_fsdp2_trainer.runtime import fusion, ranks
from hf_fsdp2_trainer.runtime.errors import Failure
from hf_fsdp2_trainer.step.attention import packed_attention
from tests import expert_reference, reference, tiny
from tests.checkpoint import runs
from tests.parts import part
from tests.ranks import run_ranks
from tests.tiny_vision import mixed_rows, save_vision_model
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments


@pytest.mark.parametrize(
    ("checkpointing", "lora", "backend"),
    [
        ("full", False, "aot_eager"),
        ("selective", True, "aot_eager"),
        pytest.param("none", False, "aot_eager", marks=pytest.mark.slow),
        pytest.param("full", True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_blocks_compile_once(tmp_path, checkpointing, lora, backend):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=3)
    lora = LoraConfig(r=4, target_modules=LINEARS) if lora else None

    def work():
        FSDP2Trainer(
            str(folder),
            arguments(tmp_path, torch_compile_backend=backend),
            train_dataset=ROWS,
            data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=160),
            sharding=ShardingConfig(activation_checkpointing=checkpointing, compile=True),
            peft_config=lora,
        ).train()
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], counters["frames"]["total"], dict(counters["graph_break"])

    # Under LoRA the first block's input needs no gradient, which makes it a graph of its own.
    graphs = 2 if lora else 1
    assert run_ranks(2, work) == [(graphs, graphs, {})] * 2
    losses, norms, _ = reference.train(folder, ROWS, 6, RATE, lora=lora, eps=EPS)
    lines = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-5)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)


def graphs_and_breaks():
    """Of the blocks. On a GPU a trial kernel, NF4's unpacking and the update are compiled too."""
    others, utils = (None, "<lambda>", "_decode", "update_from_table"), torch._dynamo.utils
    graphs = {each.compile_id for each in utils.get_compilation_metrics() if each.co_name not in others}
    return len(graphs), [reason[:200] for reason in utils.counters["graph_break"]]


@dataclass
class Case:
    graphs: int
    sharding: dict = field(default_factory=dict)
    lora: bool = False
    ranks: int = 1
    data: str = "chats"
    tolerance: float = 5e-3
    experts: str | None = None


LONG = {"context_parallel": 2, "activation_offload": True, "mlp_chunk_tokens": 50}
# The first block under LoRA, the blocks that are not checkpointed and each number of chunks add a graph. A trained
# tower adds two, since the size of the largest image is a constant until it first changes. A frozen one stays eager.
RECIPES = {
    "offload": Case(1, {"cpu_offload": True}, ranks=2),
    "bf16, fewer checkpointed": Case(2, {"precision": "bf16", "checkpointed_blocks": 1}),
    "qlora": Case(3, {"quantize": "nf4", "checkpointed_blocks": 2}, lora=True),
    "long": Case(2, {"precision": "bf16", **LONG}, ranks=2),
    "dpo": Case(2, lora=True, data="pairs", tolerance=5e-2),
    "vision": Case(3, data="images"),
    "vision, lora, long": Case(2, {"context_parallel": 2}, lora=True, ranks=2, data="images"),
    "fp8": Case(1, {"fp8": True}, ranks=2, tolerance=1e-2),
    "fp8, tensor": Case(1, {"fp8": True, "tensor_parallel": 2}, ranks=2, tolerance=1e-2),
    "selective": Case(3, {"activation_checkpointing": "selective", "checkpointed_blocks": 2}, lora=True),
    "vision, tensor": Case(3, {"tensor_parallel": 2, "reshard_after_forward": False}, ranks=2, data="images"),
    "experts": Case(1, experts="qwen3_moe", tolerance=2e-2),
    "experts with sinks, lora": Case(3, lora=True, experts="gpt_oss", tolerance=2e-2),
    "expert groups": Case(3, {"precision": "bf16", "expert_parallel": 2}, ranks=2, experts="qwen3_moe", tolerance=2e-2),
}


def rows_for(case, folder):
    if case.data == "images":
        return list(mixed_rows(folder).values()) * 3
    rows = tiny.chats(25)
    pairs = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": other["messages"][1:]}
        for row, other in zip(rows[:12], rows[13:], strict=True)
    ]
    return pairs if case.data == "pairs" else rows


def within_images(q, k, v, bounds, *_, scale, window_size):
    """Stands for a GPU's kernel. A CPU's tower loops over the images, which does not compile."""
    image = torch.searchsorted(bounds, torch.arange(q.shape[0], dtype=bounds.dtype), right=True)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    weights = scores.masked_fill(image[:, None] != image, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.float()).to(q.dtype)


def compare_with_eager(case, folder, backend, *, gpu=False):
    split, group = "tensor_parallel" in case.sharding, ShardingConfig(**case.sharding).group_size
    if case.data == "images":
        model = save_vision_model(folder / "model", text={"num_key_value_heads": 2 if split else 1})
    elif case.experts:
        count = {"num_experts" if case.experts == "qwen3_moe" else "num_local_experts": 4}
        model = expert_reference.save_model(folder / "model", case.experts, num_hidden_layers=3, **count)
    else:
        model = tiny.save_model(folder / "model", num_hidden_layers=3, **{"head_dim": 16} if split else {})
    rows = rows_for(case, folder)
    lora = expert_reference.LORA if case.experts else {"r": 4, "lora_dropout": 0.05 * (case.data != "pairs")}

    def curve(compile):
        trainer = FSDP2Trainer(
            str(model),
            arguments(folder / str(compile), learning_rate=1e-3, torch_compile_backend=backend if compile else None),
            train_dataset=rows,
            data=DataConfig(batch_size=4, shuffle=False, micro_batch_tokens=240 // group - 40),
            sharding=ShardingConfig(**{"precision": "mixed", "compile": compile} | case.sharding),
            peft_config=LoraConfig(**lora) if case.lora else None,
            objective="dpo" if case.data == "pairs" else None,
        )
        if case.data == "images" and not gpu:
            tower_attention.varlen_attn = within_images
            tower_attention.attend_over_all_images(trainer.model)
        lengths = set()
        part(trainer, "sharded").language_blocks[0].register_forward_pre_hook(
            lambda _, args: lengths.add(args[0].shape[1])
        )
        trainer.train()
        assert len(lengths) >= 3
        lines = [line for line in trainer.state.log_history if "loss" in line]
        return [line["loss"] for line in lines], [line["grad_norm"] for line in lines]

    def work():
        return curve(False), curve("auto" if gpu else True), graphs_and_breaks()

    count = min(case.ranks, torch.cuda.device_count()) if gpu else case.ranks
    for eager, compiled, counted in run_ranks(count, work, gpu=gpu):
        assert compiled[0] == pytest.approx(eager[0], rel=case.tolerance)
        # Inductor draws other dropout masks.
        assert compiled[1] == pytest.approx(eager[1], rel=10 * case.tolerance if backend else 0.15)
        assert counted == (case.graphs, []), counted


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_with_the_options_of_the_recipes(tmp_path, name):
    compare_with_eager(RECIPES[name], tmp_path, "aot_eager")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in RECIPES if "fp8" not in name])
def test_auto_on_gpus_with_the_options_of_the_recipes(tmp_path, name):
    if any(key.endswith("_parallel") for key in RECIPES[name].sharding) and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    compare_with_eager(RECIPES[name], tmp_path, None, gpu=True)


@pytest.mark.parametrize(
    ("weights", "checkpointing"),
    [
        ("fp8", None),
        pytest.param("nf4", None, marks=pytest.mark.slow),
        pytest.param("frozen fp8", None, marks=pytest.mark.slow),
        pytest.param("fp8", "selective", marks=pytest.mark.slow),
        pytest.param("fp8", "full", marks=pytest.mark.slow),
        pytest.param("bf16", None, marks=pytest.mark.slow),
    ],
)
def test_a_gpus_block_is_one_graph_and_keeps_no_copy_of_a_weight(weights, checkpointing):
    """On the meta device, with flash attention and the float8 kernel, split into two passes as Inductor would.

    A kept copy would stay whole on every rank until the backward pass, for each block that is not checkpointed.
    """

    def work():
        sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
        with torch.device("meta"):
            config = AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=16, **sizes)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        [block], device = model.model.layers, model.device
        linears = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
        if weights in ("nf4", "frozen fp8"):
            get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]), autocast_adapter_dtype=False)
        if weights == "nf4":
            nf4.quantize(model, device)
        if "fp8" in weights:
            convert(model, linears, emulate=False)
        if checkpointing:
            apply_activation_checkpointing([block], checkpointing)
        compilation.apply_compile([block], {"backend": "aot_eager_decomp_partition"})
        saved = []
        for lengths in ([20, 17], [32], [5, 5, 6], [3], [9, 8, 7, 9]):
            hidden = torch.empty(1, sum(lengths), 512, device=device, dtype=torch.bfloat16, requires_grad=True)
            rotary = tuple(hidden.new_empty(1, sum(lengths), 128) for _ in range(2))
            with packed_attention(model, lengths, device, flash=True, longest=64):
                with torch.autograd.graph.saved_tensors_hooks(
                    lambda each: saved.append(each) or each, lambda each: each
                ):
                    output = block(hidden, position_embeddings=rotary)
                output.sum().backward()
        others = [
            each for each in saved if not isinstance(each, nn.Parameter) and not isinstance(each._base, nn.Parameter)
        ]
        return graphs_and_breaks(), bool(others), {(each.shape, each.dtype) for each in others if each.numel() >= 2**16}

    assert run_ranks(0, work) == [((1, []), True, set())]


@pytest.mark.slow
@pytest.mark.parametrize(("index", "lora"), [(0, True), (1, False)], ids=["window, lora", "full"])
def test_a_gpus_attention_with_sinks_is_one_graph(tmp_path, index, lora):
    """On the meta device. Sinks call flash attention through a function of our own."""
    folder = expert_reference.save_model(tmp_path, "gpt_oss")

    def work():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
        attention, device = model.model.layers[index].self_attn, model.device
        if lora:
            get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"]), autocast_adapter_dtype=False)
        apply_activation_checkpointing([attention], "full")
        compilation.apply_compile([attention], {"backend": "aot_eager_decomp_partition"})
        for lengths in ([20, 17], [32], [5, 5, 6], [3]):
            hidden = torch.empty(1, sum(lengths), 32, device=device, dtype=torch.bfloat16, requires_grad=True)
            rotary = tuple(hidden.new_empty(1, sum(lengths), 4) for _ in range(2))
            with packed_attention(model, lengths, device, flash=True, longest=64):
                attention(hidden, position_embeddings=rotary, attention_mask=None)[0].sum().backward()
        unreached = [name for name, each in attention.named_parameters() if each.requires_grad and each.grad is None]
        return graphs_and_breaks(), unreached

    assert run_ranks(0, work) == [((1, []), [])]


@pytest.mark.slow
def test_a_gpus_vision_block_takes_any_images_in_two_graphs(tmp_path):
    folder = save_vision_model(tmp_path, "qwen2_vl")

    def work():
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
        block = model.model.visual.blocks[0]
        tower_attention.attend_over_all_images(model)
        apply_activation_checkpointing([block], "full")
        compilation.apply_compile([block], {"backend": "aot_eager_decomp_partition"})
        for sizes in ([20, 12], [4], [8, 8, 24], [400, 4, 4, 16], [36]):
            hidden = torch.empty(sum(sizes), 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
            rotary = tuple(torch.empty(sum(sizes), 8, device="meta") for _ in range(2))
            bounds = torch.tensor([0, *sizes]).cumsum(0, dtype=torch.int32)
            block(hidden, cu_seqlens=bounds, max_seqlen=max(sizes), position_embeddings=rotary).sum().backward()
        return graphs_and_breaks()

    assert run_ranks(0, work) == [(2, [])]


@pytest.mark.slow
def test_attention_that_loops_over_the_examples_stops_compiling():
    """As in fp32 on a GPU. A block that is not checkpointed is compiled around the loop."""

    def work():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 16}
        config = AutoConfig.for_model("llama", num_hidden_layers=1, attention_dropout=0.1, **sizes)
        model = AutoModelForCausalLM.from_config(config).train()
        [block], counts = model.model.layers, []
        compilation.apply_compile([block], {"backend": "eager"})
        for examples in range(1, 7):
            hidden, lengths = torch.randn(1, 5 * examples, 32, requires_grad=True), [5] * examples
            with packed_attention(model, lengths, model.device, flash=False, longest=64):
                block(hidden, position_embeddings=(torch.ones(1, 5 * examples, 8),) * 2).sum().backward()
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return counts

    [counts] = run_ranks(0, work)
    assert counts[1] == counts[-1], counts


@pytest.mark.slow
def test_a_run_resumes_compiled_or_not(tmp_path):
    recipe = runs.write_recipe(tmp_path)

    def work():
        runs.run(recipe, tmp_path / "straight")
        runs.run(recipe, tmp_path / "changed", stop_at=2)
        runs.run(recipe, tmp_path / "changed", "sharding.compile=true", stop_at=4)
        runs.run(recipe, tmp_path / "changed")
        return graphs_and_breaks()

    assert run_ranks(1, work) == [(1, [])]
    runs.assert_close_run(tmp_path / "changed", tmp_path / "straight")


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_failure_names_the_setting(failing):
    def fail(*_):
        raise RuntimeError("no room for kernels\nand a page of detail")

    def work():
        compilers = {"fw_compiler": lambda graph, _: graph, failing: fail}
        block = nn.Linear(4, 4)
        compilation.apply_compile([block], {"backend": aot_autograd(**compilers)})
        with pytest.raises(Failure) as caught:
            block(torch.ones(3, 4)).sum().backward()
        return str(caught.value).splitlines()

    [(first, second)] = run_ranks(0, work)
    assert first == "torch.compile failed on Linear: no room for kernels"
    assert "sharding.compile=false" in second


def test_a_block_that_breaks_the_graph_is_named_once(capfd):
    class Branching(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) if hidden.sum() > 0 else hidden

    def work():
        block = Branching(4, 4)
        apply_activation_checkpointing([block], "full")
        compilation.apply_compile([block], {"backend": "eager"})
        for tokens in (3, 5):
            block(torch.ones(tokens, 4)).sum().backward()
        return block.bias.grad.tolist()

    assert run_ranks(0, work) == [[8] * 4]
    assert capfd.readouterr().err.count("Branching does not compile as one graph") == 1


@pytest.mark.parametrize(
    ("found", "reason"),
    [([None, None], None), ([None, "no Triton"], "no Triton on rank 1"), (["no Triton"] * 2, "no Triton")],
)
def test_auto_compiles_where_every_rank_has_a_gpu_and_a_compiler(monkeypatch, request, found, reason):
    monkeypatch.setattr(compilation, "why_no_compiler", lambda _: found[0])
    monkeypatch.setattr(fusion, "failed_trial", lambda _: None)
    monkeypatch.setattr(ranks, "gather", lambda own: [own, found[1]])
    request.addfinalizer(compilation.why_auto_is_off.cache_clear)
    auto, gpu = ShardingConfig(compile="Auto"), torch.device("cuda", 0)
    assert compilation.why_auto_is_off(gpu) == reason
    assert compilation.compiles(auto, gpu) == (reason is None)
    assert not compilation.compiles(auto, torch.device("cpu"))


def test_auto_is_off_where_the_compiler_is_found_and_does_not_work(monkeypatch):
    monkeypatch.setattr(compilation, "why_no_compiler", lambda _: None)
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=OSError("failed to map segment")))
    reason = compilation.why_auto_is_off.__wrapped__(torch.device("cuda", 0))
    assert reason == "the compiler does not work here: OSError: failed to map segment"


def test_another_word_is_refused():
    with pytest.raises(ValueError, match="true, false or auto"):
        ShardingConfig(compile="always")
