"""Linear layers through oneDNN, on the CPUs where that is faster than torch's default.

torch multiplies fp32 matrices with MKL, which leaves an AMD's AVX-512 unused, and so half its speed.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.models.dropout import runs_eagerly_on_cpu

_LEAST_ROWS, _LEAST_WEIGHTS = 64, 2**16
_SIZES_PER_DOUBLING, _LEAST_STEP = 16, 32


@cache
def onednn_is_faster() -> bool:
    """Decided by the CPU's make and not by a timing, so that every run on a machine rounds alike."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not (
        runs_eagerly_on_cpu(values)
        and weight.numel() >= _LEAST_WEIGHTS
        and values.numel() >= _LEAST_ROWS * values.shape[-1]
        and values.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.enabled
        and onednn_is_faster()
    ):
        return functional.linear(values, weight, bias)
    return _OneDnnLinear.apply(values, weight, bias)  # type: ignore[no-untyped-call]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        return linear(input, self.weight, self.bias)


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values, weight)
        # Detached, since the output may not be changed in place if it is a view.
        return _cut(_product(_filled_up(values), weight, bias), values).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        values, weight = context.saved_tensors
        gradient, (to_values, to_weight, to_bias) = _filled_up(gradients[0]), context.needs_input_grad
        return (
            _cut(_product(gradient, weight.T), values) if to_values else None,
            _product(gradient.T, _filled_up(values).T) if to_weight else None,
            gradient.sum(0) if to_bias else None,
        )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """`left @ right.T + bias`. With a gap between the rows of `right`, oneDNN falls back to a very slow loop."""
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _filled_up(values: Tensor) -> Tensor:
    """As a matrix, with rows of zeros up to one of a few sizes: oneDNN compiles and keeps a kernel for each."""
    matrix = values.flatten(0, -2)
    step = max(_LEAST_STEP, (1 << (len(matrix).bit_length() - 1)) // _SIZES_PER_DOUBLING)
    missing = -len(matrix) % step
    return torch.cat([matrix, matrix.new_zeros(missing, matrix.shape[1])]) if missing else matrix.contiguous()


def _cut(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix[: like.shape[:-1].numel()].view(*like.shape[:-1], -1)
