"""4-bit weights: the format, the layer, and loading on any number of ranks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from hf_fsdp2_trainer import ShardingConfig, shard_model
from hf_fsdp2_trainer.models import nf4
from hf_fsdp2_trainer.runtime.errors import UserError
from tests import tiny
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def round_trip(weight, dtype=torch.float32):
    return nf4.unpack(nf4.pack(weight, dtype), weight.shape[1], nf4.pair_table(dtype, CPU))


def test_the_format_is_torchaos_without_its_second_quantisation():
    to_nf4 = pytest.importorskip("torchao.quantization").to_nf4
    weight = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    theirs = to_nf4(weight)
    torch.testing.assert_close(nf4.levels(), theirs.nf4, atol=1e-4, rtol=0)
    codes = nf4.code_pairs(nf4.pack(weight, torch.float32), 256).flatten()
    assert (codes == theirs.quantized_data).float().mean() > 0.999
    assert (round_trip(weight) - weight).norm() <= (theirs.get_original_weight() - weight).norm()
    assert nf4.packed_width(8192, torch.bfloat16) * 16 / 8192 == 4.25 + 8 / 256


@given(st.integers(1, 5), st.integers(1, 200), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_shape_packs_row_by_row(rows, columns, dtype):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))
    weight[0] = 0
    assert nf4.pack(weight, dtype).shape == (rows, nf4.packed_width(columns, dtype))
    back = round_trip(weight, dtype)
    assert back.equal(torch.cat([round_trip(row[None], dtype) for row in weight]))
    # Half of the widest gap between two levels, and bf16's rounding.
    assert ((back - weight).abs() <= 0.16 * weight.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [64, 128, 192, 256, 1024])
def test_no_codes_read_as_nan(columns, dtype):
    # Every pair of bytes, in an order that rules out as many masks as a run can, and shuffled.
    high = torch.arange(2**16).flip(0) % 256
    words = torch.stack([torch.arange(2**16) // 256, high], 1)
    words = torch.cat([words, words[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]])
    pairs = words.flatten()[: 2**18 - 2**18 % (columns // 2)].view(-1, columns // 2)
    pairs = torch.cat([pairs, pairs])
    blocks = pairs.view(2, -1, 32)
    blocks[0, :, 0] = blocks[1, :, 2] = 0  # a level of -1, so that each scale is 1
    weight = nf4.levels()[torch.stack([pairs // 16, pairs % 16], -1).flatten(1)]
    assert pairs.to(torch.uint8).view(dtype).isnan().any()

    packed = nf4.pack(weight, dtype)
    assert packed.isfinite().all()
    assert nf4.unpack(packed, columns, nf4.pair_table(dtype, CPU)).equal(weight.to(dtype))


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "cuda"])
def test_gathered_weights_are_the_packed_ones_bit_for_bit(tmp_path, gpu):
    folder = tiny.save_model(tmp_path, dtype=torch.bfloat16, hidden_size=256, intermediate_size=512)
    weight = AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp.up_proj.weight.detach()

    def work():
        model = shard_model(folder, ShardingConfig(precision="mixed", quantize="nf4"), peft_config=LoraConfig(r=4))
        block = model.get_submodule("base_model.model.model.layers.0")
        block.unshard()
        gathered = block.mlp.up_proj.weight.detach()
        copy = torch.empty_like(gathered)
        torch._foreach_copy_([copy], [gathered])  # as FSDP does, but not on one rank
        return [each.view(torch.uint8).cpu() for each in (copy, nf4.pack(weight.to(copy.device), torch.bfloat16))]

    for gathered, packed in run_ranks(min(torch.cuda.device_count(), 2) if gpu else 2, work, gpu=gpu):
        assert gathered.equal(packed)


def test_the_layer_is_a_linear_layer_that_keeps_no_unpacked_weight():
    linear = nn.Linear(100, 24)
    layer = nf4.NF4Linear(linear, nf4.pair_table(torch.float32, CPU))
    layer.weight = nn.Parameter(nf4.pack(linear.weight.detach(), torch.float32), requires_grad=False)
    linear.weight.data = round_trip(linear.weight.detach())
    inputs, saved = torch.randn(2, 3, 100, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        output = layer(inputs)
    assert max(saved) < linear.weight.numel() / 4
    torch.testing.assert_close(output, linear(inputs))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (output, linear(inputs))))


def test_layers_of_two_widths_compile_with_dynamic_shapes():
    layers = nn.Sequential()
    for linear in (nn.Linear(256, 100), nn.Linear(100, 8)):
        layers.append(nf4.NF4Linear(linear, nf4.pair_table(torch.float32, CPU)))
        layers[-1].weight = nn.Parameter(nf4.pack(linear.weight.detach(), torch.float32), requires_grad=False)

    def work():
        inputs = torch.randn(3, 256, requires_grad=True)
        outputs = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")(inputs), layers(inputs)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in outputs))

    run_ranks(0, work)


def test_a_compiled_layer_keeps_no_unpacked_weight():
    linear = nn.Linear(256, 24)
    layer = nf4.NF4Linear(linear, nf4.pair_table(torch.float32, CPU))
    layer.weight = nn.Parameter(nf4.pack(linear.weight.detach(), torch.float32), requires_grad=False)

    def work():
        compiled, saved = torch.compile(layer, fullgraph=True, backend="aot_eager"), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            compiled(torch.randn(3, 256, requires_grad=True))
        return max(saved)

    assert run_ranks(0, work)[0] < linear.weight.nbytes / 4


def test_a_model_with_no_linear_layers_is_refused():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1))
    with pytest.raises(UserError, match="Conv1D"):
        nf4.quantize(model.requires_grad_(False), CPU)
