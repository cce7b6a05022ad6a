"""Predicting on Ray Data: one task reads on the driver's node, and a pool of actors holds the model."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.data

from raytrain.cluster.placement import Placement, place
from raytrain.cluster.ray_data import ordered
from raytrain.cluster.session import connected
from raytrain.cluster.sharing import every_node_sees
from raytrain.cluster.waiting import once_there_is_room
from raytrain.data.inputs import in_chunks, read_inputs
from raytrain.errors import UserError
from raytrain.inference.predictor import Predictor
from raytrain.inference.trained import Trained
from raytrain.job import Job
from raytrain.storage.paths import AnyPath
from raytrain.training.world import lone_world

_BYTES_AHEAD = 256 * 2**20
_MOST_ACTORS = 2**16


def predict_on_pool(
    trained: Trained, files: Sequence[AnyPath], say: Callable[[str], None]
) -> Generator[list[dict[str, Any]], None, None]:
    job = trained.task.job.replace({"train.batch_size": _MOST_ACTORS})  # `place` gives no more workers than that.
    with connected():
        placement = once_there_is_room(partial(place, job), job.scaling.timeout, say)
        if trained.export and not (placement.embedded or every_node_sees([trained.export])):
            raise UserError(f"{trained.export}: not every node sees it; use a shared mount, or a URI")
        say(f"Predicting on {placement}")
        dataset = ordered(ray.data.from_items([{"start": 0}]))
        dataset.context.target_max_block_size = 1  # Each chunk goes on as soon as it is read.
        options = dataset.context.execution_options
        options.resource_limits = options.resource_limits.copy(object_store_memory=_BYTES_AHEAD)
        chunks = dataset.map_batches(
            _read,  # type: ignore[arg-type]
            fn_args=(files, job, Path.cwd()),
            batch_size=None,
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        predicted = chunks.map_batches(
            _ModelActor,
            fn_constructor_args=(trained, placement),
            compute=ray.data.ActorPoolStrategy(size=placement.workers),
            batch_size=None,
            max_restarts=job.scaling.retries,
            max_task_retries=job.scaling.retries,
            **placement.options,
        )
        for block in predicted.iter_batches(batch_size=None, prefetch_batches=0):
            for chunk in _unpacked(block["chunk"]):
                if isinstance(chunk, UserError):
                    raise chunk
                yield chunk


def _read(_: Any, files: Sequence[AnyPath], job: Job, folder: Path) -> Iterator[Any]:
    """A user's error travels as a row, or Ray would wrap it in its own."""
    try:
        yield from map(_packed, in_chunks(read_inputs(files, job, folder)))
    except UserError as error:
        yield _packed(error)


class _ModelActor:
    def __init__(self, trained: Trained, placement: Placement) -> None:
        # One thread here: with a second team of threads, OpenMP would put the working team to sleep between operations.
        self._world = lone_world(placement.on_gpu, threads=1)
        self._threads = placement.threads
        self._predict: Predictor | UserError
        try:
            self._predict = Predictor(trained, self._world.device)
        except UserError as error:
            self._predict = error

    def __call__(self, block: dict[str, Any]) -> Iterator[Any]:
        self._world.settle(self._threads)  # Ray Data calls this on a thread of its own.
        for chunk in _unpacked(block["chunk"]):
            failure = next((each for each in (self._predict, chunk) if isinstance(each, UserError)), None)
            yield _packed(failure or self._predict(chunk))  # type: ignore[operator]


def _packed(chunk: Any) -> Any:
    return pa.table({"chunk": pa.array([pickle.dumps(chunk)], pa.large_binary())})


def _unpacked(column: Iterable[bytes]) -> Iterator[Any]:
    return map(pickle.loads, column)
