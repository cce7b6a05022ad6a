"""A command's use of Ray: connecting, bringing files within every node's reach, and waiting for room."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import chain, starmap
from pathlib import Path
from typing import Self, TypeVar

from raytrain.cluster.compat import start_ray_data_services, was_ended_for_memory
from raytrain.cluster.nodes import POLL_SECONDS, Cluster, ResourceRequest, look_at_cluster, settled_cluster
from raytrain.cluster.placement import NoRoom, takes_gpus
from raytrain.cluster.session import cluster_is_given, connected, fork_server
from raytrain.cluster.sharing import check_storage_is_shared, every_node_sees, share_model
from raytrain.data.passes import measure
from raytrain.data.prepare import Starmap
from raytrain.data.sources import split_files
from raytrain.errors import TrainingError, UserError
from raytrain.job import Job
from raytrain.reporting.terminal import Terminal
from raytrain.storage.control import Control
from raytrain.storage.run_folder import RunFolder
from raytrain.tasks.contract import Task
from raytrain.training.failures import less_memory

_T = TypeVar("_T")


class Connection:
    """A given cluster is joined at once. An embedded Ray starts only when needed, so bad data is told without delay."""

    def __init__(self, job: Job, folder: RunFolder, terminal: Terminal) -> None:
        self._job = job
        self._folder = folder
        self._terminal = terminal
        self._checked_nodes: set[str] = set()
        self._on_cluster = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if cluster_is_given():
            with ExitStack() as stack:
                stack.enter_context(connected(self._terminal.log, self._job))
                cluster = look_at_cluster()
                self._on_cluster = not cluster.embedded
                self._check_new_nodes(cluster)
                self._stack = stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._stack.close()
        if was_ended_for_memory(error):  # Not a worker, which would have been restarted.
            raise TrainingError(
                "a machine ran out of main memory, and Ray ended one of the run's processes. "
                f"To need less, {less_memory(self._job)}. The same command goes on from the last checkpoint."
            ) from None

    def start(self) -> None:
        self._stack.enter_context(fork_server(self._job.task))
        self._stack.enter_context(connected(self._terminal.log, self._job))
        if self._on_cluster:
            start_ray_data_services()

    def trains_on_gpus(self) -> bool:
        self.start()
        return takes_gpus(self._job, look_at_cluster())

    def shared(self, task: Task) -> Task:
        """Returns the same task, with its local model files copied to the storage if other nodes must read them."""
        if not self._on_cluster:
            return task
        task.signature()  # So that an error names the user's folder, and nothing is copied in vain.
        twin, storage = task.for_job(task.job), self._folder.path.parent
        if isinstance(task.model_folder, Path):
            twin.model_folder = share_model(task.model_folder, storage)
        if isinstance(start := task.warm_start_file, Path):
            twin.warm_start_file = share_model(start, storage) / start.name
        return twin

    def starmap_for(self, job: Job) -> Starmap:
        """Prepares on Ray Data, unless the cluster has no cores yet, or only this node sees the job's files."""

        def on_ray(function: Callable[..., _T], calls: Sequence[tuple[object, ...]]) -> Iterable[_T]:
            from raytrain.cluster.preparing import starmap_on_ray  # Slow to import, and `check` may not need it.

            self.start()
            if self._on_cluster:
                has_cores = any(offer.get("CPU") for offer in look_at_cluster().total.values())
                files = [file for _, file in chain.from_iterable(split_files(job).values())]
                if not has_cores or (function is not measure and not every_node_sees(files)):
                    return starmap(function, calls)
            return starmap_on_ray(function, calls, job.name)

        return on_ray

    def wait_for(self, place: Callable[[Cluster], _T], control: Control, *, after_restart: bool = False) -> _T:
        def checked(cluster: Cluster) -> _T:
            control.interruption.raise_if_asked()
            placed = place(cluster)
            has_gpus = any(offer.get("GPU") for offer in cluster.total.values())
            if self._on_cluster and self._job.scaling.device == "auto" and not (has_gpus or after_restart):
                self._terminal.say(
                    "Warning: the cluster has no GPU. Set scaling.device=gpu to require one, or scaling.device=cpu."
                )
            self._check_new_nodes(cluster)
            return placed

        def tell(lack: str) -> None:
            self._terminal.say(f"Waiting for {lack}")
            control.status.awaits = lack

        placed = once_there_is_room(checked, self._job.scaling.timeout, tell, after_restart=after_restart)
        control.status.awaits = "its workers to start"
        return placed

    def _check_new_nodes(self, cluster: Cluster) -> None:
        if self._on_cluster and not self._checked_nodes.issuperset(cluster.total):
            check_storage_is_shared(self._folder.path)
            self._checked_nodes.update(cluster.total)


def once_there_is_room(
    place: Callable[[Cluster], _T], timeout: float, tell: Callable[[str], None], *, after_restart: bool = False
) -> _T:
    """After a restart this waits even with no autoscaler, since a node that is missing may come back."""
    deadline, said = time.monotonic() + timeout, ""
    while True:
        try:
            return place(cluster := settled_cluster())
        except NoRoom as lack:
            if not (lack.may_come or after_restart):
                raise UserError(f"scaling: there is no room for {lack}") from None
            if time.monotonic() >= deadline:
                raise TrainingError(f"waited {timeout:g} s (scaling.timeout) without getting {lack}") from None
            if str(lack) != said:
                tell(said := str(lack))
            with closing(ResourceRequest([lack.bundles] * lack.copies, cluster.silent)) as request:
                while not request.is_met(POLL_SECONDS) and time.monotonic() < deadline:
                    pass
