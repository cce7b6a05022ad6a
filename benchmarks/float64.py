"""Extraction in float64, where rounding is too small to hide a row that was lost or trained twice.

It is copied to a host as a user's own module. It changes the process that builds its model.
"""

import time
from typing import Any

import torch

from raytrain.models.packing import map_tensors
from raytrain.tasks.extraction.extraction_task import ExtractionTask


def _float(values: torch.Tensor) -> torch.Tensor:
    """The optimizer takes its flag for an overflow only in float32."""
    return values.to(torch.float32 if values.dtype == torch.bool and not values.ndim else torch.float64)


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.double() if values.is_floating_point() else values


class Float64Task(ExtractionTask):
    """Each step waits for `task_options.seconds`, as it would for a GPU."""

    def build_model(self, labels: Any, export: Any = None) -> Any:
        torch.Tensor.float = _float
        model = super().build_model(labels, export).double()
        model.register_forward_pre_hook(lambda _, inputs: map_tensors(inputs, _widened))
        model.begin_step = lambda step, steps: time.sleep(self.job.task_options.get("seconds", 0))
        return model
