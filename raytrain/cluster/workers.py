"""One attempt at a piece of work on a Ray Train worker group, and what it means if that fails."""

import math
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchConfig, get_device
from ray.train.v2._internal.exceptions import RayTrainError, WorkerGroupStartupTimeoutError
from ray.train.v2.api.config import FailureConfig
from torch import distributed

from raytrain.cluster.compat import InterruptibleTrainer, LocalConfig, LocalTrainer
from raytrain.cluster.placement import Placement
from raytrain.cluster.session import environment
from raytrain.errors import TrainingError, UserError
from raytrain.storage.paths import RemotePath
from raytrain.training.loop import Stopped
from raytrain.training.run import Run
from raytrain.training.world import BACKEND_GRACE, World, watched

_SECONDS_TO_MEET = 120


class GroupLost(Exception):
    """A process, a node or the storage failed, through no fault of the job."""


class GroupNotPlaced(GroupLost):
    """The room that was seen had gone by the time it was asked for."""


def run_on_group(work: Callable[[World], Any], run: Run, placement: Placement) -> Any:
    """What `work` returns on the leader."""

    def on_worker() -> Any:
        context = ray.train.get_context()
        world = World(get_device(), context.get_world_rank(), context.get_world_size())

        def settled_work() -> Any:
            world.settle(placement.threads)
            return work(world)

        return watched(settled_work, world, run.job.scaling.timeout)

    timeout = math.ceil(max(run.job.scaling.timeout * BACKEND_GRACE, _SECONDS_TO_MEET))
    # The driver looks for draining nodes itself.
    unwatched = environment({"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"})
    with unwatched, tempfile.TemporaryDirectory(prefix="raytrain-") as private:
        trainer_class: Any = LocalTrainer if placement.embedded else InterruptibleTrainer
        local = LocalConfig(timeout_s=timeout, meeting_folder=Path(private))
        trainer = trainer_class(
            on_worker,
            torch_config=local if placement.embedded else TorchConfig(timeout_s=timeout),
            scaling_config=ray.train.ScalingConfig(
                num_workers=placement.workers, use_gpu=placement.on_gpu, resources_per_worker=placement.resources
            ),
            run_config=ray.train.RunConfig(
                name=f"{run.job.name}-{uuid.uuid4().hex[:8]}",
                # Ray would retry any error alike, and on the same number of workers.
                failure_config=FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0),
                **scratch_storage(run),
            ),
        )
        try:
            return trainer.fit().return_value
        except ray.train.TrainingFailedError as error:
            raise _meaning(error) from None


def scratch_storage(run: Run) -> dict[str, Any]:
    """For Ray's own state, which is of no use afterwards: a run resumes from its checkpoints."""
    scratch = run.folder.scratch
    if isinstance(scratch, RemotePath):
        return {"storage_path": scratch.inner, "storage_filesystem": scratch.filesystem}
    return {"storage_path": str(scratch)}


def _meaning(error: Any) -> BaseException:
    if isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError):
        return GroupNotPlaced("the room for the workers was taken before they could start")
    failures: dict[int, Any] = getattr(error, "worker_failures", {})
    for failure in failures.values():
        if isinstance(failure, UserError | TrainingError | Stopped):
            return failure
    if not all(map(_is_transient, failures.values())):
        return TrainingError(f"the run's code failed, so it is not tried again. {error}")
    dead = [rank for rank, failure in failures.items() if isinstance(failure, RayTrainError)]
    return GroupLost(f"worker {', '.join(map(str, dead))} died" if dead else _brief(failures.values(), error))


def _is_transient(failure: BaseException) -> bool:
    if isinstance(failure, ray.exceptions.RayTaskError):  # Raised by the code in a collator.
        return _is_transient(failure.cause)
    if isinstance(failure, OSError):  # A plain one is how pyarrow reports a network error.
        return type(failure) is OSError or isinstance(failure, ConnectionError | TimeoutError)
    lost_peer = isinstance(failure, RuntimeError) and "gloo/transport" in str(failure)
    return lost_peer or isinstance(failure, RayTrainError | ray.exceptions.RayError | distributed.DistError)


def _brief(failures: Iterable[BaseException], error: Any) -> str:
    first = next(iter(failures), getattr(error, "controller_failure", error))
    if "gloo/transport" in str(first):
        return "a worker lost its connection to another"
    return f"{type(first).__name__}: {str(first).strip().partition(chr(10))[0]}"
