"""Collating a worker's steps in a pool of actors, on Ray Data."""

import io
import pickle
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import ray.data
import torch

from raytrain.cluster.compat import ordered, restarts_of_this_actor
from raytrain.cluster.mailbox import Channel, Position
from raytrain.cluster.placement import Placement
from raytrain.events import PoolTookOver
from raytrain.process import in_background
from raytrain.tasks.contract import Batch
from raytrain.training.batches import Loader, SplitCollator
from raytrain.training.run import Run
from raytrain.training.world import World

_STEPS_PER_BLOCK = 8
"""Ray Data spends milliseconds of the worker's time on each block, whatever its size."""
_MOST_BLOCKS = 2048
_BYTES_AHEAD = 64 * 2**20
Block = dict[str, Any]
"""A batch of Ray Data, by column."""


class ActorKeepsDying(Exception):
    """Ray Data itself would start it again without end."""


def pool_loader(run: Run, world: World, placement: Placement, channel: Channel) -> Loader:
    """The worker collates its own first steps, until the pool is up. The batches are the same."""

    def loader(steps: range) -> Iterator[list[Batch]]:
        pooled = collate_in_pool(run, world, placement, steps, last_own := Position(channel))
        first_pooled = in_background(partial(next, pooled), "pool")
        own = SplitCollator(replace(run, task=copy(run.task)), "train", world)  # A tokenizer serves one thread.

        def later_steps() -> Iterator[list[Batch]]:
            for step in steps[1:]:
                if first_pooled.done():
                    rest = (batches for number, batches in chain([first_pooled.result()], pooled) if number >= step)
                    yield next(rest)
                    channel.report(PoolTookOver())
                    yield from rest
                    return
                last_own.set(step)
                yield own.collate_step(step)

        # One step now, since transformers cannot load a tokenizer on one thread and a model on another.
        return chain([own.collate_step(steps[0])], later_steps())

    return loader


def collate_in_pool(
    run: Run, world: World, placement: Placement, steps: range, last_own: Position
) -> Iterator[tuple[int, list[Batch]]]:
    """One execution serves all the steps, because Ray Data builds a new pool for each."""
    nodes = placement.collator_nodes or [ray.get_runtime_context().get_node_id()]
    size = max(_STEPS_PER_BLOCK, len(steps) // _MOST_BLOCKS)
    # Items, since `ray.data.range` would need a free CPU for its read tasks.
    spans = [{"start": start, "stop": min(start + size, steps.stop)} for start in steps[::size]]
    name = f"{run.job.name}-batches-of-worker-{world.rank}"
    dataset = ordered(ray.data.from_items(spans, override_num_blocks=len(spans)), name, _BYTES_AHEAD)
    collated = dataset.map_batches(
        BatchCollator,
        fn_constructor_args=(run, replace(world), last_own),
        compute=ray.data.ActorPoolStrategy(size=placement.collators),
        batch_size=None,
        # A pool that reserves CPUs waits forever, and silently, once the workers hold them all.
        num_cpus=0,
        label_selector={"ray.io/node-id": f"in({','.join(nodes)})"},
        fallback_strategy=[{"label_selector": {}}],  # Should those nodes die.
    )
    for block in collated.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from (pickle.loads(step.as_buffer()) for step in block["step"])


class BatchCollator:
    def __init__(self, run: Run, world: World, last_own: Position) -> None:
        print(f"a collator of worker {world.rank} is on node {ray.get_runtime_context().get_node_id()}")
        gives_up = restarts_of_this_actor() > run.job.scaling.retries
        self._collator = None if gives_up else SplitCollator(run, "train", world)
        self._last_own: Position | None = last_own
        self._done = 0

    def __call__(self, spans: Block) -> pa.Table:
        if not self._collator:
            raise ActorKeepsDying("a collator keeps dying")
        steps = list(chain.from_iterable(map(range, spans["start"].tolist(), spans["stop"].tolist())))
        if self._last_own:  # Until it has caught up with the worker.
            self._done = self._last_own.get()
            self._last_own = None if max(steps) > self._done else self._last_own
        # Also after that, since Ray may run an earlier block after a later one.
        collated = [_dumps((step, self._collator.collate_step(step))) for step in steps if step > self._done]
        return pa.table({"step": pa.array(collated, pa.large_binary())})


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Tensors travel as arrays, which unpickle several times faster."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _dumps(step: tuple[int, list[Batch]]) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(step)
    return buffer.getvalue()
