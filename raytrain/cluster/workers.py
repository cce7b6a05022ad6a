"""One attempt at a piece of work on a Ray Train worker group, and what it means if it fails."""

import math
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import ray.train
import torch
from ray.train.torch import get_device
from torch import distributed

from raytrain.cluster import compat
from raytrain.cluster.mailbox import Channel
from raytrain.cluster.nodes import not_on
from raytrain.cluster.placement import Placement
from raytrain.cluster.ray_data import ActorKeepsDying
from raytrain.cluster.rendezvous import check_workers
from raytrain.cluster.restarts import GroupLost, out_of_memory
from raytrain.errors import TrainingError, UserError
from raytrain.events import WorkersStarted
from raytrain.storage.files import remove
from raytrain.storage.paths import AnyPath, RemotePath
from raytrain.training.failures import MachineFault, explaining_full_disk, is_machine_fault
from raytrain.training.loop import Stopped
from raytrain.training.run import Run
from raytrain.training.world import BACKEND_GRACE, World, lone_world, watched

_T = TypeVar("_T")
_SECONDS_TO_MEET = 120


class GroupNotPlaced(GroupLost):
    """The room that was seen had gone by the time it was asked for."""


class Group:
    """A handle on one attempt, for another thread to end it by."""

    def __init__(self) -> None:
        self.controllers: list[Any] = []
        self.reservation: Any = None
        self.cause = "Ray Train's controller died"

    def abandon(self, cause: str) -> None:
        """Ends the attempt at once. Ray Train's own way waits for every worker to answer."""
        self.cause = cause
        for controller in list(self.controllers):
            ray.kill(controller)
        self.release()

    def release(self) -> None:
        """A controller that was killed has not given back its workers' room."""
        if self.reservation:
            ray.util.remove_placement_group(self.reservation)


def run_on_group(work: Callable[[World], _T], run: Run, placement: Placement, group: Group | None = None) -> _T:
    """What `work` returns on the leader."""
    group, timeout = group or Group(), math.ceil(max(run.job.scaling.timeout * BACKEND_GRACE, _SECONDS_TO_MEET))

    def on_worker() -> _T | Stopped:
        context = ray.train.get_context()
        world = World(get_device(), context.get_world_rank(), context.get_world_size(), timedelta(seconds=timeout))

        def settled_work() -> _T:
            world.settle(placement.threads, saves_memory=run.job.scaling.shards_weights)
            with explaining_full_disk(run.folder):
                return work(world)

        try:
            return watched(settled_work, world, run.job.scaling.timeout)
        except Stopped as stopped:  # As a value, or Ray Train would show the run as failed.
            return stopped

    # Train takes only checkpoints that lie in its own folder. Its list of them would name some that are long pruned.
    is_trial = run.folder.path.name != run.job.name
    storage = run.folder.path.parent.parent.parent if is_trial else run.folder.path.parent
    leftovers = [run.folder.path / name for name in compat.TRAIN_FILES]
    try:
        for file in leftovers:
            remove(file)
        outcome = compat.fit_torch_trainer(
            on_worker,
            partial(check_workers, on_gpu=placement.on_gpu),
            group.controllers,
            embedded=placement.embedded,
            timeout=timeout,
            scaling_config=ray.train.ScalingConfig(  # type: ignore[call-arg]
                num_workers=placement.workers,
                use_gpu=placement.on_gpu,
                resources_per_worker=placement.resources,
                label_selector=not_on(placement.avoided) or None,
            ),
            run_config=ray.train.RunConfig(
                # Ray would retry any error alike, and on the same number of workers.
                failure_config=ray.train.FailureConfig(0, controller_failure_limit=0, max_preemption_failures=0),  # type: ignore[call-arg]
                **ray_storage(storage, run.folder.path),
            ),
        )
    except ray.train.TrainingFailedError as error:
        raise _classified(error, run) from None
    except ray.exceptions.OutOfMemoryError:
        raise out_of_memory(run.job) from None
    except ray.exceptions.RayActorError:
        raise GroupLost(group.cause) from None
    for file in leftovers:
        remove(file)
    if isinstance(outcome, Stopped):
        raise outcome
    return outcome


def run_once_placed(work: Callable[[World], _T], run: Run, placement: Placement) -> _T:
    """Retries until the group gets its room, which a group that has just ended may still hold."""
    deadline = time.monotonic() + run.job.scaling.timeout
    while True:
        try:
            return run_on_group(work, run, placement)
        except GroupNotPlaced:
            if time.monotonic() >= deadline:
                raise


def run_alone(work: Callable[[World], _T], placement: Placement) -> _T:
    """Runs `work` on one device, with no process group."""
    if placement.embedded and not placement.on_gpu:  # This process has the same cores, and has imported all it needs.
        return work(World(torch.device("cpu")))
    task = ray.remote(lambda: work(lone_world(placement.on_gpu, placement.threads)))
    try:
        return ray.get(task.options(**placement.options).remote())
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise GroupLost(_brief(error)) from None


def announce_workers(world: World, channel: Channel, resumed_step: int) -> None:
    """All ranks call this together."""
    node = ray.get_runtime_context().get_node_id()
    print(f"worker {world.rank} is on node {node}")
    nodes = world.gather(node)
    if world.leads:
        channel.report(WorkersStarted(nodes, resumed_step, ray.util.get_current_placement_group()))


def ray_storage(storage: Any, folder: AnyPath) -> dict[str, Any]:
    """Tells Train or Tune to keep its files in `folder`. Its name there is the path from `storage`."""
    name = str(folder.relative_to(storage))
    if isinstance(storage, RemotePath):
        return {"name": name, "storage_path": storage.inner, "storage_filesystem": storage.filesystem}
    return {"name": name, "storage_path": str(storage)}


def _classified(error: Exception, run: Run) -> BaseException:
    at_start, failures = compat.failures_in(error)
    if isinstance(at_start, UserError | TrainingError):
        return at_start
    if compat.is_startup_timeout(at_start):
        return GroupNotPlaced("the room for the workers was taken before they could start")
    for failure in failures.values():
        if isinstance(failure, UserError | TrainingError):
            return failure
    if faults := [failure for failure in failures.values() if not _is_transient(failure)]:
        # Named apart, since Ray cuts the middle out of a long traceback.
        fault = faults[0].cause if isinstance(faults[0], ray.exceptions.RayTaskError) else faults[0]
        if is_machine_fault(fault):
            return MachineFault(f"{_brief(fault)}\n{error}")
        return TrainingError(f"the run's code failed, so it is not tried again. {_brief(fault)}\n{error}")
    if any(map(compat.was_ended_for_memory, failures.values())):
        return out_of_memory(run.job)
    if dead := [rank for rank, failure in failures.items() if compat.is_dead_worker(failure)]:
        return GroupLost(f"worker {', '.join(map(str, dead))} died", "death")
    return GroupLost(_brief(next(iter(failures.values()), at_start or error)))


def _is_transient(failure: BaseException) -> bool:
    if isinstance(failure, ray.exceptions.RayTaskError):  # Raised by the code in a collator.
        return _is_transient(failure.cause)
    if isinstance(failure, OSError):  # A plain one is how pyarrow reports a network error.
        return type(failure) is OSError or isinstance(failure, ConnectionError | TimeoutError)
    lost_peer = isinstance(failure, RuntimeError) and compat.has_lost_peer(failure)
    lost_actor = compat.is_dead_worker(failure) or isinstance(failure, ray.exceptions.RayError | ActorKeepsDying)
    return lost_peer or lost_actor or isinstance(failure, distributed.DistError)


def _brief(failure: BaseException) -> str:
    if isinstance(failure, ActorKeepsDying):
        return "a collator keeps dying"
    if compat.has_lost_peer(failure):
        return "a worker lost its connection to another"
    return f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
