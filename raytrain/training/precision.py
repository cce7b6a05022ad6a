"""The number format of a step, and fp16's loss scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raytrain.job import Job

STEPS_TO_DOUBLE_THE_SCALE = 2000
LEAST_LOSS_SCALE = 2**-10
"""Below this, an overflow counts as divergence."""
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    half_weights: bool

    @classmethod
    def of(cls, job: Job, device: torch.device) -> "Precision":
        name = job.train.precision
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.get_device_capability(device) >= _FIRST_WITH_BF16 else "fp16"
        dtype = _DTYPES.get(name, torch.float32)
        # DeepSpeed's loss scale belongs to its half-weights mode.
        forced = dtype == torch.float16 and job.scaling.strategy.startswith("zero")
        return cls(dtype, dtype != torch.float32 and (job.train.half_weights or forced))

    @property
    def autocasts(self) -> bool:
        return self.dtype != torch.float32 and not self.half_weights

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16


class LossScale:
    """Halves at an overflow and doubles after a long calm, all on the device, so that the step waits for nothing.

    `torch.amp.GradScaler` would take two more passes over the gradients than the fused optimizer needs.
    """

    def __init__(self, start: float, device: torch.device) -> None:
        self.value = torch.tensor(start, dtype=torch.float32, device=device)
        self.calm_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        torch._amp_update_scale_(self.value, self.calm_steps, overflowed, 2.0, 0.5, STEPS_TO_DOUBLE_THE_SCALE)
