"""torchao's float8 linear layer, for trained and for frozen weights. Only a run with `sharding.fp8` imports this."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, GemmInputRole, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

# A scale that is a power of two moves only exponents, so a token is rounded alike whatever it is packed with.
# The weights are gathered as they always are: a float8 gather has other scales, and needs ranks that divide the rows.
_CONFIG = Float8LinearConfig(round_scales_to_power_of_2=True, pad_inner_dim=True)


def convert(model: nn.Module, layers: Collection[nn.Module], *, emulate: bool) -> None:
    modes = {name: layer.training for name, layer in model.named_modules() if layer in layers}
    convert_to_float8_training(
        model, module_filter_fn=lambda layer, _: layer in layers, config=replace(_CONFIG, emulate=emulate)
    )
    for name, training in modes.items():
        model.get_submodule(name).train(training).__class__ = Fp8Linear


class Fp8Linear(Float8Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # evaluation and generation show the model as it will be saved
            return nn.functional.linear(input, self.weight, self.bias)
        if self.weight.requires_grad:
            return Float8Linear.forward(self, input)  # not `super()`: for a split weight, `self` is a stand-in
        output = _FrozenProduct.apply(input, self.weight, self.linear_mm_config)
        return output if self.bias is None else output + self.bias


@torch.compiler.allow_in_graph
class _FrozenProduct(torch.autograd.Function):
    """torchao's own would keep the input, and spend a third product on a gradient that nothing uses."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, kernels: Any) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.kernels = kernels
        return _product(inputs, GemmInputRole.INPUT, _CONFIG.cast_config_input, weight.t(), kernels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        [weight] = ctx.saved_tensors
        cast = _CONFIG.cast_config_grad_output
        return _product(grad, GemmInputRole.GRAD_OUTPUT, cast, weight, ctx.kernels), None, None


def _product(rows: Tensor, role: Any, cast: Any, matrix: Tensor, kernels: Any) -> Tensor:
    left = _to_float8(rows.reshape(-1, rows.shape[-1]), role, cast, kernels)
    right = _to_float8(matrix, GemmInputRole.WEIGHT, _CONFIG.cast_config_weight, kernels)
    return torch.mm(left, right).reshape(*rows.shape[:-1], matrix.shape[1])


def _to_float8(tensor: Tensor, role: Any, cast: Any, kernels: Any) -> Tensor:
    return hp_tensor_to_float8_dynamic(
        tensor, cast.target_dtype, kernels, gemm_input_role=role, round_scales_to_power_of_2=True
    )
