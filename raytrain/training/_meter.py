"""Collecting the figures of the steps since the last log line, without waiting for the device."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain._errors import TrainingError
from raytrain.data._store import SplitReader
from raytrain.tasks._task import Batch
from raytrain.training._run import Run
from raytrain.training._world import World

_ROWS_NAMED = 32


class Meter:
    def __init__(self, run: Run, world: World) -> None:
        self._run = run
        self._world = world
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._waited = 0.0
        self._sizes = np.zeros(3, np.int64)
        self._losses: list[Tensor] = []
        self._norms: list[Tensor] = []

    def add(self, batches: Sequence[Batch], waited: float, loss: Tensor, norm: Tensor) -> None:
        self._waited += waited
        self._sizes += np.sum([(batch.rows, batch.tokens, batch.padding) for batch in batches], axis=0)
        self._losses.append(loss)
        self._norms.append(norm)

    def read(self, step: int) -> dict[str, Any]:
        """Means over the steps since `restart`. All ranks raise together if one of them went wrong."""
        steps = len(self._losses)
        losses = self._world.sum(torch.stack(self._losses)).cpu()
        norms = torch.stack(self._norms).cpu()
        seconds = time.perf_counter() - self._began
        self._check_finite(step - steps + 1, losses, norms)
        sizes, waits = zip(*self._world.gather((self._sizes, self._waited)), strict=True)
        rows, tokens, padding = np.sum(sizes, axis=0).tolist()
        return {
            "loss": float(losses.mean()),
            "grad_norm": float(norms.mean()),
            "step_seconds": seconds / steps,
            "reader_wait_seconds": max(waits) / steps,
            "rows_per_step": rows / steps,
            "rows_per_second": rows / seconds,
            "tokens_per_second": tokens / seconds,
            "padding_share": padding / (tokens + padding),
        }

    def _check_finite(self, first_step: int, losses: Tensor, norms: Tensor) -> None:
        for step, (loss, norm) in enumerate(zip(losses.tolist(), norms.tolist(), strict=True), first_step):
            if not np.isfinite([loss, norm]).all():
                ids = np.sort(self._run.plan.rows_of(step))
                places = ", ".join(SplitReader(self._run.corpus, "train").places(ids[:_ROWS_NAMED]))
                more = f" and {len(ids) - _ROWS_NAMED} more" if len(ids) > _ROWS_NAMED else ""
                raise TrainingError(
                    f"training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
                    f"Try lower learning rates. That step's rows: {places}{more}"
                )
