"""Turning planned row ids into micro-batches, and having them ready before the step asks."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import orjson
import torch

from raytrain.data.plan import Sampler
from raytrain.data.store import Ids, SplitReader
from raytrain.models.packing import map_tensors
from raytrain.tasks.contract import Batch, Task
from raytrain.training.run import Run
from raytrain.training.world import World

Loader = Callable[[range], Iterable[list[Batch]]]
"""Gives one rank's micro-batches for each of the steps."""

Chunk = list[tuple[Ids, Batch]]
"""One rank's micro-batches of some rows, each with its rows' ids."""

ROWS_PER_RANK = 2048
"""Outside training, rows are collated and their results gathered this many at a time, which bounds the memory used."""
_STEPS_AHEAD = 4
# By whether the device is a GPU.
_AUTO_MAX_TOKENS = {False: 2048, True: 8192}
_PADDING_WORTH_A_PASS = {False: 128, True: 2048}
_CELLS_PER_TOKEN = 3


def sampler_for(task: Task, world: World) -> Sampler:
    max_tokens, on_gpu = task.job.train.max_tokens, world.device.type == "cuda"
    max_tokens = _AUTO_MAX_TOKENS[on_gpu] if max_tokens == "auto" else max_tokens
    padding = _PADDING_WORTH_A_PASS[on_gpu] if task.pads else None
    return Sampler(world.size, max_tokens, padding, _CELLS_PER_TOKEN * max_tokens)


class SplitCollator:
    """Collates one rank's share of a split: for the run's task, or as the files have it for an `annotator`."""

    def __init__(self, run: Run, split: str, world: World, annotator: Task | None = None) -> None:
        self._run = run
        self._task = annotator or run.task
        self._rank = world.rank
        self._sampler = sampler_for(self._task, world)
        self._reader = SplitReader(run.corpus if annotator else run.annotated(split), split)
        training = split == "train" and not annotator
        self._collator = self._task.collator(run.corpus.splits[split].labels, training=training)

    def collate_share(self, ids: Ids, epoch: int | None = None) -> Chunk:
        """This rank's micro-batches of a batch, each with its rows."""
        lengths = self._reader.lengths(ids)
        share = self._sampler.split(ids, lengths)[self._rank]
        shortest = ids[[lengths.argmin()]]
        return [(own, self.collate(own, epoch) if len(own) else self._stand_in(shortest, epoch)) for own in share]

    def collate(self, ids: Ids, epoch: int | None = None) -> Batch:
        rows = [self._task.parse(orjson.loads(record)) for record in self._reader.records(ids)]
        seed = self._run.job.train.seed
        randoms = [] if epoch is None else [Random(f"{seed}/{epoch}/{row}") for row in ids.tolist()]
        return self._collator.collate(rows, randoms)

    def collate_step(self, step: int) -> list[Batch]:
        plan = self._run.plan
        return [batch for _, batch in self.collate_share(plan.rows_of(step), plan.epoch_of(step))]

    def _stand_in(self, ids: Ids, epoch: int | None) -> Batch:
        """A rank with no row must still run the model with the others. What it computes counts for nothing."""
        return replace(self.collate(ids, epoch), rows=0, loss_units=0, tokens=0, padding=0)


def local_loader(run: Run, world: World) -> Loader:
    return lambda steps: map(SplitCollator(run, "train", world).collate_step, steps)


class Prefetcher:
    """Reads ahead on a thread, from the moment it is made, and pins memory for a GPU."""

    def __init__(self, steps: Iterable[list[Batch]], device: torch.device) -> None:
        self._steps: Iterator[list[Batch]] = iter(steps)
        self._device = device
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._ahead = deque(self._thread.submit(self._read) for _ in range(_STEPS_AHEAD))

    def wait_for_first(self) -> None:
        self._ahead[0].result()

    def take(self) -> tuple[list[Batch], float]:
        """The next step's batches, and the seconds that they kept it waiting."""
        asked = time.perf_counter()
        batches = self._ahead.popleft().result()
        waited = time.perf_counter() - asked
        self._ahead.append(self._thread.submit(self._read))
        return batches, waited

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(self) -> list[Batch]:
        batches = next(self._steps)
        if self._device.type != "cuda":
            return batches
        torch.cuda.set_device(self._device)  # The current device is per thread.
        return [replace(batch, inputs=map_tensors(batch.inputs, torch.Tensor.pin_memory)) for batch in batches]
