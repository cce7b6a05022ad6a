"""Scoring a split: each row once, on any number of ranks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain.data._store import Ids
from raytrain.tasks._task import Batch, Counts
from raytrain.training._batches import SplitCollator
from raytrain.training._run import Run
from raytrain.training._world import World

_ROWS_PER_RANK = 2048
"""Rows are dealt, and their predictions gathered, this many at a time, which bounds the memory used."""

Chunk = list[tuple[Ids, Batch]]


def collate_split(run: Run, split: str, world: World) -> Iterator[Chunk]:
    collator = SplitCollator(run, split, world.rank)
    rows, size = run.corpus.splits[split].rows, _ROWS_PER_RANK * world.size
    for start in range(0, rows, size):
        yield [(ids, collator.collate(ids)) for ids in collator.share(np.arange(start, min(start + size, rows)))]


@torch.no_grad()
def evaluate(
    run: Run,
    split: str,
    chunks: Iterable[Chunk],
    model: nn.Module,
    world: World,
    write: Callable[[list[dict[str, Any]]], None] | None = None,
) -> dict[str, Any]:
    """The metrics, on every rank. `write` is handed the predictions, in the order of the rows."""
    model.eval()
    counts = Counts()
    rows = units = 0
    loss = 0.0
    for chunk in chunks:
        predicted: dict[int, dict[str, Any]] = {}
        for ids, batch in chunk:
            batch_loss, predictions, batch_counts = run.task.evaluate(model, batch.to(world.device))
            predicted.update(zip(ids.tolist(), predictions, strict=True))
            counts.update(batch_counts)
            rows, units, loss = rows + batch.rows, units + batch.loss_units, loss + float(batch_loss)
        if write:
            merged = {row: prediction for part in world.gather(predicted) for row, prediction in part.items()}
            write([merged[row] for row in sorted(merged)])
    all_rows, all_units, losses, all_counts = zip(*world.gather((rows, units, loss, counts)), strict=True)
    metrics = run.task.metrics(sum(all_counts, Counts()), run.corpus.splits[split].labels)
    return {"rows": sum(all_rows), "loss": sum(losses) / sum(all_units), **metrics}
