"""Grouped experts against transformers' loop over them, and their adapters against plain PEFT's."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from hf_fsdp2_trainer.models.experts import active_parameters, expert_layers
from hf_fsdp2_trainer.models.grouped_products import grouped_product
from hf_fsdp2_trainer.parallel.grouped_experts import apply_grouped_experts
from tests.ranks import run_ranks

FAMILIES = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 5},  # transposed, interleaved, with biases
    "llama4_text": {"num_local_experts": 5, "intermediate_size_mlp": 32},
    "nemotron_h": {"n_routed_experts": 5, "moe_intermediate_size": 10, "layers_block_type": ["moe"]},  # no gate
}
IDS = torch.arange(22).view(2, 11)


def built(family, *, rank=None):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(family, **sizes | FAMILIES[family])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    if rank:
        targets = [name for name, weight in model.named_parameters() if weight.ndim == 3]
        model = get_peft_model(model, LoraConfig(r=rank, target_modules=[], target_parameters=targets))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model


def grouped(model):
    apply_grouped_experts(model := copy.deepcopy(model), [])
    return model


def logits_and_gradients(model):
    output = model(input_ids=IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    return output.logits, {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_they_give_the_stock_logits_and_gradients(family, rank):
    stock = built(family, rank=rank)
    ours = grouped(stock)
    assert len(expert_layers(ours)) == 1
    torch.testing.assert_close(logits_and_gradients(ours), logits_and_gradients(stock), atol=1e-6, rtol=1e-4)
    if rank:
        with ours.disable_adapter(), stock.disable_adapter():
            torch.testing.assert_close(*(each(input_ids=IDS, use_cache=False).logits for each in (ours, stock)))


def test_experts_with_a_forward_of_their_own_keep_it():
    stock = built("qwen3_moe")
    experts = stock.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    experts.__class__ = Doubled
    torch.testing.assert_close(logits_and_gradients(grouped(stock)), logits_and_gradients(stock))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_a_product_takes_any_counts_and_widths(counts, inputs, outputs, transposed):
    rows = torch.randn(sum(counts), inputs, requires_grad=True)
    stored = torch.randn(len(counts), *(outputs, inputs) if transposed else (inputs, outputs), requires_grad=True)
    matrices = stored.mT if transposed else stored
    expected = torch.cat([part @ matrix for part, matrix in zip(rows.split(counts), matrices, strict=True)])
    found, grad = grouped_product(rows, matrices, torch.tensor(counts).cumsum(0).int()), torch.randn_like(expected)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, (rows, stored), grad)),
        (expected, *torch.autograd.grad(expected, (rows, stored), grad)),
    )


@pytest.mark.parametrize("rank", [None, 8])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_runs_of_experts_add_up_to_the_layer(family, rank):
    (layer,) = expert_layers(built(family, rank=rank)).values()
    weights = [weight for weight in layer.module.parameters() if weight.requires_grad]
    counts, rows, scales = torch.tensor([3, 1, 0, 0, 2]), torch.randn(6, 32), torch.rand(6)
    whole = layer.compute(rows, counts, scales)
    runs = [(slice(0, 4), 0, 2), (slice(4, 4), 2, 4), (slice(4, 6), 4, 5)]
    parts = torch.cat([layer.compute(rows[own], counts[first:end], first=first) for own, first, end in runs])
    torch.testing.assert_close(
        (whole, *torch.autograd.grad(whole.square().mean(), weights)),
        (parts := parts * scales[:, None], *torch.autograd.grad(parts.square().mean(), weights)),
    )


class Outputs(TorchDispatchMode):
    """Each operation that makes a tensor, with that tensor."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.made.append((func.__name__, result))
        return result


def run_experts(model, dtype=torch.float32, call=lambda module, *inputs: module(*inputs)):
    (layer,) = expert_layers(model).values()
    hidden = torch.randn(3, 32, dtype=dtype, requires_grad=True)
    call(layer.module, hidden, torch.tensor([[0, 1], [4, 1], [2, 0]]), torch.rand(3, 2)).square().sum().backward()
    return layer


def test_adapters_make_nothing_as_large_as_the_experts():
    model = grouped(built("qwen3_moe", rank=4))
    with Outputs() as outputs:
        layer = run_experts(model)
    assert max(tensor.numel() for _, tensor in outputs.made) < layer.base.down_proj.numel() / 2


def test_under_autocast_the_products_are_in_bf16():
    model = grouped(built("qwen3_moe", rank=4))
    with torch.autocast("cpu", torch.bfloat16), Outputs() as outputs:
        run_experts(model)
    assert {tensor.dtype for name, tensor in outputs.made if "grouped" in name} == {torch.bfloat16}


def test_checkpointing_does_not_repeat_the_last_product():
    model = grouped(built("qwen3_moe"))
    with Outputs() as outputs:
        run_experts(model, call=lambda *inputs: checkpoint(*inputs, use_reentrant=False))
    assert sum("grouped" in name for name, _ in outputs.made) == 2 + 1 + 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_run_on_fake_tensors(dtype):
    model = grouped(built("gpt_oss", rank=4)).to(dtype)
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer = run_experts(model, dtype)
    assert all(each.grad.shape == each.shape for each in layer.module.parameters() if each.requires_grad)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[3, 0, 1, 13, 0], [0, 0]])
def test_on_a_gpu_an_expert_with_no_rows_gets_a_gradient_of_zero(counts):
    def work():
        rows, stored = (torch.randn(*shape, 64).cuda().bfloat16() for shape in ([sum(counts)], [len(counts), 4]))
        torch.full((2**20,), torch.nan, device="cuda")  # so that memory which the kernel leaves unwritten shows
        ends = torch.tensor(counts).cumsum(0).int().cuda()
        found = grouped_product(rows, stored.requires_grad_().mT, ends)
        expected = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(counts), stored, strict=True)])
        results = [(each, *torch.autograd.grad(each.square().sum(), stored)) for each in (found, expected)]
        torch.testing.assert_close(*results, atol=0.5, rtol=0.02)

    run_ranks(0, work, gpu=True)


def test_our_operator_counts_its_work():
    with FakeTensorMode(), FlopCounterMode(display=False) as counter:
        rows, matrices = torch.empty(5, 8, requires_grad=True), torch.empty(3, 8, 4, requires_grad=True)
        grouped_product(rows, matrices, torch.empty(3, dtype=torch.int32)).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 5 * 8 * 4


def test_a_token_uses_only_its_own_experts():
    model = built("qwen3_moe")
    assert active_parameters(model) == model.num_parameters() - (5 - 2) * 3 * 24 * 32
