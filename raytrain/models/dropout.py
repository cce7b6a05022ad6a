"""Dropout that is cheap on a CPU, where torch spends longer on the masks than on the products they thin."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_LEVELS = 2**16


def runs_eagerly_on_cpu(values: Tensor) -> bool:
    """Only then do the CPU's own kernels apply: `torch.compile` can trace neither NumPy's generator nor their loops."""
    return values.device.type == "cpu" and not torch.compiler.is_compiling()


def dropout(values: Tensor, rate: float) -> Tensor:
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    if not dropped:
        return values
    if not runs_eagerly_on_cpu(values):
        return functional.dropout(values, rate)
    # Seeded from torch, so that `manual_seed` and gradient checkpointing replay the mask.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(-(-values.numel() // 4)).view(np.int16)[: values.numel()]
    kept = torch.from_numpy((draws >= dropped - _LEVELS // 2).view(np.uint8)).view(values.shape)
    return values * kept.to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p if self.training else 0.0)


def configure_dropout(model: nn.Module, rate: float | None) -> None:
    """Put the cheap dropout in place of torch's, and set every rate to `rate` if one is given."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, Dropout(child.p if rate is None else rate))
        for name, value in list(vars(module).items()):
            # Attention modules tend to keep their rate as a plain number.
            if rate is not None and "dropout" in name and isinstance(value, float):
                setattr(module, name, rate)
