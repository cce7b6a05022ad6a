"""An encoder whose layers multiply in int8, and whose table of tokens is stored so.

A few channels of an encoder's states are far larger than the rest, and a few tokens are. One scale for a whole batch
would round all others to almost nothing, and make a row's answer depend on its neighbours. So each token gets a scale
of its own as the graph runs. Before that, each channel's size is shared evenly between the states and the weights, as
in SmoothQuant.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from raytrain.tasks.contract import TaskModel

_STATE_LEVELS, _MIDDLE = 127, 128
_WEIGHT_LEVELS = 63
"""A CPU without VNNI adds two products in 16 bits, which larger weights would overflow."""
_LEAST_SCALE, _LEAST_SIZE = 1e-12, 1e-4

Sizes = dict[str, Tensor]
"""For each linear layer, by its name in the encoder: the summed squares of each input channel, in any unit."""


@contextmanager
def measuring_channels(model: TaskModel) -> Iterator[Sizes]:
    """Collects the sizes from whatever the model is run on in this block."""
    sizes: Sizes = {}

    def add(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes[name] = sizes.get(name, 0) + _squares(inputs[0].flatten(0, -2))

    stacked = set(model.layers().modules())
    with ExitStack() as stack:
        for name, module in model.encoder.named_modules():
            if module in stacked and isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_pre_hook(partial(add, name)))
        yield sizes


@torch.no_grad()
def quantise(encoder: Any, sizes: Sizes) -> None:
    """The result can only be exported, since torch does not run its operators."""
    for name, squares in sizes.items():
        if isinstance(layer := encoder.get_submodule(name), nn.Linear):
            encoder.set_submodule(name, _Linear(layer, squares))
    if type(table := encoder.get_input_embeddings()) is nn.Embedding:
        encoder.set_input_embeddings(_Embedding(table))


def _scales(rows: Tensor, levels: int) -> Tensor:
    return (rows.abs().amax(1) / levels).clamp(min=_LEAST_SCALE)


def _squares(rows: Tensor) -> Tensor:
    return (rows / _scales(rows, 1)[:, None]).square().sum(0)


def _rounded(rows: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    scales = _scales(rows, levels)
    return (rows / scales[:, None]).round().to(torch.int8), scales


def _relative_sizes(squares: Tensor) -> Tensor:
    return (squares / squares.max().clamp(min=_LEAST_SCALE)).sqrt().clamp(min=_LEAST_SIZE)


class _Linear(nn.Module):
    def __init__(self, layer: nn.Linear, squares: Tensor) -> None:
        super().__init__()
        self.balance = nn.Buffer((_relative_sizes(_squares(layer.weight)) / _relative_sizes(squares)).sqrt())
        weight, scales = _rounded(layer.weight / self.balance, _WEIGHT_LEVELS)
        self.weight, self.scales, self.bias = nn.Buffer(weight.T.contiguous()), nn.Buffer(scales), layer.bias
        self.one, self.middle = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(_MIDDLE, dtype=torch.uint8))

    def forward(self, states: Tensor) -> Tensor:
        states = states * self.balance
        scales = (states.abs().amax(-1, keepdim=True) / _STATE_LEVELS).clamp(min=_LEAST_SCALE)
        whole = symbolic(
            "QuantizeLinear", (states / scales, self.one, self.middle), dtype=torch.uint8, shape=states.shape
        )
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (whole, self.weight, self.one, self.scales, self.middle),
            dtype=torch.float32,
            shape=(*states.shape[:-1], len(self.scales)),
            version=1,
        )
        return product * scales if self.bias is None else product * scales + self.bias


class _Embedding(nn.Module):
    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.weight, self.scales = map(nn.Buffer, _rounded(table.weight, _STATE_LEVELS))

    def forward(self, ids: Tensor) -> Tensor:
        rows, scales = (nn.functional.embedding(ids, each) for each in (self.weight, self.scales[:, None]))
        return rows.float() * scales
