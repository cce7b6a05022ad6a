"""The work that runs on Ray Data: preparing shards, and collating steps in a pool of actors."""

import io
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
import ray.data
import torch
from ray import cloudpickle
from ray.data._internal.execution.execution_callback import ExecutionCallback

from raytrain.cluster.placement import Placement
from raytrain.tasks.contract import Batch
from raytrain.training.batches import Feed, SplitCollator
from raytrain.training.run import Run

_STEPS_PER_BLOCK = 8
"""Ray Data spends milliseconds of the worker's time on each block, whatever its size."""
_MOST_BLOCKS = 2048
_BYTES_AHEAD = 64 * 2**20
_REST_SECONDS = 0.05


def starmap_on_ray(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    def call(item: dict[str, Any]) -> dict[str, bytes]:
        return {"result": pickle.dumps(function(*pickle.loads(item["arguments"])))}

    items = [{"arguments": cloudpickle.dumps(arguments)} for arguments in calls]
    dataset = ordered(ray.data.from_items(items, override_num_blocks=len(items))).map(call)
    return (pickle.loads(item["result"]) for item in dataset.iter_rows())


def feed_from_pool(run: Run, rank: int, placement: Placement) -> Feed:
    """One execution serves all the steps, because Ray Data builds a new pool for each."""

    def feed(steps: range) -> Iterator[list[Batch]]:
        nodes = placement.collator_nodes or [ray.get_runtime_context().get_node_id()]
        size = max(_STEPS_PER_BLOCK, len(steps) // _MOST_BLOCKS)
        # Items, since `ray.data.range` would need a free CPU for its read tasks.
        spans = [{"start": start, "stop": min(start + size, steps.stop)} for start in steps[::size]]
        dataset = ordered(ray.data.from_items(spans, override_num_blocks=len(spans)))
        options = dataset.context.execution_options
        options.resource_limits = options.resource_limits.copy(object_store_memory=_BYTES_AHEAD)
        collated = dataset.map_batches(
            _CollatorActor,
            fn_constructor_args=(run, rank),
            compute=ray.data.ActorPoolStrategy(size=placement.collators),
            batch_size=None,
            # A pool that reserves CPUs waits forever, and silently, once the workers hold them all.
            num_cpus=0,
            label_selector={"ray.io/node-id": f"in({','.join(nodes)})"},
            fallback_strategy=[{"label_selector": {}}],  # Should those nodes die.
            max_restarts=run.job.scaling.retries,
            max_task_retries=run.job.scaling.retries,
        )
        for block in collated.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from (pickle.loads(step.as_buffer()) for step in block["step"])

    return feed


def ordered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.custom_execution_callback_classes = [_Rest]
    return dataset


class _Rest(ExecutionCallback):
    """Once Ray Data is as far ahead as it may be, its scheduler spins, and takes a core and the GIL from training."""

    def on_execution_step(self, executor: Any) -> None:
        time.sleep(_REST_SECONDS)


class _CollatorActor:
    def __init__(self, run: Run, rank: int) -> None:
        print(f"a collator of worker {rank} is on node {ray.get_runtime_context().get_node_id()}")
        self._collator = SplitCollator(run, "train", rank)

    def __call__(self, spans: dict[str, Any]) -> Any:
        steps = chain.from_iterable(map(range, spans["start"], spans["stop"]))
        return pa.table(
            {"step": pa.array([_dumps(self._collator.collate_step(step)) for step in steps], pa.large_binary())}
        )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Tensors travel as arrays, which unpickle several times faster."""
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _dumps(batches: list[Batch]) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=4).dump(batches)
    return buffer.getvalue()
