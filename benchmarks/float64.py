"""Extraction in float64, where rounding is too small to hide a row that was lost or trained twice.

It is copied to a host as a user's own module. It changes the process that builds its model.
"""

import time
from typing import Any

import torch

from raytrain.tasks.extraction.extraction_task import ExtractionTask


class Float64Task(ExtractionTask):
    """Each step waits for `task_options.seconds`, as it would for a GPU."""

    def build_model(self, labels: Any, export: Any = None) -> Any:
        torch.Tensor.float = lambda values: values if values.dtype == torch.float64 else values.to(torch.float32)
        model = super().build_model(labels, export).double()
        model.begin_step = lambda step, steps: time.sleep(self.job.task_options.get("seconds", 0))
        return model
