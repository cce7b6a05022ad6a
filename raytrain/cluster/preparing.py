"""Preparation on Ray Data: storing a caller's Dataset, and running the passes over its shards."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import pyarrow as pa
import ray.data
from ray import cloudpickle

from raytrain.cluster.compat import ordered, start_ray_data_services
from raytrain.cluster.nodes import look_at_cluster
from raytrain.cluster.sharing import every_node_sees
from raytrain.data.inputs import as_lines, rows_of_table, store_lines
from raytrain.errors import TrainingError, UserError
from raytrain.storage.files import writing_to
from raytrain.storage.paths import AnyPath

_BYTES_AHEAD = 256 * 2**20
_T = TypeVar("_T")


def starmap_on_ray(
    function: Callable[..., _T], calls: Sequence[tuple[object, ...]], name: str = "raytrain"
) -> Iterator[_T]:
    def call(item: dict[str, bytes]) -> dict[str, bytes]:
        try:
            return {"result": pickle.dumps(function(*pickle.loads(item["arguments"])))}
        except UserError as error:  # As a row, or Ray would wrap it in its own.
            return {"result": pickle.dumps(error)}

    items = [{"arguments": cloudpickle.dumps(arguments)} for arguments in calls]
    dataset = ordered(ray.data.from_items(items, override_num_blocks=len(items)), f"{name}-{function.__name__}")
    for item in dataset.map(call).iter_rows():
        if isinstance(result := pickle.loads(item["result"]), UserError):
            raise result
        yield result


def store_dataset(dataset: Any, name: str, folder: AnyPath) -> AnyPath:
    """Each block becomes JSON lines where it lies, and one task joins them in order.

    So the file, and with it the run, is the same however the Dataset is cut into blocks.
    """

    def encode(block: pa.Table) -> pa.Table:
        lines = b"".join(line + b"\n" for line in as_lines(rows_of_table(block), name))
        return pa.table({"lines": pa.array([lines], pa.large_binary())})

    def store() -> AnyPath:
        blocks = dataset.map_batches(encode, batch_size=None, batch_format="pyarrow")
        encoded = ordered(blocks, f"raytrain-{name}-rows", _BYTES_AHEAD).iter_rows()
        return store_lines((each["lines"] for each in encoded), name, folder)

    with writing_to(folder):
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
    start_ray_data_services()
    return in_a_task(store, off_the_driver=every_node_sees([folder]))


def in_a_task(work: Callable[[], _T], *, off_the_driver: bool = True) -> _T:
    """Runs `work` on a node with cores other than this one, if there is one. It reserves none, as it mostly waits."""

    def attempt() -> Any:
        try:
            return work()
        except (UserError, TrainingError) as error:  # As a value, or Ray would wrap it in its own.
            return error

    here = ray.get_runtime_context().get_node_id()
    others = [node for node, offer in look_at_cluster().total.items() if offer.get("CPU") and node != here]
    nodes = {"ray.io/node-id": f"in({','.join(others if others and off_the_driver else [here])})"}
    task = ray.remote(attempt).options(name=f"raytrain-{work.__name__}", num_cpus=0, label_selector=nodes).remote()
    try:
        outcome = ray.get(task)
    except KeyboardInterrupt:
        ray.cancel(task)
        raise
    if isinstance(outcome, UserError | TrainingError):
        raise outcome
    return cast(_T, outcome)
