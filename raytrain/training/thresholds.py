"""Fitting `model.threshold`: scoring a split at several values in one pass, and taking the best."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from raytrain.results import Scores, Validation
from raytrain.tasks.outcome import Counts
from raytrain.training.batches import Chunk
from raytrain.training.failures import explaining_failure
from raytrain.training.run import Run
from raytrain.training.world import World

TRIED_IN_TRAINING = (0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_LEAST_ROWS = 50
"""With fewer, the best threshold is mostly luck."""


def fits_threshold(run: Run, rows: int) -> bool:
    """On so many validation rows. Not for a user's task, which may count its scores in `evaluate` alone."""
    job, labels = run.job, run.corpus.splits["validation"].labels
    is_left = "model.threshold" in job.unstated() and not job.has_own_task
    return is_left and rows >= _LEAST_ROWS and run.task.has_threshold(labels)


def with_threshold(run: Run, scores: Validation | None) -> Run:
    """With the one that gave these scores stated, so that no other is fitted."""
    usual = run.job.model.threshold
    return run.with_values({"model.threshold": scores.get("threshold", usual) if scores else usual})


def best_threshold(curve: Mapping[float, Scores], metric: str, usual: float) -> float:
    return max(curve, key=lambda threshold: (curve[threshold].get(metric, 0), -abs(threshold - usual)))


@torch.no_grad()
def score_thresholds(
    run: Run, split: str, chunks: Iterable[Chunk], model: nn.Module, world: World, thresholds: Sequence[float]
) -> dict[float, Scores]:
    """What `score_split` would give at each."""
    model.eval()
    totals, sizes = [Counts() for _ in thresholds], []
    for ids, batch in (each for chunk in chunks for each in chunk):
        with explaining_failure(run, world, f"in scoring data.{split}", split, ids.copy):
            loss, counted = run.task.loss_and_counts_at(model, batch.to(world.device), thresholds)
        if batch.rows:
            sizes.append((batch.rows, batch.loss_units, float(loss)))
            for total, counts in zip(totals, counted, strict=True):
                total.update(counts)
    all_sizes, all_totals = zip(*world.gather((sizes, totals)), strict=True)
    rows, units, losses = map(sum, zip(*(each for own in all_sizes for each in own), strict=True))
    common, labels = {"rows": rows} | ({"loss": losses / units} if units else {}), run.corpus.splits[split].labels
    return {
        threshold: common | run.task.metrics(sum(counts, Counts()), labels)
        for threshold, *counts in zip(thresholds, *all_totals, strict=True)
    }
