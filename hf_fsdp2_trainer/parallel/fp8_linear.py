"""A linear layer on torchao's float8 tensors. Only a run with `sharding.fp8` imports this."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, GemmInputRole, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear
from torchao.float8.float8_training_tensor import hp_tensor_and_scale_to_float8
from torchao.float8.float8_utils import tensor_to_scale

_INPUT, _WEIGHT, _GRADIENT = GemmInputRole.INPUT, GemmInputRole.WEIGHT, GemmInputRole.GRAD_OUTPUT
_DTYPES = {_INPUT: torch.float8_e4m3fn, _WEIGHT: torch.float8_e4m3fn, _GRADIENT: torch.float8_e5m2}


def convert(model: nn.Module, layers: Collection[nn.Module], *, emulate: bool) -> None:
    """The weights are gathered as ever. A float8 gather would leave evaluation without the weights that are saved."""
    modes = {name: layer.training for name, layer in model.named_modules() if layer in layers}
    # This call also steers Inductor round a fault of Triton's in float8 kernels.
    config = Float8LinearConfig(emulate=emulate, round_scales_to_power_of_2=True)
    convert_to_float8_training(model, module_filter_fn=lambda layer, _: layer in layers, config=config)
    for name, training in modes.items():
        model.get_submodule(name).train(training).__class__ = Fp8Linear


class Fp8Linear(Float8Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():  # evaluation and generation show the model as it will be saved
            return nn.functional.linear(input, self.weight, self.bias)
        output = _Product.apply(input, self.weight, self.linear_mm_config)
        return output if self.bias is None else output + self.bias


@torch.compiler.allow_in_graph
class _Product(torch.autograd.Function):
    """torchao's own takes a gradient for a frozen weight too, and the layout of its padded tensors changes with the
    number of tokens, which one graph for all lengths can't follow."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, kernels: Any) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        scale, weight_scale = _scale(rows, _INPUT), _scale(weight, _WEIGHT)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, scale, weight, weight_scale)
        ctx.kernels = kernels
        output = torch.mm(_cast(rows, scale, _INPUT, kernels), _cast(weight, weight_scale, _WEIGHT, kernels).t())
        return output.reshape(*inputs.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        inputs, input_scale, weight, weight_scale = ctx.saved_tensors
        rows, kernels = grad.reshape(-1, grad.shape[-1]), ctx.kernels
        scale, input_grad, weight_grad = _scale(rows, _GRADIENT), None, None
        rounded = _cast(rows, scale, _GRADIENT, kernels)
        if ctx.needs_input_grad[0]:
            input_grad = torch.mm(rounded, _cast(weight, weight_scale, _WEIGHT, kernels))
            input_grad = input_grad.reshape(*grad.shape[:-1], weight.shape[1])
        if ctx.needs_input_grad[1]:
            # This product sums over the tokens, and the kernel takes them in sixteens. A compiled count is no int.
            missing = (rows.shape[0] + 15) // 16 * 16 - rows.shape[0]
            if not isinstance(missing, int) or missing:
                rows, inputs = (nn.functional.pad(each.contiguous(), (0, 0, 0, missing)) for each in (rows, inputs))
                rounded = _cast(rows, scale, _GRADIENT, kernels)
            weight_grad = torch.mm(rounded.t(), _cast(inputs, input_scale, _INPUT, kernels))
        return input_grad, weight_grad, None


def _scale(tensor: Tensor, role: Any) -> Tensor:
    """A power of two moves only exponents, so a token is rounded alike whatever it is packed with."""
    return tensor_to_scale(tensor, _DTYPES[role], round_scales_to_power_of_2=True)


def _cast(tensor: Tensor, scale: Tensor, role: Any, kernels: Any) -> Tensor:
    return hp_tensor_and_scale_to_float8(tensor, scale, _DTYPES[role], kernels, role)
