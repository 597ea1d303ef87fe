"""`sharding.fp8`, against float8 rounding written out in plain PyTorch."""

import math
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from hf_fsdp2_trainer import DataConfig, FSDP2Trainer, ShardingConfig, shard_model
from hf_fsdp2_trainer.parallel.activation_checkpointing import apply_activation_checkpointing
from hf_fsdp2_trainer.parallel.compilation import apply_compile
from hf_fsdp2_trainer.parallel.fp8 import apply_fp8
from hf_fsdp2_trainer.parallel.fp8_linear import Fp8Linear, convert
from hf_fsdp2_trainer.runtime import devices
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import reference, tiny
from tests.checkpoint import runs
from tests.ranks import run_ranks
from tests.tiny_vision import save_vision_model
from tests.trainer.test_packed import EPS, LINEARS, RATE, ROWS, arguments
from tests.trainer.test_vision import Gradients

LORA = LoraConfig(r=16, target_modules=LINEARS, init_lora_weights=False)  # wide enough to be taken for a layer


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rounded(tensor, dtype=torch.float8_e4m3fn):
    scale = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / tensor.abs().max().item()))
    return (tensor.float() * scale).to(dtype).float() / scale


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(rounded(inputs), rounded(weight))
        return rounded(inputs) @ rounded(weight).T

    @staticmethod
    def backward(ctx, grad):
        (inputs, weight), grad = ctx.saved_tensors, rounded(grad, torch.float8_e5m2)
        return grad @ weight, grad.flatten(0, -2).T @ inputs.flatten(0, -2)


def in_float8(layer, inputs):
    return Product.apply(inputs, layer.weight) + (0 if layer.bias is None else layer.bias)


def plain_gradients(folder, row, lora, *, fp8):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    for name, layer in model.named_modules():
        if fp8 and name.endswith(tuple(LINEARS)):
            layer.forward = partial(in_float8, layer)
    set_seed(42)
    model = get_peft_model(model, lora) if lora else model
    reference.mean_loss(model, [reference.tokenise(AutoTokenizer.from_pretrained(folder), row)], backward=True)
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    ours, theirs = (torch.cat([each[name].flatten().float().cpu() for name in ours]) for each in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def train(folder, out, rows=ROWS, lora=None, tokens=160, **sharding):
    """The losses and the gradients of each step."""
    seen = Gradients()
    trainer = FSDP2Trainer(
        str(folder),
        arguments(out, max_grad_norm=0),
        train_dataset=rows,
        data=DataConfig(batch_size=6, shuffle=False, micro_batch_tokens=tokens),
        sharding=ShardingConfig(fp8=True, **sharding),
        peft_config=lora,
        callbacks=[seen],
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], seen.steps


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"), attention_bias=True)


@pytest.mark.parametrize("trained", [True, False])
def test_a_layer_rounds_as_the_reference_does(trained):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 48)).requires_grad_(trained)
    plain, inputs, grad = model[0], torch.randn(2, 7, 32, requires_grad=True), torch.randn(2, 7, 48) * 1e-5
    convert(model, [plain], emulate=True)
    leaves = [each for each in (inputs, *model.parameters()) if each.requires_grad]
    outputs = model(inputs), in_float8(plain, inputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, grad) for each in outputs), atol=1e-10, rtol=1e-5)
    with torch.no_grad():
        assert model(inputs).equal(plain(inputs))


@pytest.mark.parametrize(
    ("lora", "sharding"),
    [
        (None, {}),
        (LORA, {}),
        slow(None, {"activation_checkpointing": "selective", "cpu_offload": True}),
        slow(LORA, {"activation_checkpointing": "none", "activation_offload": True}),
    ],
    ids=["full", "lora", "full-offload", "lora-offload"],
)
def test_gradients_are_those_of_float8_rounding(llama, tmp_path, lora, sharding):
    """With one example in the step, so that the reference has the same scales."""
    [ours] = run_ranks(0, lambda: train(llama, tmp_path, ROWS[:1], lora, **sharding)[1][0])
    # The last bit of attention's result can tip a value into the next float8, so the two are not equal.
    assert distance(ours, plain_gradients(llama, ROWS[0], lora, fp8=True)) < 0.02
    assert 0.08 < distance(ours, plain_gradients(llama, ROWS[0], lora, fp8=False)) < 0.4


@pytest.mark.parametrize(
    ("lora", "sharding"),
    [(None, {}), slow(LORA, {}), slow(None, {"context_parallel": 3})],
    ids=["full", "lora", "context"],
)
def test_one_and_three_ranks_give_one_curve(llama, tmp_path, lora, sharding):
    [(one, [whole, *_])] = run_ranks(1, lambda: train(llama, tmp_path / "1", lora=lora, tokens=4096))
    three, [shared, *_] = run_ranks(3, lambda: train(llama, tmp_path / "3", lora=lora, **sharding))[0]
    assert three == pytest.approx(one, rel=2e-3)
    assert distance(shared, whole) < 0.02
    assert one == pytest.approx(reference.train(llama, ROWS, 6, RATE, lora=lora, eps=EPS)[0], rel=2e-2)


@pytest.mark.slow
def test_beside_preference_pairs(tmp_path):
    pairs = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": other["messages"][1:]}
        for row, other in zip(ROWS[:4], ROWS[4:8], strict=True)
    ]
    recipe = runs.write_recipe(tmp_path)
    tiny.write_jsonl(tmp_path / "train.jsonl", pairs)

    def work():
        for fp8 in (False, True):
            settings = ["objective.name=dpo", "data.eval=null", "training.num_train_epochs=5", f"sharding.fp8={fp8}"]
            runs.run(recipe, tmp_path / str(fp8), *settings)

    run_ranks(0, work)
    plain, ours = (
        [each["loss"] for each in runs.metrics(tmp_path / name) if "loss" in each] for name in ("False", "True")
    )
    assert plain != ours == pytest.approx(plain, abs=0.05)
    assert ours[-1] < ours[0] - 0.2


@pytest.mark.parametrize("count", [1, slow(2)])
def test_a_run_resumes_with_the_option_kept_or_changed(tmp_path, count):
    recipe, on, off = runs.write_recipe(tmp_path), "sharding.fp8=true", "sharding.fp8=false"
    routes = {"kept": (on, on), "dropped": (on, off), "taken": (off, on)}

    def work():
        runs.run(recipe, tmp_path / "on", on)
        for name, (first, second) in routes.items():
            runs.run(recipe, tmp_path / name, first, stop_at=2)
            layouts[name] = stored(tmp_path / name / "checkpoint-2")
            runs.run(recipe, tmp_path / name, second)
        assert layouts["kept"] == layouts["taken"] != {}

    def stored(folder):
        files = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
        slices = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
        return {key: (each.get_dtype(), each.get_shape()) for key, each in slices.items()}

    layouts = {}
    run_ranks(count, work)
    runs.assert_same_run(tmp_path / "kept", tmp_path / "on")
    curves = {name: [each["loss"] for each in runs.metrics(tmp_path / name) if "loss" in each] for name in routes}
    assert curves["dropped"][:2] == curves["kept"][:2] != curves["taken"][:2]
    for name in ("dropped", "taken"):
        assert curves[name] == pytest.approx(curves["kept"], rel=5e-3)
        assert curves[name][2:] != curves["kept"][2:]
    # The export is an ordinary model, and the evaluation was of that model.
    assert stored(tmp_path / "on") == stored(tmp_path / "base")
    model, tokenizer = (kind.from_pretrained(tmp_path / "on") for kind in (AutoModelForCausalLM, AutoTokenizer))
    loss = reference.mean_loss(model, [reference.tokenise(tokenizer, row) for row in tiny.chats(3, seed=1)])
    evaluated = [line["eval_loss"] for line in runs.metrics(tmp_path / "on") if "eval_loss" in line]
    assert evaluated[-1] == pytest.approx(loss, rel=1e-5)


def test_which_layers_take_it(tmp_path):
    sizes = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    experts = tiny.save_model(tmp_path / "moe", "qwen2_moe", shared_expert_intermediate_size=32, **sizes)
    vision = save_vision_model(tmp_path / "vision", "qwen2_vl")
    uneven = tiny.save_model(tmp_path / "uneven", intermediate_size=72, vocab_size=272)

    def converted(folder, lora=None):
        model = shard_model(str(folder), ShardingConfig(fp8=True), peft_config=lora)
        names = [name for name, layer in model.named_modules() if isinstance(layer, Fp8Linear)]
        return {name.split("layers.", 1)[1].split(".", 1)[1] for name in names}

    attention = {f"self_attn.{name}" for name in LINEARS[:4]}
    dense = attention | {f"mlp.{name}" for name in LINEARS[4:]}

    def work():
        assert converted(experts) == attention | {f"mlp.shared_expert.{name}" for name in LINEARS[4:]}
        assert converted(vision) == dense
        assert converted(vision, LoraConfig(r=16, use_dora=True)) == {f"{name}.base_layer" for name in dense}
        assert converted(uneven) == attention

    run_ranks(0, work)


class Products(TorchDispatchMode):
    """Counts the float8 kernel's calls."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types:
            return NotImplemented
        self.count += func is torch.ops.aten._scaled_mm.default
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("trained", "products"), [(True, 3), (False, 2)])
def test_the_kernel_takes_any_number_of_tokens(trained, products):
    """The meta device has a GPU's rules for shapes and strides. A CPU has none."""
    model = nn.Sequential(nn.Linear(32, 48, device="meta", dtype=torch.bfloat16)).requires_grad_(trained)
    convert(model, [model[0]], emulate=False)
    for tokens in (1, 16, 37):
        inputs = torch.empty(1, tokens, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)
        with Products() as seen:
            model(inputs).sum().backward()
        assert (seen.count, inputs.grad.shape, inputs.grad.dtype) == (products, inputs.shape, torch.bfloat16)


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_the_kernel_gives_the_emulated_numbers(trained, mode):
    def gradients(emulate):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 32)).requires_grad_(trained)
        convert(model, [model[0], model[2]], emulate=emulate)
        apply_activation_checkpointing([model], mode)
        inputs = torch.randn(21, 32, requires_grad=True)
        model(inputs).square().sum().backward()
        return [each.grad for each in (inputs, *model.parameters())]

    torch.testing.assert_close(gradients(False), gradients(True), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_compiled_backward_pass_repeats_no_search_for_a_scale_and_no_unread_product():
    """As the planner assumes."""
    found = []

    def count(graph, _):
        targets = [node.target for node in graph.graph.nodes]
        found.append((targets.count(torch.ops.aten.max.default), targets.count(torch.ops.aten._scaled_mm.default)))
        return make_boxed_func(graph)

    def work():
        model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)).to("meta", torch.bfloat16)
        convert(model, [model[0], model[2]], emulate=False)
        apply_activation_checkpointing([model], "full")
        backend = aot_autograd(fw_compiler=count, bw_compiler=count, partition_fn=min_cut_rematerialization_partition)
        apply_compile([model], {"backend": backend})
        model(torch.empty(16, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        return found

    # Forward, two inputs and two weights are searched. Backward, two gradients are, and the first product runs again.
    assert run_ranks(0, work) == [[(4, 2), (2, 4 + 1)]]


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="4-bit weights of quantize"):
        ShardingConfig(fp8=True, quantize="nf4")
    block, gpu = nn.Sequential(nn.Linear(24, 16)), torch.device("cuda", 0)
    with pytest.raises(UserError, match="multiples of 16"):
        apply_fp8(block, [block], torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(UserError, match=r"NVIDIA A100 has compute capability 8\.0, and float8 needs 8\.9"):
        apply_fp8(block, [block], gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    with mock.patch.dict(sys.modules, torchao=None), pytest.raises(UserError, match=r"hf-fsdp2-trainer\[fp8\]"):
        apply_fp8(block, [block], gpu)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_product_has_the_references_numbers_at_any_length(kind, compiled):
    """A loss would hardly show it if a kernel spoiled part of one gradient, as Triton's have done."""

    def work():
        device, errors = devices.start(kind), []
        if problem := devices.why_no_float8(device):
            return problem
        model = nn.Sequential(nn.Linear(256, 512, bias=False, device=device, dtype=torch.bfloat16))
        convert(model, [model[0]], emulate=kind == "cpu")
        if compiled:
            apply_compile([model], {"backend": "aot_eager"} if kind == "cpu" else {})
        for tokens in (37, 512, 301):
            inputs, grad = (model[0].weight.new_empty(1, tokens, width).normal_() for width in (256, 512))
            ours = [inputs.requires_grad_(), model[0].weight]
            plain = [each.detach().float().requires_grad_() for each in ours]
            results = [
                (output, *torch.autograd.grad(output, leaves, grad.to(output.dtype)))
                for output, leaves in ((model(inputs), ours), (Product.apply(*plain), plain))
            ]
            errors += [((a - b).abs().max() / b.abs().max()).item() for a, b in zip(*results, strict=True)]
        return errors

    [outcome] = run_ranks(0, work, gpu=kind == "cuda")
    if isinstance(outcome, str):
        pytest.skip(outcome)
    assert all(error < 0.02 for error in outcome), outcome


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", [{}, {"compile": True}, {"compile": True, "checkpointed_blocks": 1}], ids=str)
def test_on_gpus(tmp_path, lora, sharding):
    folder = tiny.save_model(tmp_path / "model", head_dim=64)

    def work():
        if problem := devices.why_no_float8(devices.start()):
            return problem
        losses, gradients = train(folder, tmp_path, lora=lora, **sharding)
        return losses, all(grad.isfinite().all().item() for step in gradients for grad in step.values())

    outcome = run_ranks(min(torch.cuda.device_count(), 2), work, gpu=True)[0]
    if isinstance(outcome, str):
        pytest.skip(outcome)
    wanted = run_ranks(0, lambda: reference.train(folder, ROWS, 6, RATE, lora=lora, eps=EPS)[0])[0]
    assert outcome == (pytest.approx(wanted, rel=4e-2), True)
