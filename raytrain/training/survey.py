"""Measuring a starting model for a sweep: how long it takes to answer one row, and how large its export is."""

import time
from statistics import median

import numpy as np
import torch
from torch import nn

from raytrain.training.batches import SplitCollator
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_starting
from raytrain.training.world import World

_MOST_ROWS, _LEAST_ROWS, _SECONDS = 25, 3, 0.5


def latency_and_size(run: Run, world: World) -> tuple[float, float]:
    """In milliseconds and megabytes. All ranks call this together."""
    model = load_starting(run, world)
    size = sum(each.numel() for each in model.parameters()) * run.task.export_dtype.itemsize
    return 1000 * _seconds_for_a_row(model, run, world), size / 1e6


@torch.no_grad()
def _seconds_for_a_row(model: nn.Module, run: Run, world: World) -> float:
    collator, rows, seconds = SplitCollator(run, "validation", world), run.corpus.splits["validation"].rows, []
    for row in np.random.default_rng(0).integers(rows, size=_MOST_ROWS):
        began = time.perf_counter()
        run.task.evaluate(model, collator.collate(np.array([row])).to(world.device))[0].item()
        seconds.append(time.perf_counter() - began)
        if world.sum_on_host(len(seconds) >= _LEAST_ROWS and sum(seconds) >= _SECONDS)[0]:
            break
    return median(seconds)
