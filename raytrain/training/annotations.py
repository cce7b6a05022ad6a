"""One pass of a starting model over a split, whose results are stored with the rows. Training then needs no copy of it.

Each shard is stored when it is done, so a run that is killed meanwhile repeats only one.
"""

import gc
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import orjson
import torch
from torch import nn

from raytrain.data.store import Ids, read_rows, write_lengths, write_rows
from raytrain.events import Listener, Notice
from raytrain.process import return_freed_memory
from raytrain.tasks.contract import Task
from raytrain.tasks.fields import Record
from raytrain.training.batches import ROWS_PER_RANK, SplitCollator
from raytrain.training.failures import explaining_failure
from raytrain.training.index import build_index
from raytrain.training.run import Run
from raytrain.training.scoring_model import load_for_scoring
from raytrain.training.world import World

_SECONDS_BETWEEN_NOTICES = 30


def annotate(run: Run, splits: Iterable[str], world: World, report: Listener = lambda event: None) -> None:
    """Does what is not done yet. All ranks call this together."""
    model = None
    for split in splits:
        if (annotator := run.annotator(split)) and (shards := world.gather(_missing(run, split))[0]):
            report(Notice(f"Scoring the rows of data.{split} once, before training"))
            labels = run.corpus.splits[split].labels
            if model is None:
                model = load_for_scoring(run.starting_task or annotator, labels, None, world)
            _annotate_shards(run, split, shards, annotator, model, world, report)
    if model is not None:
        del model
        gc.collect()  # A model lies in reference cycles.
        return_freed_memory()
        torch.cuda.empty_cache()
        world.wait_for_all()


def _missing(run: Run, split: str) -> list[int]:
    folder, shards = run.annotated(split).folder, run.corpus.splits[split].shards
    return [place for place, shard in enumerate(shards) if not (folder / f"{shard.name}.npy").exists()]


@torch.no_grad()
def _annotate_shards(
    run: Run, split: str, places: list[int], annotator: Task, model: nn.Module, world: World, report: Listener
) -> None:
    stored, folder, training = run.corpus.splits[split], run.annotated(split).folder, split == "train"
    index = build_index(annotator, run.corpus, split, np.arange(stored.rows), model, world)
    collator, chunk = SplitCollator(run, split, world, annotator), ROWS_PER_RANK * world.size
    measure = run.task.collator(stored.labels, training=training).measure
    bounds = np.cumsum([0, *(shard.rows for shard in stored.shards)]).tolist()

    def notes_on(ids: Ids) -> Iterator[tuple[int, Record]]:
        for own, batch in collator.collate_share(ids):
            with explaining_failure(run, world, f"in the first pass over data.{split}", split, own.copy):
                notes = annotator.annotate(model, replace(batch.to(world.device), index=index), training=training)
            yield from zip(own.tolist(), notes, strict=False)  # A stand-in has no id.

    said = time.monotonic()
    for place in places:
        shard, (first, stop) = stored.shards[place], bounds[place : place + 2]
        rows, done = read_rows(run.corpus.folder / shard.name), dict[int, tuple[bytes, int]]()
        for start in range(first, stop, chunk):
            notes = notes_on(np.arange(start, min(start + chunk, stop)))
            records = {row: orjson.loads(rows["record"][row - first].as_py()) | note for row, note in notes}
            own = {row: (orjson.dumps(each), measure(run.task.parse(each)).tokens) for row, each in records.items()}
            for part in world.gather(own):
                done |= part
            if time.monotonic() - said >= _SECONDS_BETWEEN_NOTICES:
                said = time.monotonic()
                report(Notice(f"  {first + len(done):,} of {stored.rows:,} rows"))
        if world.leads:
            encoded, lengths = zip(*(done[row] for row in range(first, stop)), strict=True)
            write_rows(folder / shard.name, encoded, rows["line"][: shard.rows].to_pylist())
            write_lengths(folder / shard.name, lengths)  # Last, since it marks the shard as done.
