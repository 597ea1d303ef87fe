"""4-bit weights: the format, the layer, and loading on any number of ranks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchao.quantization import to_nf4
from transformers import AutoConfig, AutoModelForCausalLM

from hf_fsdp2_trainer.errors import UserError
from hf_fsdp2_trainer.sharding import nf4

CPU = torch.device("cpu")


def round_trip(weight, dtype=torch.float32):
    return nf4.unpack(nf4.pack(weight, dtype), weight.shape[1], nf4.pair_table(dtype, CPU))


def test_the_format_is_torchaos_without_its_second_quantisation():
    weight = torch.randn(128, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    theirs = to_nf4(weight)
    torch.testing.assert_close(nf4.levels(), theirs.nf4, atol=1e-4, rtol=0)
    codes = nf4.pack(weight, torch.float32).view(torch.uint8)[:, :128].flatten()
    assert (codes == theirs.quantized_data).float().mean() > 0.999
    assert (round_trip(weight) - weight).norm() <= (theirs.get_original_weight() - weight).norm()
    assert nf4.pack(weight, torch.bfloat16).nbytes * 8 == 4.25 * weight.numel()


@given(st.integers(1, 5), st.integers(1, 200), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_shape_packs_row_by_row(rows, columns, dtype):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns))
    weight[0] = 0
    assert nf4.pack(weight, dtype).shape == (rows, nf4.packed_width(columns, dtype))
    back = round_trip(weight, dtype)
    assert back.equal(torch.cat([round_trip(row[None], dtype) for row in weight]))
    # Half of the widest gap between two levels, and bf16's rounding.
    assert ((back - weight).abs() <= 0.16 * weight.abs().amax(1, keepdim=True)).all()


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


def test_a_model_with_no_linear_layers_is_refused():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1))
    with pytest.raises(UserError, match="Conv1D"):
        nf4.quantize(model.requires_grad_(False), CPU)
