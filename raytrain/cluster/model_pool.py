"""Predicting on Ray Data: one task reads on the caller's node, and a pool of actors holds the model."""

import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.data

from raytrain.cluster.compat import ordered, restarts_of_this_actor, start_ray_data_services
from raytrain.cluster.connection import once_there_is_room
from raytrain.cluster.placement import Placement, place_actors, stated_needs, worker_range
from raytrain.cluster.ray_data import Block
from raytrain.cluster.session import connected
from raytrain.cluster.sharing import every_node_sees
from raytrain.data.inputs import in_chunks, read_inputs
from raytrain.errors import TrainingError, UserError
from raytrain.inference.columns import with_predictions
from raytrain.inference.predictor import Predictor, Trained
from raytrain.reporting.terminal import Terminal
from raytrain.results import OutputRows
from raytrain.storage.paths import AnyPath
from raytrain.tasks.contract import Task
from raytrain.training.world import lone_world

_BYTES_AHEAD = 256 * 2**20
_MOST_ACTORS = 2**16
_ROWS_PER_TABLE = 1024


def place_models(trained: Trained, terminal: Terminal) -> Placement:
    job = trained.task.job.replace({"train.batch_size": _MOST_ACTORS})  # `place` gives no more workers than that.
    placement = once_there_is_room(
        partial(place_actors, job), job.scaling.timeout, lambda lack: terminal.say(f"Waiting for {lack}")
    )
    if not placement.embedded:
        _check_is_shared(trained)
    return placement


def _check_is_shared(trained: Trained) -> None:
    if trained.export and not every_node_sees([trained.export]):
        raise UserError(f"{trained.export}: not every node sees it; use a shared mount, or a URI")


def place_beside_others(trained: Trained) -> Placement:
    """Places one actor on the caller's Ray. It takes one core, since other work needs the rest."""
    scaling = trained.task.job.scaling
    offered = ray.cluster_resources() if ray.is_initialized() else {}
    if offered and len(ray.nodes()) > 1:
        _check_is_shared(trained)
    on_gpu = scaling.device == "gpu" or (scaling.device == "auto" and "GPU" in offered)
    # On a lone core, an actor that reserved it would leave that work waiting for ever.
    needs = {"CPU": float(offered.get("CPU") != 1), **({"GPU": 1.0} if on_gpu else {})}
    return Placement(1, needs | stated_needs(trained.task.job), 0, (), embedded=False)


def predict_dataset(trained: Trained, dataset: Any) -> ray.data.Dataset:
    """Adds a lazy step."""
    placement = place_beside_others(trained)
    least, most = worker_range(trained.task.job)
    predicted: ray.data.Dataset = dataset.map_batches(
        TablePredictor,
        fn_constructor_args=(trained, placement),
        compute=ray.data.ActorPoolStrategy(min_size=least, max_size=most),
        batch_size=_ROWS_PER_TABLE,
        batch_format="pyarrow",
        **placement.options,
    )
    return predicted


class TablePredictor:
    def __init__(self, trained: Trained, placement: Placement) -> None:
        self._world, self._threads = lone_world(placement.on_gpu, threads=1), placement.threads
        self._trained, self._predict = trained, Predictor(trained, self._world.device)

    def __call__(self, table: pa.Table) -> pa.Table:
        self._world.settle(self._threads)
        return with_predictions(table, self._trained, self._predict)


@contextmanager
def pool_for(trained: Trained, terminal: Terminal) -> Iterator[Placement]:
    with connected(terminal.log, trained.task.job):
        placement = place_models(trained, terminal)
        if not placement.embedded:
            start_ray_data_services()
        terminal.say(f"Predicting on {placement}")
        yield placement


def predict_on_pool(
    trained: Trained, files: Sequence[AnyPath], placement: Placement
) -> Generator[OutputRows, None, None]:
    dataset = ordered(ray.data.from_items([{"start": 0}]), "raytrain-predict", _BYTES_AHEAD)
    dataset.context.target_max_block_size = 1  # Each chunk goes on as soon as it is read.
    chunks = dataset.map_batches(
        _read,  # type: ignore[arg-type]
        fn_args=(files, trained.task, Path.cwd()),
        batch_size=None,
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    predicted = chunks.map_batches(
        ChunkPredictor,
        fn_constructor_args=(trained, placement),
        compute=ray.data.ActorPoolStrategy(size=placement.workers),
        batch_size=None,
        **placement.options,
    )
    for block in predicted.iter_batches(batch_size=None, prefetch_batches=0):
        for chunk in _unpacked(block["chunk"]):
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk


def _read(_: Block, files: Sequence[AnyPath], task: Task, folder: Path) -> Iterator[pa.Table]:
    """A user's error travels as a row, or Ray would wrap it in its own."""
    try:
        yield from map(_packed, in_chunks(read_inputs(files, task.job, folder)))
    except UserError as error:
        yield _packed(error)


class ChunkPredictor:
    def __init__(self, trained: Trained, placement: Placement) -> None:
        # One thread here: with a second team of threads, OpenMP would put the working team to sleep between operations.
        self._threads = placement.threads
        self._predict: Predictor | Exception
        try:
            self._world = lone_world(placement.on_gpu, threads=1)
            if restarts_of_this_actor() > (retries := trained.task.job.scaling.retries):
                raise TrainingError(f"a process that predicts keeps dying, and scaling.retries={retries} is used up")
            self._predict = Predictor(trained, self._world.device)
        except (UserError, TrainingError) as error:
            self._predict = error

    def __call__(self, block: Block) -> Iterator[pa.Table]:
        for chunk in _unpacked(block["chunk"]):
            if isinstance(self._predict, Exception):
                yield _packed(self._predict)
            else:
                self._world.settle(self._threads)  # Ray Data calls this on a thread of its own.
                yield _packed(chunk if isinstance(chunk, Exception) else self._predict(chunk))


def _packed(chunk: object) -> pa.Table:
    return pa.table({"chunk": pa.array([pickle.dumps(chunk)], pa.large_binary())})


def _unpacked(column: Iterable[bytes]) -> Iterator[Any]:
    return map(pickle.loads, column)
